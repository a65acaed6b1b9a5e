"""The locations that a box's program visits: a rectangle of cells on each level."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tridet_kernels.dense.locations import locations_at
from tridet_kernels.primitives.levels import pick


class Window(NamedTuple):
    level: tl.tensor
    left: tl.tensor  # the first column
    top: tl.tensor  # the first row
    width: tl.tensor
    cells: tl.tensor


class Points(NamedTuple):
    """The fields of `Locations` that locations of several levels have too."""

    unit: tl.tensor
    position: tl.tensor
    x: tl.tensor
    y: tl.tensor


@triton.jit
def _cells_over(start: tl.tensor, end: tl.tensor, offset: tl.tensor, step: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The first, and the number, of at least the columns or rows that lie between `start` and `end`."""
    first = tl.minimum(tl.maximum(tl.floor((start - offset) / step), 0.0), size)
    stop = tl.minimum(tl.maximum(tl.ceil((end - offset) / step) + 1, first), size)
    return first.to(tl.int32), (stop - first).to(tl.int32)


@triton.jit
def window_over(pyramid: tl.tuple, level: tl.tensor, box: tl.tuple) -> tl.tuple:
    offset = pick(pyramid.offsets, level)
    left, width = _cells_over(box[0], box[2], offset, pick(pyramid.steps_x, level), pick(pyramid.widths, level))
    top, height = _cells_over(box[1], box[3], offset, pick(pyramid.steps_y, level), pick(pyramid.heights, level))
    return Window(level, left, top, width, width * height)


@triton.jit
def whole_level(pyramid: tl.tuple, level: tl.tensor) -> tl.tuple:
    width = pick(pyramid.widths, level).to(tl.int32)
    zero = tl.zeros_like(width)
    return Window(level, zero, zero, width, width * pick(pyramid.heights, level).to(tl.int32))


@triton.jit
def _cells_near(centre: tl.tensor, side: tl.tensor, offset: tl.tensor, step: tl.tensor, size: tl.tensor) -> tl.tuple:
    count = tl.minimum(side.to(tl.float32), size)
    first = tl.floor((centre - offset) / step - (count - 1) * 0.5 + 0.5)
    return tl.minimum(tl.maximum(first, 0.0), size - count).to(tl.int32), count.to(tl.int32)


@triton.jit
def window_near(pyramid: tl.tuple, level: tl.tensor, box: tl.tuple, side: tl.tensor) -> tl.tuple:
    """A square of `side` cells around the box's centre, shifted into the map."""
    offset = pick(pyramid.offsets, level)
    x = (box[0] + box[2]) * 0.5
    y = (box[1] + box[3]) * 0.5
    left, width = _cells_near(x, side, offset, pick(pyramid.steps_x, level), pick(pyramid.widths, level))
    top, height = _cells_near(y, side, offset, pick(pyramid.steps_y, level), pick(pyramid.heights, level))
    return Window(level, left, top, width, width * height)


@triton.jit
def window_locations(
    pyramid: tl.tuple, length: tl.tensor, image: tl.tensor, window: tl.tuple, start: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """BLOCK of a window's cells, from its cell `start` on."""
    before = tl.zeros((), tl.float32)
    for earlier in tl.static_range(len(pyramid.heights) - 1):
        before += tl.where(earlier < window.level, pyramid.heights[earlier] * pyramid.widths[earlier], 0.0)
    place = start + tl.arange(0, BLOCK)
    row = window.top + place // window.width
    column = window.left + place % window.width
    cell = row * pick(pyramid.widths, window.level).to(tl.int32) + column
    return locations_at(pyramid, length, image, window.level, before, cell, row, column, place < window.cells)


@triton.jit
def points_at(pyramid: tl.tuple, length: tl.tensor, image: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The locations that have these indices within their image."""
    x = tl.zeros(index.shape, tl.float32)
    y = tl.zeros_like(x)
    unit = tl.zeros_like(x)
    cell = index
    for level in tl.static_range(len(pyramid.heights)):
        width = pyramid.widths[level].to(tl.int32)
        x = tl.where(cell >= 0, pyramid.offsets[level] + (cell % width).to(tl.float32) * pyramid.steps_x[level], x)
        y = tl.where(cell >= 0, pyramid.offsets[level] + (cell // width).to(tl.float32) * pyramid.steps_y[level], y)
        unit = tl.where(cell >= 0, pyramid.units[level], unit)
        cell -= width * pyramid.heights[level].to(tl.int32)
    return Points(unit, image * length + index, x, y)
