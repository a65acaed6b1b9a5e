"""ResNet's stem. cuDNN pads its three channels to eight, and PyTorch's max pool stores an int64 for every result."""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.layers.canvas import TILE, channel_blocks, new_map, program_row
from tridet_kernels.layers.epilogue import Epilogue, apply_relu, load_bias
from tridet_kernels.runtime.launch import LaunchCache, cdiv, kernel, warps

FILTERS = tl.constexpr(64)
COLOURS = tl.constexpr(3)
SIDE = tl.constexpr(7)
STRIDE = tl.constexpr(2)
PADDING = tl.constexpr(3)
SPAN = tl.constexpr(32)  # holds the SIDE * COLOURS values of a filter's row, which are adjacent in the image too
PIXELS = tl.constexpr(128)  # of a row, per program
WEIGHT_SHAPE = FILTERS.value, COLOURS.value, SIDE.value, SIDE.value
GEOMETRY = (STRIDE.value,), (PADDING.value,), (1,), 1  # this and the next are as a step describes them
POOLING = (3, 3), (2, 2), (1, 1), (1, 1), False


@kernel(*warps(8, 4))
def stem_kernel(
    images: tl.tensor,  # [B, height, width, COLOURS]
    weight: tl.tensor,  # [FILTERS, SIDE, SIDE, COLOURS]
    target: tl.tensor,  # [B, ceil(height / 2), ceil(width / 2), FILTERS]
    height: tl.int32,
    width: tl.int32,
) -> None:
    """target = the convolution of the images: one matrix product for each row of the filters."""
    target_width = tl.cdiv(width, STRIDE)
    image, y, x, pixel = program_row(tl.cdiv(height, STRIDE), target_width, PIXELS)
    tap = tl.arange(0, SPAN)
    place = (x * STRIDE - PADDING) * COLOURS + tap[None, :]  # in a row of the image
    in_row = (tap[None, :] < SIDE * COLOURS) & (place >= 0) & (place < width * COLOURS)
    channel = tl.arange(0, FILTERS)[None, :]
    filters = weight + channel * (SIDE * SIDE * COLOURS) + tap[:, None]
    top = y * STRIDE - PADDING
    total = tl.zeros((PIXELS, FILTERS), tl.float32)
    for down in tl.static_range(SIDE):
        row = images + (image * height + top + down) * width * COLOURS
        values = tl.load(row + place, in_row & (top + down >= 0) & (top + down < height), 0.0)
        total = tl.dot(values, tl.load(filters + down * SIDE * COLOURS, tap[:, None] < SIDE * COLOURS, 0.0), total)
    tl.store(target + pixel * FILTERS + channel, total, x < target_width)


@kernel(*warps(4, 8))
def max_pool_kernel(
    source: tl.tensor,  # [B, height, width, C]
    target: tl.tensor,  # [B, ceil(height / 2), ceil(width / 2), C]
    biases: tl.tensor,  # or None
    bias_starts: tl.tuple,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """target = relu(bias + the maximum of the source's 3x3 pixels around every other one)."""
    target_width = tl.cdiv(width, 2)
    image, y, x, pixel = program_row(tl.cdiv(height, 2), target_width, TILE // BLOCK)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    best = tl.full((TILE // BLOCK, BLOCK), -float("inf"), tl.float32)
    for down in tl.static_range(-1, 2):  # beyond an edge it reads the edge again, which changes no maximum
        row = source + (image * height + tl.minimum(tl.maximum(2 * y + down, 0), height - 1)) * width * CHANNELS
        for across in tl.static_range(-1, 2):
            column = tl.minimum(tl.maximum(2 * x + across, 0), width - 1)
            values = tl.load(row + column * CHANNELS + channel, channel < CHANNELS).to(tl.float32)
            best = tl.maximum(best, values, propagate_nan=tl.PropagateNan.ALL)
    best = apply_relu(best + load_bias(biases, bias_starts, channel, CHANNELS))
    tl.store(target + pixel * CHANNELS + channel, best, (x < target_width) & (channel < CHANNELS))


def stem(cache: LaunchCache, source: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    images, _, height, width = source.shape
    rows = cdiv(height, STRIDE.value)
    columns = cdiv(width, STRIDE.value)
    target = new_map(source, images, FILTERS.value, rows, columns)
    grid = images * rows * cdiv(columns, PIXELS.value), 1
    stem_kernel.launch_at(cache, grid, source, weight, target, height, width)
    return target


def max_pool(cache: LaunchCache, source: torch.Tensor, after: Epilogue) -> torch.Tensor:
    images, channels, height, width = source.shape
    rows = cdiv(height, 2)
    columns = cdiv(width, 2)
    target = new_map(source, images, channels, rows, columns)
    block, blocks = channel_blocks(channels)
    grid = images * rows * cdiv(columns, TILE.value // block), blocks
    bias = after.biases, after.bias_starts
    max_pool_kernel.launch_at(cache, grid, source, target, *bias, height, width, channels, block)
    return target
