"""Deformable attention as weighted bags of rows, so that the samples never exist as a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from tridet.reference.attention.deformable_attention import Shapes, corners, value_table


def deformable_attention(
    value: Tensor, locations: Tensor, weights: Tensor, *, level_shapes: Shapes, points: Sequence[int]
) -> Tensor:
    rows, shares = corners(value, locations, weights, level_shapes, points)
    table = value_table(value)
    shares = shares.flatten(0, 2).to(table.dtype)
    sums = F.embedding_bag(rows.flatten(0, 2), table, per_sample_weights=shares, mode="sum")
    return sums.view(*rows.shape[:2], value.shape[2] * value.shape[3]).to(value.dtype)
