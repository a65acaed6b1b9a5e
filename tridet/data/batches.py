"""A `BatchPlan` to tensors: decode, resize and flip each image straight into its place in the padded batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from tridet.data.images import decode
from tridet.data.sampling import BatchPlan
from tridet.data.split import Split
from tridet.structures import Batch, Detections, Targets


class LoadedBatch(NamedTuple):
    """A batch, and where its images came from."""

    batch: Batch
    indices: Tensor  # [B] int64, into the split
    original_sizes: Tensor  # [B, 2] int64: height and width before resizing

    def to_original(self, detections: Detections) -> Detections:
        """Detections in this batch's pixels, as detections in each image's own pixels."""
        device = detections.boxes.device
        original, resized = (
            sizes.to(device).flip(1).repeat(1, 2)[:, None].float()
            for sizes in (self.original_sizes, self.batch.image_sizes)
        )
        boxes = detections.boxes.float() * (original / resized)
        return detections._replace(boxes=boxes.clamp(min=0).minimum(original))


class PixelJob(NamedTuple):
    """A batch's images, described in full: a worker that decodes them needs no labels in its memory."""

    plan: BatchPlan
    files: list[str]
    labelled_sizes: list[tuple[int, int]]

    @classmethod
    def of(cls, split: Split, plan: BatchPlan) -> PixelJob:
        sizes = [(height, width) for height, width in split.sizes[plan.indices].tolist()]
        return cls(plan, [split.files[index] for index in plan.indices], sizes)

    def run(self, pixels: Tensor) -> None:
        """Overwrite all of `pixels`, which is uint8 and of the plan's `pixel_shape`."""
        for slot, file, labelled, size, flip in zip(
            pixels, self.files, self.labelled_sizes, self.plan.sizes, self.plan.flips
        ):
            image = decode(file, labelled, size)
            _place(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image, size, slot)


def assemble(split: Split, plan: BatchPlan, pixels: Tensor, pin_memory: bool) -> LoadedBatch:
    """Join decoded pixels with their sizes and targets."""

    def tensor(values: ArrayLike) -> Tensor:
        plain = torch.from_numpy(np.asarray(values))
        return plain.pin_memory() if pin_memory else plain

    targets = None if plan.box_rows is None else Targets(*map(tensor, padded_targets(split, plan, plan.box_rows)))
    batch = Batch(pixels.permute(0, 3, 1, 2), tensor(plan.sizes), targets)
    return LoadedBatch(batch, tensor(plan.indices), tensor(split.sizes[plan.indices]))


def _place(image: Image.Image, size: tuple[int, int], slot: Tensor) -> None:
    # With the batch dimension added first the strides say channels-last, which PyTorch resizes three times as fast.
    source = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    if source.shape[2:] != size:
        source = F.interpolate(source, size, mode="bilinear", antialias=True)
    height, width = size
    target = slot.numpy()
    target[:height, :width] = source[0].permute(1, 2, 0).numpy()
    target[:height, width:] = 0
    target[height:] = 0


def padded_targets(split: Split, plan: BatchPlan, rows: int) -> tuple[NDArray[Any], ...]:
    """Boxes, labels and counts, resized and flipped as planned."""
    boxes = np.zeros((len(plan.indices), rows, 4), dtype=np.float32)
    labels = np.zeros((len(plan.indices), rows), dtype=np.int64)
    counts = np.zeros(len(plan.indices), dtype=np.int64)
    for slot, (index, size, flip) in enumerate(zip(plan.indices, plan.sizes, plan.flips)):
        corners, classes = split.objects(index)
        scaled = corners * np.tile(np.divide(size, split.sizes[index])[::-1], 2)
        if flip:
            scaled[:, [0, 2]] = size[1] - scaled[:, [2, 0]]
        corners = scaled.clip(0).astype(np.float32)
        keep = (corners[:, 2:] > corners[:, :2]).all(axis=1)  # rounding can close a sliver
        counts[slot] = count = keep.sum()
        boxes[slot, :count], labels[slot, :count] = corners[keep], classes[keep]
    return boxes, labels, counts
