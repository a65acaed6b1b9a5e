"""Predictions and true boxes as the set ops read them. A box is its centre and size, as fractions of the image."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.boxes.box_math import iou_and_penalty


def stack_sets(parts: Sequence[Tensor], queries: int) -> Tensor:
    """[S, B, queries, C]: the last queries of [s, B, q, C] or [B, q, C] parts, with zeros before those with fewer."""
    stacks = [widen(part if part.dim() == 4 else part[None]) for part in parts]
    return torch.cat([x if x.shape[2] == queries else F.pad(x, (0, 0, queries - x.shape[2], 0)) for x in stacks])


def stack_boxes(parts: Sequence[Tensor], queries: int, clamp: bool) -> Tensor:
    boxes = stack_sets(parts, queries)
    return boxes.clamp(0, 1) if clamp else boxes


def corners(boxes: Tensor) -> Tensor:
    centres, sizes = boxes.chunk(2, -1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def as_fractions(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """From [..., 4] xyxy pixels, in images of [..., 2] height and width."""
    near, far = boxes.chunk(2, -1)
    extent = image_sizes.flip(-1)
    return torch.cat([(near + far) / 2 / extent, (far - near) / extent], -1)


def true_boxes_at(box_index: Tensor, true_boxes: Tensor, starts: Tensor, image_sizes: Tensor | None) -> Tensor:
    """[..., B, Q, 4] for [..., B, Q] indices among each image's boxes. An index of -1 gives a harmless box."""
    paired = box_index >= 0
    boxes = true_boxes[torch.where(paired, starts[:, None] + box_index, 0)]
    if image_sizes is not None:
        boxes = as_fractions(boxes, image_sizes[:, None])
    return torch.where(paired[..., None], boxes, 0.5)


def labels_at(box_index: Tensor, labels: Tensor, starts: Tensor) -> Tensor:
    paired = box_index >= 0
    return torch.where(paired, labels[torch.where(paired, starts[:, None] + box_index, 0)], -1)


def pair_iou(boxes: Tensor, true_boxes: Tensor, box_index: Tensor, eps: float) -> Tensor:
    """Without a gradient, and 0 for a query without a box."""
    iou, _ = iou_and_penalty(corners(boxes.detach()), corners(true_boxes), "iou", eps)
    return torch.where(box_index >= 0, iou, 0)
