"""A dense head's locations, and its outputs by location. L runs level by level, row by row."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.levels import Level
from tridet.core.precision import widen


def by_anchor(level: Tensor, channels: int) -> Tensor:
    """A [B, A * channels, H, W] map viewed as [B, H * W, A, channels]."""
    return level.flatten(2).unflatten(1, (-1, channels)).permute(0, 3, 1, 2)


def as_rows(maps: Sequence[Tensor], channels: int) -> Tensor:
    """Per-level maps as [B, L, channels], in float32 or better, with a row for each anchor of each cell."""
    return torch.cat([by_anchor(widen(level), channels).flatten(1, 2) for level in maps], 1)


def lines(level: Level, like: Tensor) -> tuple[Tensor, Tensor]:
    """The x of each column and the y of each row."""
    columns = torch.arange(level.width, dtype=like.dtype, device=like.device)
    rows = torch.arange(level.height, dtype=like.dtype, device=like.device)
    return level.offset + columns * level.step_x, level.offset + rows * level.step_y


def points(levels: Sequence[Level], like: Tensor) -> Tensor:
    """[L, 2] x and y, in pixels."""
    grids = [torch.stack(torch.meshgrid(*lines(level, like), indexing="xy"), -1) for level in levels]
    return torch.cat([grid.flatten(0, 1) for grid in grids])


def per_location(levels: Sequence[Level], field: str, like: Tensor) -> Tensor:
    """[L]: that field of each location's level."""
    return torch.cat([like.new_full((level.height * level.width,), getattr(level, field)) for level in levels])


def side_distances(boxes: Tensor, points: Tensor) -> Tensor:
    """[..., 4] left, top, right and bottom. All are positive for a point inside its box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def around_origin(distances: Tensor) -> Tensor:
    """The box that has these distances from (0, 0)."""
    return torch.cat([-distances[..., :2], distances[..., 2:]], -1)


def is_inside(boxes: Tensor, points: Tensor, margin: float | Tensor = 0.0) -> Tensor:
    return side_distances(boxes, points).amin(-1) > margin


def from_centre(boxes: Tensor, points: Tensor) -> Tensor:
    """[..., 2] x and y of the points, counted from the boxes' centres."""
    return points - (boxes[..., :2] + boxes[..., 2:]) * 0.5


def centerness(distances: Tensor) -> Tensor:
    left, top, right, bottom = distances.unbind(-1)
    across = torch.minimum(left, right) / torch.maximum(left, right)
    down = torch.minimum(top, bottom) / torch.maximum(top, bottom)
    return (across * down).sqrt()
