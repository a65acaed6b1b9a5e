"""Overlap between xyxy boxes, and the IoU losses. Arguments are [..., 4] and broadcast."""

from __future__ import annotations

import torch
from torch import Tensor

LEAST_IOU = 1e-12  # keeps -ln IoU finite


def overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Areas of the intersection and of the union."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).relu()
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).relu()
    shared = width * height
    return shared, (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared


def exact_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU for choosing indices. Boxes that do not intersect give 0, even empty ones; a NaN coordinate gives 0."""
    shared, union = overlap(a, b)
    return torch.where(shared > 0, shared / union, 0)


def iou_loss(a: Tensor, b: Tensor, kind: str, eps: float = 1e-7) -> Tensor:
    shared, union = overlap(a, b)
    iou = shared / (union + eps)
    if kind == "log_iou":
        return -iou.clamp(min=LEAST_IOU).log()
    if kind == "iou":
        return 1 - iou
    hull_width, hull_height = (torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])).unbind(-1)
    hull = hull_width * hull_height
    return 1 - iou + (hull - union) / (hull + eps)
