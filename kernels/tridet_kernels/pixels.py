"""Passes over channels-last maps, taken as rows of pixels. A program has a chunk of one level's rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tridet_kernels.launch import cdiv, power_of_two
from tridet_kernels.levels import count_blocks, level_sizes, locate

TILE = 4096  # elements per step


def chunk_maps(
    maps: Sequence[torch.Tensor], steps: int, per_image: bool
) -> tuple[tuple[int, int], tuple, dict[str, int]]:
    """The grid, the `layout` argument and the constants for chunks of `steps` tiles.

    With `per_image` no chunk spans two images. Otherwise the batch counts as one image, of all its pixels.
    """
    images, channels = maps[0].shape[:2]
    block, sizes = min(256, power_of_two(channels)), level_sizes(maps)
    rows, stacked = TILE // block, 1 if per_image else images
    chunks = count_blocks(*sizes, stacked, rows * steps)
    grid = chunks * (images if per_image else 1), cdiv(channels, block)
    return (
        grid,
        (*sizes, float(stacked), float(chunks)),
        {"CHANNELS": channels, "BLOCK": block, "ROWS": rows, "STEPS": steps},
    )


@triton.jit
def own_chunk(layout: tl.tuple, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """This program's image and level, its first row in that level's map, its number of rows, and its channels."""
    heights, widths, stacked, chunks = layout
    image, stacked = tl.program_id(0) // chunks.to(tl.int32), stacked.to(tl.int64)
    level, first, cells, _ = locate(tl.program_id(0) % chunks.to(tl.int32), heights, widths, stacked, CHUNK)
    rows = tl.minimum(cells * stacked - first, CHUNK).to(tl.int32)
    return image, level, image * cells + first, rows, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
