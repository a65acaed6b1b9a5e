"""A 1x1 convolution as a matrix product over channels-last pixels, with all that follows it in the same pass.

Such a convolution is bound by memory, so a second pass over its result costs about as much as it does. Its input's
gradient is the same product with the weight transposed. Both are for the half types, which tensor cores take as is.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.layers.canvas import new_map
from tridet_kernels.layers.epilogue import Epilogue, apply_relu, load_bias
from tridet_kernels.layers.residuals import residual_pixels
from tridet_kernels.runtime.launch import LaunchCache, cdiv, kernel

CHANNEL_STEP = tl.constexpr(64)  # both numbers of channels are multiples of it
CONFIG = triton.Config({}, num_warps=4, num_stages=3)


@triton.jit
def _program_tile(pixels: tl.tensor, channels: tl.tensor, PIXELS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The first pixel; [PIXELS, 1] offsets from it, and which are real; and [1, BLOCK] channels.

    Neighbouring programs take the same pixels, which they then find in the cache.
    """
    blocks = channels // BLOCK
    first = (tl.program_id(0) // blocks).to(tl.int64) * PIXELS
    index = tl.arange(0, PIXELS)[:, None]
    real = index < tl.minimum(pixels - first, PIXELS).to(tl.int32)
    return first, index, real, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _product(rows: tl.tensor, real: tl.tensor, columns: tl.tensor, stride: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """The sum over k < terms of rows[k] * columns[k * stride], for [M, 1] and [1, N] pointers."""
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    k = tl.arange(0, CHANNEL_STEP)
    rows += k[None, :]
    columns += k[:, None] * stride
    for start in range(0, terms, CHANNEL_STEP):
        total = tl.dot(tl.load(rows + start, real, 0.0), tl.load(columns + start * stride), total)
    return total


@kernel(CONFIG)
def pointwise_kernel(
    source: tl.tensor,  # [pixels, inputs]
    folded: tl.tensor,  # holds the weight, [outputs, inputs], from `weight_start` on
    weight_start: tl.tensor,
    target: tl.tensor,  # [pixels, outputs]
    biases: tl.tensor,  # or None
    bias_starts: tl.tuple,
    residual: tl.tensor,  # [its pixels, outputs], or None
    resize: tl.tuple,  # None if the residual has the map's size
    pixels: tl.int64,
    inputs: tl.tensor,
    outputs: tl.tensor,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    """target = relu(source @ weight^T + bias + residual)."""
    first, index, real, channel = _program_tile(pixels, outputs, PIXELS, BLOCK)
    if residual is not None:  # it arrives while the product runs
        addend = tl.load(residual + residual_pixels(first, index, resize) * outputs + channel, real)
    values = _product(source + (first + index) * inputs, real, folded + weight_start + channel * inputs, 1, inputs)
    # Rounded as any other convolution is, which also halves what the warps must exchange before they store.
    values = values.to(target.dtype.element_ty) + load_bias(biases, bias_starts, channel, outputs)
    if residual is not None:
        values += addend
    tl.store(target + (first + index) * outputs + channel, apply_relu(values) if RELU else values, real)


@kernel(CONFIG)
def pointwise_backward_kernel(
    upstream: tl.tensor,  # [pixels, outputs]
    folded: tl.tensor,
    weight_start: tl.tensor,
    gradient: tl.tensor,  # [pixels, inputs]
    from_others: tl.tensor,  # [pixels, inputs]: the gradient from the source's other readers; or None
    relu_output: tl.tensor,  # [pixels, inputs]: the source, to go back through the ReLU that made it; or None
    pixels: tl.int64,
    inputs: tl.tensor,
    outputs: tl.tensor,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """gradient = upstream @ weight + from_others where relu_output > 0, and 0 elsewhere."""
    first, index, real, channel = _program_tile(pixels, inputs, PIXELS, BLOCK)
    offset = first * inputs + (index * inputs + channel)
    values = _product(upstream + (first + index) * outputs, real, folded + weight_start + channel, inputs, outputs)
    if from_others is not None:
        values += tl.load(from_others + offset, real)
    if relu_output is not None:
        values = tl.where(tl.load(relu_output + offset, real) <= 0, 0.0, values.to(gradient.dtype.element_ty))
    tl.store(gradient + offset, values, real)


def _tiles(pixels: int, terms: int, channels: int, addend: torch.Tensor | None) -> tuple[tuple[int, int], int, int]:
    """The grid, PIXELS and BLOCK, for a product of `terms` that gives `channels`."""
    block = 64 if channels % 128 else 128
    # A long sum is bound by arithmetic and gains by a large tile, but that leaves no registers for an addend.
    rows = 128 if block == 64 or (terms >= 1024 and addend is None) else 64
    return (cdiv(pixels, rows) * (channels // block), 1), rows, block


def pointwise(
    cache: LaunchCache, source: torch.Tensor, folded: torch.Tensor, weight_start: int, outputs: int, after: Epilogue
) -> torch.Tensor:
    images, inputs, height, width = source.shape
    target = new_map(source, images, outputs, height, width)
    addends = after.addends(target.shape)
    pixels = images * height * width
    grid, *tile = _tiles(pixels, inputs, outputs, after.residual)
    pointwise_kernel.launch_at(
        cache, grid, source, folded, weight_start, target, *addends, pixels, inputs, outputs, *tile, after.relu
    )
    return target


def pointwise_backward(
    cache: LaunchCache,
    upstream: torch.Tensor,
    folded: torch.Tensor,
    weight_start: int,
    source: torch.Tensor,
    from_others: torch.Tensor | None,
    through_relu: bool,
) -> torch.Tensor:
    """The source's gradient, or with `through_relu` that of what it was before its ReLU."""
    images, inputs, height, width = source.shape
    outputs = upstream.shape[1]
    gradient = new_map(upstream, images, inputs, height, width)
    relu_output = source if through_relu else None
    pixels = images * height * width
    grid, *tile = _tiles(pixels, outputs, inputs, from_others)
    pointwise_backward_kernel.launch_at(
        cache, grid, upstream, folded, weight_start, gradient, from_others, relu_output, pixels, inputs, outputs, *tile
    )
    return gradient
