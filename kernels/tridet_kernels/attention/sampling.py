"""What deformable attention's kernels share: a program's queries, and the four cells around a point."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import triton
import triton.language as tl

from tridet_kernels.primitives.levels import floats


def pyramid(level_shapes: Sequence[Sequence[int]], points: Sequence[int]) -> tuple[tuple[float, ...], ...]:
    """Each level's height, width and first point, in the form that `corners` takes."""
    heights, widths = zip(*level_shapes)
    return floats(heights), floats(widths), floats(itertools.accumulate(points[:-1], initial=0))


@triton.jit
def own_queries(queries: tl.tensor, HEADS: tl.constexpr, QUERIES: tl.constexpr) -> tl.tuple:
    """A program has one head of a block of one image's queries: those three, its rows of [B, Q, heads], and a mask."""
    blocks = tl.cdiv(queries, QUERIES)
    head = tl.program_id(0) % HEADS
    block = tl.program_id(0) // HEADS % blocks
    image = (tl.program_id(0) // HEADS // blocks).to(tl.int64)
    query = block * QUERIES + tl.arange(0, QUERIES)
    return image, head, block, (image * queries + query) * HEADS + head, query < queries


@triton.jit
def _neighbours(fraction: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Along one axis: the cell before a point, whether it and the next one exist, and the next one's share."""
    pixel = fraction.to(tl.float32) * size - 0.5
    pixel = tl.where(pixel < -2.0, -2.0, tl.where(pixel > size + 1.0, size + 1.0, pixel))  # NaN stays NaN
    before = tl.floor(pixel)
    has_before = (before >= 0.0) & (before < size)
    has_after = (before >= -1.0) & (before < size - 1.0)
    return tl.where(has_before | has_after, before, 0.0).to(tl.int32), has_before, has_after, pixel - before


@triton.jit
def corners(
    location: tl.tensor,  # pointers to x, which y follows
    real: tl.tensor,
    point: tl.tensor,
    heights: tl.tuple,
    widths: tl.tuple,
    first_points: tl.tuple,
    STRIDE: tl.constexpr,  # elements from a cell to the next
) -> tl.tuple:
    """The four cells around each location, row by row: a tuple of their offsets, and one of whether they exist.

    Then come the shares of the right-hand cells and of the lower ones, and the level's width and height.
    """
    height, width = heights[0], widths[0]
    start = tl.zeros((), tl.int32)
    for level in tl.static_range(1, len(heights)):
        reached = point >= first_points[level]
        start = tl.where(reached, start + height.to(tl.int32) * width.to(tl.int32), start)
        height = tl.where(reached, heights[level], height)
        width = tl.where(reached, widths[level], width)
    x, left, right, across = _neighbours(tl.load(location, real, -1.0), width)  # padding lies outside
    y, top, bottom, down = _neighbours(tl.load(location + 1, real, -1.0), height)
    upper = (start + y * width.to(tl.int32) + x).to(tl.int64) * STRIDE
    lower = upper + width.to(tl.int64) * STRIDE
    offsets = (upper, upper + STRIDE, lower, lower + STRIDE)
    exist = (real & top & left, real & top & right, real & bottom & left, real & bottom & right)
    return offsets, exist, across, down, width, height


@triton.jit
def bilinear_shares(across: tl.tensor, down: tl.tensor) -> tl.tuple:
    return (1.0 - down) * (1.0 - across), (1.0 - down) * across, down * (1.0 - across), down * across
