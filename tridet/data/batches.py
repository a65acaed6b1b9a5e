"""A `BatchPlan` to tensors: decode, resize and flip each image straight into its place in the padded batch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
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


def load_batch(split: Split, plan: BatchPlan, pixels: Tensor) -> LoadedBatch:
    """Fill `pixels`, uint8 [B, H, W, 3] and holding anything, with the planned images."""
    for slot, index, size, flip in zip(pixels, plan.indices, plan.sizes, plan.flips):
        height, width = split.sizes[index].tolist()
        image = decode(split.files[index], (height, width), size)
        _place(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image, size, slot)
    targets = None if plan.box_rows is None else _targets(split, plan, plan.box_rows)
    batch = Batch(pixels.permute(0, 3, 1, 2), torch.tensor(plan.sizes, device="cpu"), targets)
    return LoadedBatch(batch, torch.tensor(plan.indices, device="cpu"), torch.from_numpy(split.sizes[plan.indices]))


def _place(image: Image.Image, size: tuple[int, int], slot: Tensor) -> None:
    source = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    if source.shape[2:] != size:
        source = F.interpolate(source, size, mode="bilinear", antialias=True)
    height, width = size
    target = slot.numpy()
    target[:height, :width] = source[0].permute(1, 2, 0).numpy()
    target[:height, width:] = 0
    target[height:] = 0


def _targets(split: Split, plan: BatchPlan, rows: int) -> Targets:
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
    return Targets(torch.from_numpy(boxes), torch.from_numpy(labels), torch.from_numpy(counts))
