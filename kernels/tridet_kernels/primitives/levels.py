"""One launch for all pyramid levels: each program finds its level, then picks that level's pointer and sizes.

Per-level numbers travel as tuples of floats. Triton recompiles for integers inside a tuple whenever one becomes 1
or a multiple of 16, and a table on the device would have to outlive every CUDA graph that reads it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import triton
import triton.language as tl

from tridet_kernels.runtime.launch import cdiv

ANCHORS = tl.constexpr(256)  # in a block of `locate_anchors`


def floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, values))


def level_sizes(maps: Sequence[torch.Tensor]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Heights and widths of [B, C, H, W] maps."""
    return floats(level.shape[2] for level in maps), floats(level.shape[3] for level in maps)


def count_blocks(heights: Sequence[float], widths: Sequence[float], per_cell: int, block: int) -> int:
    """Programs needed when each level has `per_cell` items a cell and no block spans two levels."""
    return sum(cdiv(int(height) * int(width) * per_cell, block) for height, width in zip(heights, widths))


@triton.jit
def pick(values: tl.tuple, level: tl.tensor) -> tl.tensor:
    """`values[level]` for a scalar `level` known only at run time."""
    chosen = values[0]
    for candidate in tl.static_range(1, len(values)):
        if level == candidate:
            chosen = values[candidate]
    return chosen


@triton.jit
def locate(block: tl.tensor, heights: tl.tuple, widths: tl.tuple, per_cell: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Undo `count_blocks`: a block's level, first item there, that level's cells, and the cells before it (int64)."""
    zero = tl.zeros((), tl.int64)
    level, first, cells, before = tl.zeros((), tl.int32), zero, zero, zero
    blocks_seen, cells_seen = zero, zero
    for candidate in tl.static_range(len(heights)):
        size = heights[candidate].to(tl.int64) * widths[candidate].to(tl.int64)
        reached = block >= blocks_seen
        level = tl.where(reached, candidate, level)
        first = tl.where(reached, (block - blocks_seen) * BLOCK, first)
        cells = tl.where(reached, size, cells)
        before = tl.where(reached, cells_seen, before)
        blocks_seen += (size * per_cell + (BLOCK - 1)) // BLOCK
        cells_seen += size
    return level, first, cells, before


@triton.jit
def locate_anchors(block: tl.tensor, heights: tl.tuple, widths: tl.tuple, per_cell: tl.tensor) -> tl.tuple:
    """A block's level, each anchor's cell and place in it, the level's cell count, and each anchor's flat index."""
    level, first, cells, before = locate(block, heights, widths, per_cell, ANCHORS)
    in_level = first.to(tl.int32) + tl.arange(0, ANCHORS)
    return level, in_level // per_cell, in_level % per_cell, cells, before * per_cell + in_level


@triton.jit
def map_offset(
    image: tl.tensor,
    channel: tl.tensor,
    cell: tl.tensor,
    cells: tl.tensor,
    channels: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """Offset of an element in a dense [B, channels, H, W] map, where `cell` is y * W + x and `cells` is H * W."""
    image = image.to(tl.int64)
    if CHANNELS_LAST:
        offset = (image * cells + cell) * channels + channel
    else:
        offset = (image * channels + channel) * cells + cell
    return offset


@triton.jit
def load_four(
    values: tl.tensor,
    image: tl.tensor,
    channel: tl.tensor,
    cell: tl.tensor,
    cells: tl.tensor,
    mask: tl.tensor,
    channels: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tuple:
    """Four consecutive channels of a map, such as a box's deltas, in float32; zeros where masked."""
    first = values + map_offset(image, channel, cell, cells, channels, CHANNELS_LAST)
    step = 1 if CHANNELS_LAST else cells
    return (
        tl.load(first, mask, 0.0).to(tl.float32),
        tl.load(first + step, mask, 0.0).to(tl.float32),
        tl.load(first + 2 * step, mask, 0.0).to(tl.float32),
        tl.load(first + 3 * step, mask, 0.0).to(tl.float32),
    )
