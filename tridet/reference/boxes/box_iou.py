"""IoU and generalised IoU of every box of one set with every box of another."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.boxes.box_math import Edges, edge_overlap, hull_sides


def _corners(boxes: Tensor, fmt: str) -> Edges:
    edges = widen(boxes).movedim(-1, 0).contiguous().unbind()
    x, y, width, height = edges
    if fmt == "xywh":
        return x, y, x + width, y + height
    if fmt == "cxcywh":
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return edges


def _fraction(part: Tensor, area: Tensor) -> Tensor:
    """Zero, with zero gradients, where there is no area."""
    return part / F.threshold(area, 0, math.inf)


def box_iou(first: Tensor, second: Tensor, *, fmt: str, generalized: bool) -> Tensor:
    """[..., N, M] for [..., N, 4] and [..., M, 4] with the same leading dimensions."""
    rows = _corners(first.unsqueeze(-2), fmt)
    columns = _corners(second.unsqueeze(-3), fmt)
    intersection, union = edge_overlap(rows, columns)
    iou = _fraction(intersection, union)
    if not generalized:
        return iou
    hull_width, hull_height = hull_sides(rows, columns)
    hull = hull_width * hull_height
    return iou - _fraction(hull - union, hull)
