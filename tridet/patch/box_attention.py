"""Deformable attention around reference boxes, as the decoders of RT-DETR and D-FINE have it in every library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tridet.core.precision import widen
from tridet.ops.attention.deformable_attention import deformable_attention


def attend_around_boxes(
    attention: Any,
    queries: Tensor,
    value: Tensor,
    boxes: Tensor,
    shapes: Sequence[Sequence[int]],
    points: Sequence[int],
    scale: float,
    point_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result and the weights. A point lies at its box's centre + offset * size * `scale` * its `point_scales`.

    Args:
        attention: A module with `n_heads`, and the layers `sampling_offsets` and `attention_weights`.
        value: [B, cells, heads * D].
        boxes: [B, Q, 1, 4].
        points: Their number on each level.
    """
    samples = (*queries.shape[:2], attention.n_heads, sum(points))
    offsets = attention.sampling_offsets(queries).view(*samples, 2)
    weights = attention.attention_weights(queries).view(samples).softmax(-1)
    centres, sizes = widen(boxes).unsqueeze(2).chunk(2, -1)
    if point_scales is not None:
        sizes = sizes * point_scales[:, None]
    locations = torch.addcmul(centres, offsets, sizes, value=scale)
    heads = value.unflatten(2, (attention.n_heads, -1))
    return deformable_attention(heads, shapes, locations, weights, points), weights
