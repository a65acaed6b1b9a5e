"""A `BatchPlan` to tensors: decode, resize and augment each image straight into its place in the padded batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tridet.core.structures import IGNORED, Batch, Detections, Targets
from tridet.data.images import decode
from tridet.data.loading.sampling import BatchPlan
from tridet.data.pixels import PixelRange
from tridet.data.split import Split

GroundTruth = tuple[NDArray[np.float64], NDArray[np.int64]]  # an image's boxes [N, 4] and labels [N]
PaddedRows = tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.int64]]  # the fields of `Targets`


class LoadedBatch(NamedTuple):
    """A batch, and where its images came from. Any images of the batch after these B are blank."""

    batch: Batch
    indices: Tensor  # [B] int64, into the split
    original_sizes: Tensor  # [B, 2] int64: height and width before resizing

    def to_original(self, detections: Detections) -> Detections:
        """Detections in this batch's pixels, as detections in each image's own pixels."""
        device = detections.boxes.device
        real = slice(len(self.indices))
        detections = Detections(*(tensor[real] for tensor in detections))
        original, resized = (
            sizes.to(device).flip(1).repeat(1, 2)[:, None].float()
            for sizes in (self.original_sizes, self.batch.image_sizes[real])
        )
        boxes = detections.boxes.float() * (original / resized)
        return detections._replace(boxes=boxes.clamp(min=0).minimum(original))


def fill_slot(split: Split, plan: BatchPlan, slot: int, pixels: Tensor, pixel_range: PixelRange) -> None:
    """Overwrite one image of `pixels`, which is uint8 and of the plan's `pixel_shape`."""
    target = pixels.numpy()[slot]
    if slot >= len(plan.indices):
        target[:] = 0
        return
    index = plan.indices[slot]
    size = plan.sizes[slot]
    view = plan.views and plan.views[slot]
    image = decode(split.files[index], tuple(split.sizes[index].tolist()), view.zoomed if view else size, pixel_range)
    if plan.flips[slot]:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if view:
        view.draw_into(_resized(view.recoloured(image), view.zoomed), _frame(target, size))
    else:
        resize_into(target, image, size)


def resize_into(target: NDArray[np.uint8], image: Image.Image, size: tuple[int, int]) -> None:
    """Overwrite the [H, W, 3] `target` with the RGB image at `size`, and with zeros to its right and below."""
    _frame(target, size)[:] = _resized(image, size)


def _frame(target: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """The part of `target` that an image of this size takes. The rest is zeroed."""
    height, width = size
    target[:height, width:] = 0
    target[height:] = 0
    return target[:height, :width]


def _resized(image: Image.Image, size: tuple[int, int]) -> NDArray[np.uint8]:
    # With the batch dimension added first the strides say channels-last, which PyTorch resizes three times as fast.
    source = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    if source.shape[2:] != size:
        source = F.interpolate(source, size, mode="bilinear", antialias=True)
    return source[0].permute(1, 2, 0).numpy()


def assemble(split: Split, plan: BatchPlan, pixels: Tensor, rows: PaddedRows | None, pin_memory: bool) -> LoadedBatch:
    """Join the pixels, which may not be decoded yet, with their sizes and targets."""

    def tensor(values: object) -> Tensor:
        plain = torch.from_numpy(np.asarray(values))
        return plain.pin_memory() if pin_memory else plain

    targets = None if rows is None else Targets(*map(tensor, rows))
    batch = Batch(pixels.permute(0, 3, 1, 2), tensor(plan.sizes + [plan.shape] * plan.blanks), targets)
    return LoadedBatch(batch, tensor(plan.indices), tensor(split.sizes[plan.indices]))


def padded_targets(split: Split, plan: BatchPlan, rows: int) -> PaddedRows:
    """Boxes, labels and counts, resized and augmented as planned."""
    images = []
    for slot, (index, size, flip) in enumerate(zip(plan.indices, plan.sizes, plan.flips)):
        view = plan.views and plan.views[slot]
        height, width = view.zoomed if view else size
        boxes, labels = targets_of_image(split, index, (height, width))
        if flip:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        images.append(view.moved(boxes, labels, size) if view else (boxes, labels))
    return pad_rows(images, rows)


def targets_of_image(split: Split, index: int, size: tuple[int, int]) -> GroundTruth:
    """An image's boxes at this height and width, and their labels. Crowds and difficult boxes are `IGNORED`."""
    rows = split.rows(index)
    boxes = split.boxes[rows] * np.tile(np.divide(size, split.sizes[index])[::-1], 2)
    return boxes, np.where(split.crowd[rows] | split.difficult[rows], IGNORED, split.labels[rows])


def pad_rows(images: Sequence[GroundTruth], rows: int) -> PaddedRows:
    """Boxes [B, rows, 4], labels [B, rows] and counts [B], without the boxes that have no area."""
    boxes = np.zeros((len(images), rows, 4), dtype=np.float32)
    labels = np.zeros((len(images), rows), dtype=np.int64)
    counts = np.zeros(len(images), dtype=np.int64)
    for slot, (image_boxes, image_labels) in enumerate(images):
        corners = image_boxes.clip(0).astype(np.float32)
        keep = (corners[:, 2:] > corners[:, :2]).all(axis=1)  # rounding can close a sliver
        counts[slot] = count = keep.sum()
        boxes[slot, :count] = corners[keep]
        labels[slot, :count] = image_labels[keep]
    return boxes, labels, counts
