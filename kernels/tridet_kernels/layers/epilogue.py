"""Bias, residual and ReLU in one pass over a channels-last map, and the one pass that their gradients need."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tridet_kernels.layers.canvas import channel_blocks
from tridet_kernels.layers.residuals import residual_pixels, resize_to_fit
from tridet_kernels.runtime.launch import LaunchCache, cdiv, kernel

CHUNK_SIZE = 8192  # elements per program, which it takes a tile at a time
SUMMED_CHUNK_SIZE = 32768  # in a backward pass that stores partial sums
relu_backward = torch.ops.aten.threshold_backward.default


@dataclass(slots=True)
class Epilogue:
    """What follows a convolution: relu(x + bias + residual)."""

    biases: torch.Tensor | None
    bias_starts: tuple[int, ...]  # the bias is the sum of the vectors that start here in `biases`
    residual: torch.Tensor | None
    resizes: bool  # the residual, to its nearest pixels
    relu: bool

    def addends(self, shape: torch.Size) -> tuple[object, ...]:
        """A kernel's `biases`, `bias_starts`, `residual` and `resize`, for a map of this shape."""
        resize = None if self.residual is None else resize_to_fit(shape, self.residual.shape, self.resizes)
        return self.biases, self.bias_starts, self.residual, resize


@triton.jit
def load_bias(biases: tl.tensor, starts: tl.tuple, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """The sum of the `channels` values from each of `starts` on, in float32; zeros if `biases` is None."""
    bias = tl.zeros(channel.shape, tl.float32)
    if biases is not None:
        for term in tl.static_range(len(starts)):
            bias += tl.load(biases + starts[term] + channel, channel < channels).to(tl.float32)
    return bias


@triton.jit
def apply_relu(values: tl.tensor) -> tl.tensor:
    """ReLU, which keeps a NaN."""
    return tl.where(values < 0, 0.0, values)


@kernel(triton.Config({"TILE": 4096}, num_warps=4), triton.Config({"TILE": 8192}, num_warps=16), in_place=["target"])
def epilogue_kernel(
    source: tl.tensor,  # [pixels, C]
    target: tl.tensor,  # [pixels, C]; may be `source`
    biases: tl.tensor,  # or None
    bias_starts: tl.tuple,
    residual: tl.tensor,  # [its pixels, C], or None
    resize: tl.tuple,  # None if the residual has the map's size
    pixels: tl.int64,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    RELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """target = relu(source + bias + residual)."""
    first = tl.program_id(0).to(tl.int64) * CHUNK
    count = tl.minimum(pixels - first, CHUNK).to(tl.int32)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    bias = load_bias(biases, bias_starts, channel, CHANNELS)
    for start in tl.static_range(0, CHUNK, TILE // BLOCK):
        index = start + tl.arange(0, TILE // BLOCK)[:, None]
        offset = first * CHANNELS + (index * CHANNELS + channel)
        mask = (index < count) & (channel < CHANNELS)
        values = tl.load(source + offset, mask).to(tl.float32) + bias
        if residual is not None:
            values += tl.load(residual + residual_pixels(first, index, resize) * CHANNELS + channel, mask)
        tl.store(target + offset, apply_relu(values) if RELU else values, mask)


@kernel(triton.Config({"TILE": 4096}, num_warps=8), triton.Config({"TILE": 2048}, num_warps=4))
def epilogue_backward_kernel(
    upstream: tl.tensor,  # [pixels, C]
    second_upstream: tl.tensor,  # [pixels, C], from the map's other consumer; or None
    output: tl.tensor,  # [pixels, C]; None without ReLU
    gradient: tl.tensor,  # [pixels, C]; None if it would equal `upstream`
    partials: tl.tensor,  # [programs, C], or None
    pixels: tl.int64,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """gradient = upstream + second_upstream where output > 0, and 0 elsewhere.

    The bias's gradient is its sum over pixels, of which a program stores its own part.
    """
    first = tl.program_id(0).to(tl.int64) * CHUNK
    count = tl.minimum(pixels - first, CHUNK).to(tl.int32)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    for start in range(0, count, TILE // BLOCK):
        index = start + tl.arange(0, TILE // BLOCK)[:, None]
        offset = first * CHANNELS + (index * CHANNELS + channel)
        mask = (index < count) & (channel < CHANNELS)
        values = tl.load(upstream + offset, mask, 0.0).to(tl.float32)
        if second_upstream is not None:
            values += tl.load(second_upstream + offset, mask, 0.0).to(tl.float32)
        if output is not None:
            values = tl.where(tl.load(output + offset, mask, 0.0) <= 0, 0.0, values)
        if gradient is not None:
            tl.store(gradient + offset, values, mask)
        total += values
    if partials is not None:
        row = partials + tl.program_id(0).to(tl.int64) * CHANNELS
        tl.store(row + channel, tl.sum(total, 0, keep_dims=True), channel < CHANNELS)


def epilogue(cache: LaunchCache, source: torch.Tensor, target: torch.Tensor, after: Epilogue) -> None:
    images, channels, height, width = shape = source.shape
    pixels = images * height * width
    block, blocks = channel_blocks(channels)
    chunk = CHUNK_SIZE // block
    grid = cdiv(pixels, chunk), blocks
    addends = after.addends(shape)
    epilogue_kernel.launch_at(cache, grid, source, target, *addends, pixels, channels, block, chunk, after.relu)


def epilogue_backward(
    cache: LaunchCache,
    upstream: torch.Tensor,
    second_upstream: torch.Tensor | None,
    output: torch.Tensor | None,
    with_bias: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gradient of the source, which is also the residual's before resizing; and the bias's partial sums."""
    if second_upstream is None and not with_bias:  # one of PyTorch's kernels does it all, and is cheaper to launch
        return upstream if output is None else relu_backward(upstream, output, 0), None
    images, channels, height, width = upstream.shape
    pixels = images * height * width
    block, blocks = channel_blocks(channels)
    chunk = (SUMMED_CHUNK_SIZE if with_bias else CHUNK_SIZE) // block
    grid = cdiv(pixels, chunk), blocks
    gradient = None if second_upstream is None and output is None else torch.empty_like(upstream)
    partials = upstream.new_empty((grid[0], channels), dtype=torch.float32) if with_bias else None
    cache = cache.setdefault((second_upstream is None, output is None), {})  # a dispatch mode can change these
    epilogue_backward_kernel.launch_at(
        cache, grid, upstream, second_upstream, output, gradient, partials, pixels, channels, block, chunk
    )
    return upstream if gradient is None else gradient, partials
