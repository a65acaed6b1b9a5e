"""Square patches around chosen cells of a pyramid.

Patches overlap, so the backward pass gathers too: a program owns a run of cells, adds the patches that cover it in
index order, and stores once. It needs no atomics and no zero-fill.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton.language as tl

from tridet_kernels.primitives.levels import count_blocks, level_sizes, locate, map_offset, pick
from tridet_kernels.runtime.launch import Gradients, Results, cdiv, kernel, power_of_two, warps

TAPS = tl.constexpr(32)  # pixels per program, in either pass
SCAN = tl.constexpr(256)  # patches tested per step


@kernel(*warps(4, 8))
def gather_patches_kernel(
    patches: tl.tensor,  # [B * S, SIZE, SIZE, C]
    on_map: tl.tensor,  # [B * S, SIZE, SIZE]
    maps: tl.tuple,  # [B, C, H, W] each
    centres: tl.tensor,  # [B, S]
    heights: tl.tuple,
    widths: tl.tuple,
    taps: tl.int64,
    per_image: tl.int32,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """patches[n, dy, dx] = map[centre[n] + (dy, dx) - SIZE // 2], or 0 off the map."""
    tap = tl.program_id(0).to(tl.int64) * TAPS + tl.arange(0, TAPS)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    patch, in_patch = tap // (SIZE * SIZE), (tap % (SIZE * SIZE)).to(tl.int32)
    centre, image = tl.load(centres + patch, tap < taps, -1).to(tl.int32), patch // per_image
    values, inside = tl.zeros((TAPS, BLOCK), patches.dtype.element_ty), tap < 0
    for level in tl.static_range(len(maps)):
        height, width = heights[level].to(tl.int32), widths[level].to(tl.int32)
        y, x = centre // width + in_patch // SIZE - SIZE // 2, centre % width + in_patch % SIZE - SIZE // 2
        here = (centre >= 0) & (centre < height * width) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        offset = map_offset(image[:, None], channel, (y * width + x)[:, None], height * width, CHANNELS, CHANNELS_LAST)
        values = tl.load(maps[level] + offset, here[:, None] & (channel < CHANNELS), values)
        inside, centre = inside | here, centre - height * width
    tl.store(patches + tap[:, None] * CHANNELS + channel, values, (tap < taps)[:, None] & (channel < CHANNELS))
    tl.store(on_map + tap, inside, (tap < taps) & (tl.program_id(1) == 0))


@kernel(*warps(4, 8))
def gather_patches_backward_kernel(
    upstream: tl.tensor,  # [B * S, SIZE, SIZE, C]
    gradients: tl.tuple,  # [B, C, H, W] each
    centres: tl.tensor,  # [B, S]
    heights: tl.tuple,
    widths: tl.tuple,
    blocks: tl.int32,
    per_image: tl.int32,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """gradient[cell] = the sum of the upstream taps that were read from that cell."""
    image = (tl.program_id(0) // blocks).to(tl.int64)
    level, first, cells, before = locate(tl.program_id(0) % blocks, heights, widths, 1, TAPS)
    first, width = first.to(tl.int32), pick(widths, level).to(tl.int32)
    cell, channel = first + tl.arange(0, TAPS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    centres += image * per_image
    total = tl.zeros((TAPS, BLOCK), tl.float32)
    for start in range(0, per_image, SCAN):
        patch = start + tl.arange(0, SCAN)
        centre = tl.load(centres + patch, patch < per_image, -1) - before
        near = patch < 0
        for row in tl.static_range(SIZE):
            middle = centre + (row - SIZE // 2) * width
            near |= (middle + SIZE // 2 >= first) & (middle - SIZE // 2 < first + TAPS)
        waiting = tl.where(near & (centre >= 0) & (centre < cells), patch, per_image)
        visit = tl.min(waiting)
        while visit < per_image:
            at = (tl.load(centres + visit) - before).to(tl.int32)
            y, x = cell // width - at // width + SIZE // 2, cell % width - at % width + SIZE // 2
            covered = (y >= 0) & (y < SIZE) & (x >= 0) & (x < SIZE) & (channel < CHANNELS)
            tap = ((image * per_image + visit) * SIZE + y) * SIZE + x
            total += tl.load(upstream + tap * CHANNELS + channel, covered, 0.0).to(tl.float32)
            visit = tl.min(tl.where(waiting > visit, waiting, per_image))
    offset = map_offset(image, channel, cell, cells, CHANNELS, CHANNELS_LAST)
    tl.store(pick(gradients, level) + offset, total, (cell < cells) & (channel < CHANNELS))


def gather_patches(
    out: Results, maps: Sequence[torch.Tensor], centres: torch.Tensor, *, size: int, channels_last: bool
) -> None:
    taps = out.on_map.numel()
    channels = maps[0].shape[1]
    block = min(128, power_of_two(channels))
    gather_patches_kernel[cdiv(taps, TAPS.value), cdiv(channels, block)](
        out.pixels,
        out.on_map,
        tuple(maps),
        centres,
        *level_sizes(maps),
        taps=taps,
        per_image=centres.shape[1],
        SIZE=size,
        CHANNELS=channels,
        CHANNELS_LAST=channels_last,
        BLOCK=block,
    )


def gather_patches_backward(
    gradients: Gradients, upstream: torch.Tensor, centres: torch.Tensor, *, size: int, channels_last: bool
) -> None:
    images, per_image = centres.shape
    channels = upstream.shape[3]
    block = min(128, power_of_two(channels))
    heights, widths = level_sizes(gradients.maps)
    blocks = count_blocks(heights, widths, 1, TAPS.value)
    gather_patches_backward_kernel[images * blocks, cdiv(channels, block)](
        upstream.contiguous(),
        tuple(gradients.maps),
        centres,
        heights,
        widths,
        blocks,
        per_image,
        SIZE=size,
        CHANNELS=channels,
        CHANNELS_LAST=channels_last,
        BLOCK=block,
    )
