"""Multi-scale deformable attention (Zhu et al., 2021)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen

Shapes = Sequence[Sequence[int]]  # each level's height and width


def deformable_attention(
    value: Tensor, locations: Tensor, weights: Tensor, *, level_shapes: Shapes, points: Sequence[int]
) -> Tensor:
    """[B, Q, heads * D], from `value` [B, cells, heads, D], `locations` [B, Q, heads, K, 2] and their `weights`."""
    rows, shares = corners(value, locations, weights, level_shapes, points)
    samples = value_table(value)[rows]  # [B, Q, heads, 4K, D]
    return (samples * shares[..., None]).sum(3).flatten(2).to(value.dtype)


def value_table(value: Tensor) -> Tensor:
    """[1 + B * cells * heads, D]. The first row is zeros, and stands for every cell outside a level."""
    return F.pad(widen(value).flatten(0, 2), (0, 0, 1, 0))


def corners(
    value: Tensor, locations: Tensor, weights: Tensor, level_shapes: Shapes, points: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """For the four cells around each point, their rows in `value_table` and their weights: [B, Q, heads, 4K] each."""
    images, cells, heads, _ = value.shape
    image = torch.arange(images, device=value.device)[:, None, None, None]
    head = torch.arange(heads, device=value.device)[:, None]
    levels = zip(level_shapes, widen(locations).split(list(points), 3), widen(weights).split(list(points), 3))
    rows, shares = [], []
    start = 0
    for (height, width), location, weight in levels:
        columns = _neighbours(location[..., 0], width)
        for y, y_inside, y_share in _neighbours(location[..., 1], height):
            for x, x_inside, x_share in columns:
                cell = image * cells + start + y * width + x
                rows.append(torch.where(y_inside & x_inside, 1 + cell * heads + head, 0))
                shares.append(weight * y_share * x_share)
        start += height * width
    return torch.cat(rows, 3), torch.cat(shares, 3)


def _neighbours(fraction: Tensor, size: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Along one axis, the cells before and after a point: each one's index, whether it exists, and its share."""
    pixel = (fraction * size - 0.5).clamp(-2, size + 1)  # so that infinity is outside, while NaN stays NaN
    before = pixel.detach().floor()
    cells = ((before, 1 - (pixel - before)), (before + 1, pixel - before))
    return [(index.nan_to_num().long(), (index >= 0) & (index < size), share) for index, share in cells]
