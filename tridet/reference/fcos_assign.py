"""FCOS target assignment: each location takes the smallest box that claims it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tridet.fcos_config import FCOSLevel
from tridet.structures import Targets, real_rows

BOXES_AT_ONCE = 64  # bounds the [B, boxes, L] intermediates


def _axes(level: FCOSLevel, like: Tensor) -> tuple[Tensor, Tensor]:
    x = level.offset + torch.arange(level.width, device=like.device, dtype=like.dtype) * level.step_x
    return x, level.offset + torch.arange(level.height, device=like.device, dtype=like.dtype) * level.step_y


def locations(levels: Sequence[FCOSLevel], like: Tensor) -> Tensor:
    """[L, 2] x and y, level by level and row by row."""
    return torch.cat(
        [torch.stack(torch.meshgrid(*_axes(level, like), indexing="xy"), -1).view(-1, 2) for level in levels]
    )


def _claims(targets: Targets, levels: Sequence[FCOSLevel], closed: bool) -> Iterator[tuple[slice, Tensor]]:
    """Some of the boxes, and for those [B, n, L]: whether the box claims the location."""
    within = torch.le if closed else torch.lt
    axes, real = [_axes(level, targets.boxes) for level in levels], real_rows(targets)

    def along(points: Tensor, start: Tensor, end: Tensor, level: FCOSLevel) -> tuple[Tensor, Tensor]:
        """Every condition splits by axis: both axes must allow a location, and one must reach the range."""
        size = torch.maximum(points - start, end - points)
        central = (points - (start + end) * 0.5).abs() < level.radius
        return (points > start) & (points < end) & central & within(size, level.upper), within(-size, -level.lower)

    for first in range(0, real.shape[1], BOXES_AT_ONCE):
        rows = slice(first, first + BOXES_AT_ONCE)
        x1, y1, x2, y2 = targets.boxes[:, rows, :, None].unbind(2)
        claims = []
        for level, (x, y) in zip(levels, axes):
            (allowed_x, reaches_x), (allowed_y, reaches_y) = along(x, x1, x2, level), along(y, y1, y2, level)
            allowed = (allowed_y & real[:, rows, None])[..., None] & allowed_x[..., None, :]
            claims.append((allowed & (reaches_y[..., None] | reaches_x[..., None, :])).flatten(2))
        yield rows, torch.cat(claims, 2)


def choose_boxes(targets: Targets, levels: Sequence[FCOSLevel], closed: bool) -> Tensor:
    """[B, L] box indices; -1 is background."""
    boxes = targets.boxes if targets.boxes.is_mps else targets.boxes.double()
    order = (boxes[..., 2:] - boxes[..., :2]).prod(-1).argsort(dim=1, stable=True)
    priority = (order.shape[1] - order.argsort(1)).int()  # N for the smallest box, down to 1
    best = priority.new_zeros(())
    for rows, claims in _claims(targets, levels, closed):
        best = torch.maximum(best, (claims * priority[:, rows, None]).amax(1))
    by_priority = torch.cat([torch.full_like(order[:, :1], -1), order.flip(1)], 1)
    return by_priority.gather(1, best.long())


def side_distances(boxes: Tensor, points: Tensor) -> Tensor:
    """Left, top, right and bottom."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def centerness(distances: Tensor) -> Tensor:
    near, far = distances[..., :2], distances[..., 2:]
    return (torch.minimum(near, far) / torch.maximum(near, far)).prod(-1).sqrt()


def fcos_assign(targets: Targets, levels: Sequence[FCOSLevel], closed: bool) -> list[Tensor]:
    box_index = choose_boxes(targets, levels, closed)
    positive, row = box_index >= 0, box_index.clamp(min=0)
    labels = torch.where(positive, targets.labels.gather(1, row), -1)
    distances = side_distances(targets.boxes.take_along_dim(row[..., None], 1), locations(levels, targets.boxes))
    claims, contested = torch.zeros_like(box_index), torch.zeros_like(positive)
    for rows, claimed in _claims(targets, levels, closed):
        claims += claimed.sum(1)
        contested |= (claimed & (targets.labels[:, rows, None] != labels[:, None])).any(1)
    quality = torch.where(positive, centerness(distances), 0)
    return [box_index, labels, torch.where(positive[..., None], distances, 0), quality, claims, contested]
