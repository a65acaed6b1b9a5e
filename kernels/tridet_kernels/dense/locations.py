"""A dense head's locations: where they lie in the image, and where their outputs lie in memory.

A head is a tuple of dense per-level maps [B, C, H, W], or of one flat [B, C, L] for all levels.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import count_blocks, floats, locate, map_offset, pick


class Level(NamedTuple):
    """The leading fields of `tridet.core.levels.Level`. The defaults serve where a level's place does not matter."""

    height: int
    width: int
    step_y: int = 1
    step_x: int = 1
    offset: float = 0.0
    unit: float = 1.0


class Pyramid(NamedTuple):
    """Fields of `Level`, each for all levels."""

    heights: tuple[float, ...]
    widths: tuple[float, ...]
    steps_y: tuple[float, ...]
    steps_x: tuple[float, ...]
    offsets: tuple[float, ...]
    units: tuple[float, ...]


class Locations(NamedTuple):
    """N locations of one level of one image."""

    image: tl.tensor  # int64
    level: tl.tensor
    cells: tl.tensor  # of that level, int64
    length: tl.tensor  # L, the cells of all levels
    unit: tl.tensor  # pixels per unit of predicted distance
    cell: tl.tensor  # [N] within the level
    location: tl.tensor  # [N] within the image
    position: tl.tensor  # [N] within a [B, L] array
    exists: tl.tensor  # [N]
    x: tl.tensor  # [N] in pixels
    y: tl.tensor


@functools.lru_cache(256)
def plan_locations(levels: tuple[Level, ...], block: int) -> tuple[Pyramid, int, int]:
    """The `Level`s as a pyramid, its blocks per image, and its locations per image."""
    pyramid = Pyramid(
        heights=floats(level.height for level in levels),
        widths=floats(level.width for level in levels),
        steps_y=floats(level.step_y for level in levels),
        steps_x=floats(level.step_x for level in levels),
        offsets=floats(level.offset for level in levels),
        units=floats(level.unit for level in levels),
    )
    blocks = count_blocks(pyramid.heights, pyramid.widths, 1, block)
    return pyramid, blocks, count_blocks(pyramid.heights, pyramid.widths, 1, 1)


def is_channels_last(maps: Sequence[torch.Tensor]) -> bool:
    """Of a head that is dense in the layout of its first map."""
    return not maps[0].is_contiguous()


def as_head(maps: Sequence[torch.Tensor] | None) -> tuple[torch.Tensor, ...] | None:
    return tuple(maps) if maps else None


@triton.jit
def locations_at(
    pyramid: tl.tuple,
    length: tl.tensor,
    image: tl.tensor,
    level: tl.tensor,
    before: tl.tensor,
    cell: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    exists: tl.tensor,
) -> tl.tuple:
    """`before` counts the cells of the earlier levels."""
    cells = pick(pyramid.heights, level).to(tl.int64) * pick(pyramid.widths, level).to(tl.int32)
    index = before.to(tl.int32) + cell
    x = pick(pyramid.offsets, level) + column.to(tl.float32) * pick(pyramid.steps_x, level)
    y = pick(pyramid.offsets, level) + row.to(tl.float32) * pick(pyramid.steps_y, level)
    unit = pick(pyramid.units, level)
    return Locations(image, level, cells, length, unit, cell, index, image * length + index, exists, x, y)


@triton.jit
def block_locations(pyramid: tl.tuple, blocks: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's block, in a grid of `blocks` programs an image."""
    image = (tl.program_id(0) // blocks).to(tl.int64)
    level, first, cells, before = locate(tl.program_id(0) % blocks, pyramid.heights, pyramid.widths, 1, BLOCK)
    cell = first.to(tl.int32) + tl.arange(0, BLOCK)
    width = pick(pyramid.widths, level).to(tl.int32)
    return locations_at(pyramid, length, image, level, before, cell, cell // width, cell % width, cell < cells)


@triton.jit
def first_channel(maps: tl.tuple, at: tl.tuple, channels: tl.tensor, CHANNELS_LAST: tl.constexpr) -> tl.tuple:
    """[N] pointers to the locations' first channel, and the step from one channel to the next."""
    cell = at.location if len(maps) == 1 else at.cell
    cells = at.length.to(tl.int64) if len(maps) == 1 else at.cells
    pointers = pick(maps, at.level) + map_offset(at.image, 0, cell, cells, channels, CHANNELS_LAST)
    return pointers, tl.full((), 1, tl.int32) if CHANNELS_LAST else cells


@triton.jit
def side_distances(box: tl.tuple, at: tl.tuple) -> tl.tuple:
    """Left, top, right and bottom."""
    return at.x - box[0], at.y - box[1], box[2] - at.x, box[3] - at.y


@triton.jit
def around_origin(distances: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """The box that has `scale` times these distances from (0, 0). It also takes a box's gradient to the distances."""
    return -distances[0] * scale, -distances[1] * scale, distances[2] * scale, distances[3] * scale


@triton.jit
def is_inside(box: tl.tuple, at: tl.tuple, margin: tl.tensor) -> tl.tensor:
    left, top, right, bottom = side_distances(box, at)
    return (left > margin) & (top > margin) & (right > margin) & (bottom > margin)


@triton.jit
def from_centre(box: tl.tuple, at: tl.tuple) -> tl.tuple:
    return at.x - (box[0] + box[2]) * 0.5, at.y - (box[1] + box[3]) * 0.5


@triton.jit
def is_central(box: tl.tuple, at: tl.tuple, radius: tl.tensor) -> tl.tensor:
    x, y = from_centre(box, at)
    return (tl.abs(x) < radius) & (tl.abs(y) < radius)


@triton.jit
def centerness(distances: tl.tuple) -> tl.tensor:
    left, top, right, bottom = distances
    return tl.sqrt(
        tl.minimum(left, right) / tl.maximum(left, right) * tl.minimum(top, bottom) / tl.maximum(top, bottom)
    )
