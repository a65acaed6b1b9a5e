"""Overlap between xyxy boxes, and the IoU losses. Arguments are [..., 4] and broadcast."""

from __future__ import annotations

import math

import torch
from torch import Tensor

LEAST_IOU = 1e-12  # keeps -ln IoU finite
CIOU_EPS = 1e-7  # torchvision's CIoU applies the caller's eps to the aspect term alone

Edges = tuple[Tensor, ...]  # x1, y1, x2, y2


def edge_overlap(a: Edges, b: Edges) -> tuple[Tensor, Tensor]:
    """Areas of the intersection and of the union."""
    width = (torch.minimum(a[2], b[2]) - torch.maximum(a[0], b[0])).relu()
    height = (torch.minimum(a[3], b[3]) - torch.maximum(a[1], b[1])).relu()
    intersection = width * height
    return intersection, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection


def hull_sides(a: Edges, b: Edges) -> tuple[Tensor, Tensor]:
    """Width and height of the smallest box around both."""
    return torch.maximum(a[2], b[2]) - torch.minimum(a[0], b[0]), torch.maximum(a[3], b[3]) - torch.minimum(a[1], b[1])


def ratio(numerator: Tensor, denominator: Tensor, eps: float = 0) -> Tensor:
    """numerator / (denominator + eps). Without an eps, a ratio over zero is zero, and so are its gradients."""
    return numerator / (denominator + eps if eps else denominator.masked_fill(denominator.logical_not(), math.inf))


def _aspect_angle(box: Edges) -> Tensor:
    """atan(width / height), and 0 for a point."""
    width = box[2] - box[0]
    height = box[3] - box[1]
    # atan2 has gradients at zero height, where the quotient has none. It differs by pi for a negative height.
    sign = torch.where(height < 0, -1, 1)
    return torch.atan2(width * sign, height * sign)


def iou_and_penalty(a: Tensor, b: Tensor, kind: str, eps: float = 1e-7) -> tuple[Tensor, Tensor | float]:
    """IoU, and what "giou", "diou" or "ciou" subtracts from it."""
    first = a.unbind(-1)
    second = b.unbind(-1)
    area_eps = CIOU_EPS if kind == "ciou" else eps
    intersection, union = edge_overlap(first, second)
    iou = ratio(intersection, union, area_eps)
    if kind in ("iou", "log_iou"):
        return iou, 0.0
    hull_width, hull_height = hull_sides(first, second)
    if kind == "giou":
        hull = hull_width * hull_height
        return iou, ratio(hull - union, hull, area_eps)
    centre_x = ((first[0] - second[0]) + (first[2] - second[2])) * 0.5  # from one centre to the other
    centre_y = ((first[1] - second[1]) + (first[3] - second[3])) * 0.5
    distance = ratio(centre_x.square() + centre_y.square(), hull_width.square() + hull_height.square(), area_eps)
    if kind == "diou":
        return iou, distance
    aspect = 4 / math.pi**2 * (_aspect_angle(first) - _aspect_angle(second)).square()
    trade_off = ratio(aspect, 1 - iou + aspect, eps).detach()
    return iou, distance + trade_off * aspect


def iou_loss(a: Tensor, b: Tensor, kind: str, eps: float = 1e-7) -> Tensor:
    """`kind` is "log_iou", "iou", "giou", "diou" or "ciou"."""
    iou, penalty = iou_and_penalty(a, b, kind, eps)
    return -iou.clamp(min=LEAST_IOU).log() if kind == "log_iou" else 1 - iou + penalty
