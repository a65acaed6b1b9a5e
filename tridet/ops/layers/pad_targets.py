"""Rescaling, padding and checking torchvision's targets in one launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tridet.core.structures import checked_target, upload
from tridet.ops.op import Op
from tridet.reference.layers import pad_targets as reference
from tridet.reference.layers.pad_targets import PaddedTargets

ANY_LABEL = range(-(2**62), 2**62)


def _padded(boxes: Tensor, labels: Tensor, table: Tensor, *, length: int, **_: object) -> PaddedTargets:
    images = table.shape[0]
    return PaddedTargets(
        boxes=boxes.new_empty((images, length, 4), dtype=torch.float32),
        labels=table.new_empty((images, length)),
        counts=table.new_empty(images),
        image_sizes=table.new_empty((images, 2)),
        faults=table.new_zeros(images),
    )


_pad_targets = Op("layers.pad_targets.pad_targets", reference.pad_targets, _padded)


def pad_targets(
    targets: Sequence[Mapping[str, Tensor]],
    before: Sequence[Sequence[int]],
    after: Sequence[Sequence[int]],
    device: torch.device,
    labels_allowed: range = ANY_LABEL,
    least_rows: int = 1,
) -> PaddedTargets:
    """Each image's boxes and labels, for images that were resized from the heights and widths `before` to `after`."""
    if len(targets) != len(after):
        raise ValueError(f"there are {len(after)} images but targets for {len(targets)}")
    boxes, labels = zip(*[checked_target(index, target) for index, target in enumerate(targets)])
    counts = [image_boxes.shape[0] for image_boxes in boxes]
    table = []
    start = 0
    for count, old, new in zip(counts, before, after):
        table.append((start, count, *old, *new))
        start += count
    joined_boxes = torch.cat(boxes).detach() if start else boxes[0].new_zeros((1, 4))
    joined_labels = torch.cat(labels) if start else labels[0].new_zeros(1)
    if joined_boxes.device != device or joined_labels.device != device:
        raise ValueError(f"the targets are on {joined_boxes.device} and {joined_labels.device}, expected {device}")
    return _pad_targets(
        joined_boxes.contiguous(),
        joined_labels,
        upload(table, torch.int64, device),
        length=max(least_rows, *counts),
        lowest=labels_allowed.start,
        highest=labels_allowed.stop - 1,
    )
