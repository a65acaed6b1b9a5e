"""Which locations can describe a box, when a side's bins cover only a range of distances.

A level spans a box if the location nearest to the box's centre is sure to reach both of its ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.levels import Level


class Reach(NamedTuple):
    first_bin: float  # the distance that it stands for, in strides
    last_bin: float


class Extent(NamedTuple):
    """How each box compares with the pyramid."""

    long: Tensor  # the finest level does not span it
    slender: Tensor  # it is long, and may lie between two rows or columns of the finest level that spans it
    too_long: Tensor  # no level spans it


def extent_of(boxes: Tensor, levels: Sequence[Level], reach: Reach) -> Extent:
    strides = sorted(level.unit for level in levels)
    shorter, longer = (boxes[..., 2:] - boxes[..., :2]).aminmax(dim=-1)
    span = 2 * reach.last_bin - 1  # in strides
    spanning_stride = torch.full_like(longer, strides[-1])
    for stride in reversed(strides):
        spanning_stride = torch.where(longer <= span * stride, stride, spanning_stride)
    long = spanning_stride > strides[0]
    return Extent(long, slender=long & (shorter < spanning_stride + 1), too_long=longer > span * strides[-1])


def reaches(distances: Tensor, strides: Tensor, extent: Extent, reach: Reach) -> Tensor:
    """Whether [..., L, 4] distances lie within the bins. A box that is too long is left to the coarsest level."""
    nearest, farthest = distances.aminmax(dim=-1)
    last_resort = extent.too_long & (strides == strides.max())
    return (nearest >= reach.first_bin * strides) & ((farthest <= reach.last_bin * strides) | last_resort)
