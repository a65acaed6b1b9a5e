"""Decoding a head that predicts each side as a distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from tridet.ops.dense.inputs import MOST_LOCATIONS, HeadLike, as_head, check_bins
from tridet.ops.op import Op
from tridet.reference.dense import expected_distances as reference


def _maps(distances: Sequence[Tensor], first_bin: float) -> list[Tensor]:
    """Channels-last."""
    maps = []
    for level in distances:
        images, _, *sizes = level.shape
        steps = (4 * sizes[1], 4) if len(sizes) == 2 else (4,)
        strides = (sizes[0] * steps[0], 1, *steps)
        maps.append(level.new_empty_strided((images, 4, *sizes), strides, dtype=torch.float32))
    return maps


_expected_distances = Op("dense.distances.expected_distances", reference.expected_distances, _maps)


@overload
def expected_distances(distances: Tensor, first_bin: int = 0) -> Tensor: ...
@overload
def expected_distances(distances: Sequence[Tensor], first_bin: int = 0) -> list[Tensor]: ...
def expected_distances(distances: HeadLike, first_bin: int = 0) -> HeadLike:
    """The mean of each side's softmax over its bins, in strides and in float32. There is no gradient.

    Args:
        distances: Per level [B, 4 * bins, H, W], or one flat [B, 4 * bins, L]. Four channels come back as they are.
        first_bin: The distance that the first bin stands for: the `first_bin` of the head's `DenseConfig`.

    Returns:
        Left, top, right and bottom, in the same form with 4 channels.
    """
    head = [level.detach() for level in as_head("distances", distances)]
    check_bins(head, first_bin)
    if head[0].shape[-1] > MOST_LOCATIONS:
        raise ValueError(f"an image may have at most {MOST_LOCATIONS} locations, got {head[0].shape[-1]}")
    maps = _expected_distances(head, first_bin=float(first_bin))
    return maps[0] if isinstance(distances, Tensor) else list(maps)
