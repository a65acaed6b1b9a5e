"""Which locations can describe a box, when a side's bins cover only a range of distances.

A level spans a box if the location nearest to the box's centre is sure to reach both of its ends.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tridet_kernels.dense.locations import side_distances


class Reach(NamedTuple):
    """With infinite bins, every location reaches every box and no box is long."""

    first_bin: float  # in strides
    last_bin: float
    finest_stride: float
    coarsest_stride: float


class Extent(NamedTuple):
    """How a box compares with the pyramid."""

    long: tl.tensor  # the finest level does not span it
    slender: tl.tensor  # it is long, and may lie between two rows or columns of the finest level that spans it
    too_long: tl.tensor  # no level spans it


@triton.jit
def extent_of(box: tl.tuple, pyramid: tl.tuple, reach: tl.tuple) -> tl.tuple:
    shorter = tl.minimum(box[2] - box[0], box[3] - box[1])
    longer = tl.maximum(box[2] - box[0], box[3] - box[1])
    span = 2 * reach.last_bin - 1  # in strides
    spanning_stride = tl.zeros_like(longer) + reach.coarsest_stride
    for level in tl.static_range(len(pyramid.units)):
        stride = pyramid.units[level]
        spanning_stride = tl.where(longer <= span * stride, tl.minimum(spanning_stride, stride), spanning_stride)
    long = spanning_stride > reach.finest_stride
    return Extent(long, long & (shorter < spanning_stride + 1), longer > span * reach.coarsest_stride)


@triton.jit
def reaches(box: tl.tuple, at: tl.tuple, extent: tl.tuple, reach: tl.tuple) -> tl.tensor:
    """Whether the distances to the box lie within the bins. A box that is too long is left to the coarsest level."""
    left, top, right, bottom = side_distances(box, at)
    nearest = tl.minimum(tl.minimum(left, top), tl.minimum(right, bottom))
    farthest = tl.maximum(tl.maximum(left, top), tl.maximum(right, bottom))
    last_resort = extent.too_long & (at.unit == reach.coarsest_stride)
    return (nearest >= reach.first_bin * at.unit) & ((farthest <= reach.last_bin * at.unit) | last_resort)


@triton.jit
def inside_margin(extent: tl.tuple, at: tl.tuple, margin: tl.tensor) -> tl.tensor:
    """The margin for `is_inside`: a slender box counts as holding every location whose cell it overlaps."""
    return tl.where(extent.slender, -0.5 * at.unit, margin)
