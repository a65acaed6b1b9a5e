"""Anchors: each level's cell anchors, shifted to every cell."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.structures import upload


def anchor_grid(like: Tensor, *, corners: Sequence[float], grids: Sequence[tuple[int, int, int, int]]) -> Tensor:
    """[A, 4] on the device of `like`.

    Args:
        corners: The cell anchors of all levels, flattened.
        grids: Each level's height and width, and its pixels from row to row and from column to column.
    """
    cell_anchors = upload(corners, torch.float32, like.device).view(len(grids), -1, 4)
    levels = []
    for centred, (height, width, step_y, step_x) in zip(cell_anchors, grids):
        rows = torch.arange(height, device=like.device) * step_y
        columns = torch.arange(width, device=like.device) * step_x
        y, x = torch.meshgrid(rows.float(), columns.float(), indexing="ij")
        levels.append((torch.stack([x, y, x, y], -1)[:, :, None] + centred).view(-1, 4))
    return torch.cat(levels)
