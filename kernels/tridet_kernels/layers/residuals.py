"""Finding a residual's pixels, which may be resized to a map's nearest ones; and the gradient of that resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.layers.canvas import TILE, channel_blocks, new_maps, program_row
from tridet_kernels.runtime.launch import LaunchCache, cdiv, kernel, warps


class Resize(NamedTuple):
    height: float
    width: float
    residual_height: float
    residual_width: float


def resize_to_fit(shape: Sequence[int], residual_shape: Sequence[int], resizes: bool) -> Resize | None:
    """None if the residual is not to be resized, in which case it must have the map's shape."""
    if residual_shape[:2] != shape[:2] if resizes else residual_shape != shape:
        raise ValueError(f"a residual of {list(residual_shape)} does not fit a map of {list(shape)}")
    return Resize._make(map(float, (*shape[2:], *residual_shape[2:]))) if resizes else None


@triton.jit
def _nearest(position: tl.tensor, size: tl.tensor, source_size: tl.tensor) -> tl.tensor:
    """The position that `interpolate(mode="nearest")` reads along one axis."""
    return tl.minimum(tl.floor(position.to(tl.float32) * tl.div_rn(source_size, size)), source_size - 1).to(tl.int64)


@triton.jit
def residual_pixels(first: tl.tensor, index: tl.tensor, resize: tl.tuple) -> tl.tensor:
    """The residual's pixels for the map's `first + index`. Only `first` is divided in 64 bits, which is slow."""
    if resize is None:
        pixels = first + index
    else:
        height = resize.height.to(tl.int32)
        width = resize.width.to(tl.int32)
        x = (first % width).to(tl.int32) + index
        y = (first // width % height).to(tl.int32) + x // width
        image = first // width // height + y // height
        row = image * resize.residual_height.to(tl.int64) + _nearest(y % height, resize.height, resize.residual_height)
        pixels = row * resize.residual_width.to(tl.int64) + _nearest(x % width, resize.width, resize.residual_width)
    return pixels


@triton.jit
def _first_reader(source: tl.tensor, size: tl.tensor, source_size: tl.tensor) -> tl.tensor:
    """The first position that reads `source` or a later one. Rounding can move it by one from the exact quotient."""
    position = tl.ceil(tl.div_rn(source.to(tl.float32) * size, source_size)).to(tl.int32)
    position -= (_nearest(position - 1, size, source_size) >= source).to(tl.int32)
    position += (_nearest(position, size, source_size) < source).to(tl.int32)
    return tl.minimum(position, size.to(tl.int32))


@kernel(*warps(8), exact=True)
def resize_backward_kernel(
    upstream: tl.tensor,  # [B, height, width, C]
    gradient: tl.tensor,  # [B, residual_height, residual_width, C]
    resize: tl.tuple,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """gradient = the sum of upstream over the pixels that read it, which form a rectangle."""
    residual_width = resize.residual_width.to(tl.int32)
    image, y, x, pixel = program_row(resize.residual_height.to(tl.int32), residual_width, TILE // BLOCK)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = (x < residual_width) & (channel < CHANNELS)
    left = _first_reader(x, resize.width, resize.residual_width)
    columns = _first_reader(x + 1, resize.width, resize.residual_width) - left
    max_columns = tl.max(columns)
    top = _first_reader(y, resize.height, resize.residual_height)
    total = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    for row in range(top, _first_reader(y + 1, resize.height, resize.residual_height)):
        first = (image * resize.height.to(tl.int64) + row) * resize.width.to(tl.int64) + left
        for column in range(max_columns):
            total += tl.load(upstream + (first + column) * CHANNELS + channel, real & (column < columns), 0.0)
    tl.store(gradient + pixel * CHANNELS + channel, total, real)


def resize_backward(cache: LaunchCache, upstream: torch.Tensor, residual_shape: Sequence[int]) -> torch.Tensor:
    images, channels, height, width = residual_shape
    [gradient] = new_maps(upstream, [(height, width)])
    block, blocks = channel_blocks(channels)
    grid = images * height * cdiv(width, TILE.value // block), blocks
    resize = resize_to_fit(upstream.shape, residual_shape, resizes=True)
    resize_backward_kernel.launch_at(cache, grid, upstream, gradient, resize, channels, block)
    return gradient
