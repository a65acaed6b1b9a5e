"""FCOS's assignment in memory linear in boxes plus locations.

Every condition splits by axis: a location's row and column must both allow the box, and one of them must reach the
level's range. So the conditions are tested on rows and columns, and only the answers are spread over the map.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tridet.core.levels import Level
from tridet.core.structures import BACKGROUND, IGNORED, Targets, real_rows
from tridet.reference.dense.fcos_assign import FCOSAssignment, describe, labels_of
from tridet.reference.dense.locations import lines

BOXES_AT_ONCE = 64  # bounds the [B, boxes, L] intermediates


def _along_axis(start: Tensor, end: Tensor, positions: Tensor, level: Level, closed: bool) -> tuple[Tensor, Tensor]:
    """[B, n, positions]: whether each allows the box, and whether it also reaches the range."""
    below = torch.le if closed else torch.lt
    before = positions - start
    after = end - positions
    size = torch.maximum(before, after)
    central = (positions - (start + end) * 0.5).abs() < level.radius
    allows = (torch.minimum(before, after) > 0) & central & below(size, level.upper)
    return allows, allows & (size >= level.lower if closed else size > level.lower)


def _claims(boxes: Tensor, present: Tensor, levels: Sequence[Level], closed: bool) -> Iterator[tuple[slice, Tensor]]:
    """Some of the boxes, and for those [B, n, L]: whether the box is `present` and claims the location."""
    boxes = torch.where(present[..., None], boxes, 0)
    for first in range(0, boxes.shape[1], BOXES_AT_ONCE):
        rows = slice(first, first + BOXES_AT_ONCE)
        x1, y1, x2, y2 = boxes[:, rows].split(1, 2)
        claims = []
        for level in levels:
            x, y = lines(level, boxes)
            x_allows, x_reaches = _along_axis(x1, x2, x, level, closed)
            y_allows, y_reaches = _along_axis(y1, y2, y, level, closed)
            # Each axis counts 1 if it allows and 2 if it reaches. Bytes multiply far faster than bools broadcast.
            product = (y_allows.byte() + y_reaches)[..., None] * (x_allows.byte() + x_reaches)[..., None, :]
            claims.append(product.flatten(2))
        yield rows, torch.cat(claims, 2) > 1


def _object_claims(targets: Targets, levels: Sequence[Level], closed: bool) -> Iterator[tuple[slice, Tensor]]:
    return _claims(targets.boxes, real_rows(targets) & (targets.labels != IGNORED), levels, closed)


def choose_boxes(targets: Targets, levels: Sequence[Level], closed: bool) -> Tensor:
    boxes = targets.boxes if targets.boxes.is_mps else targets.boxes.double()
    largest_first = (boxes[..., 2:] - boxes[..., :2]).prod(-1).argsort(dim=1, stable=True).flip(1)
    priority = largest_first.argsort(1).int() + 1
    best = priority.new_zeros(())
    for rows, claims in _object_claims(targets, levels, closed):
        best = torch.maximum(best, (claims * priority[:, rows, None]).amax(1))
    box_index = torch.where(best > 0, largest_first.gather(1, (best - 1).clamp(min=0).long()), BACKGROUND)

    is_region = real_rows(targets) & (targets.labels == IGNORED)
    if not boxes.is_cpu or torch.compiler.is_compiling() or is_region.any():
        anywhere = [level._replace(radius=torch.inf, lower=0.0, upper=torch.inf) for level in levels]
        for _, inside in _claims(targets.boxes, is_region, anywhere, closed):
            box_index = box_index.masked_fill(inside.any(1) & (box_index < 0), IGNORED)
    return box_index


def fcos_assign(
    boxes: Tensor, labels: Tensor, counts: Tensor, *, levels: Sequence[Level], closed: bool
) -> FCOSAssignment:
    targets = Targets(boxes, labels, counts)
    box_index = choose_boxes(targets, levels, closed)
    chosen_labels = labels_of(box_index, labels)
    claims = torch.zeros_like(box_index)
    contested = torch.zeros_like(box_index, dtype=torch.bool)
    for rows, claimed in _object_claims(targets, levels, closed):
        claims += claimed.sum(1)
        contested |= (claimed & (labels[:, rows, None] != chosen_labels[:, None])).any(1)
    return describe(box_index, claims, contested, targets, levels)
