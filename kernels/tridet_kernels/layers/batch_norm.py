"""Batch norm, a residual and an activation.

In training, the forward pass reads the map for its statistics, and then reads it again and writes the result. The
backward pass reads the map and the upstream gradient for two sums, and then reads them again and writes the gradient.
It computes the activation's input anew, so that is never stored. In evaluation each direction is a single pass.

No kernel is tuned, so that the order of the sums, and with it the bits, depend on the shape alone.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tridet_kernels.layers.activations import activate, activation_gradient
from tridet_kernels.layers.channel_tiles import (
    MAX_CHUNKS,
    TILE,
    pitched,
    program_channels,
    program_pixels,
    takes_path,
    tile_mask,
    tile_offsets,
    tiling,
)
from tridet_kernels.runtime.launch import Gradients, Results, kernel, warps


@triton.jit
def _vector(vector: tl.tensor, channel: tl.tensor, exists: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    if vector is None:
        values = tl.full(channel.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(vector + channel, exists, DEFAULT).to(tl.float32)
    return values


@triton.jit
def _load_statistics(statistics: tl.tensor, channel: tl.tensor, exists: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Both rows of a [2, C] tensor."""
    return tl.load(statistics + channel, exists, 0.0), tl.load(statistics + channels + channel, exists, 1.0)


@triton.jit
def _affine(centred: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """One rounding in every kernel, so that the backward pass finds each value on the same side of a kink."""
    return tl.fma(centred, tl.broadcast_to(scale, centred.shape), tl.broadcast_to(shift, centred.shape))


@triton.jit
def _store_partials(
    partials: tl.tensor, first: tl.tensor, second: tl.tensor, channel: tl.tensor, exists: tl.tensor
) -> None:
    """This program's [1, BLOCK] pairs, in [C, chunks, 2]."""
    pair = partials + (channel * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(pair, first, exists)
    tl.store(pair + 1, second, exists)


@triton.jit
def _load_partials(partials: tl.tensor, chunks: tl.tensor) -> tl.tuple:
    """All [MAX_CHUNKS] pairs of the channel that this program is for, padded with zeros."""
    index = tl.arange(0, MAX_CHUNKS)[:, None]
    pairs = partials + (tl.program_id(0) * chunks + index) * 2 + tl.arange(0, 2)[None, :]
    return tl.split(tl.load(pairs, index < chunks, 0.0))


@triton.jit
def _merge_moments(counts: tl.tensor, means: tl.tensor, squares: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The mean and the sum of squared deviations of a union of groups, from the groups' own along axis 0."""
    rough = tl.sum(counts * means, 0, keep_dims=True) / total
    offsets = means - rough
    correction = tl.sum(counts * offsets, 0, keep_dims=True) / total
    square = tl.sum(squares + counts * offsets * offsets, 0, keep_dims=True) - total * correction * correction
    return rough + correction, tl.where(square < 0, 0.0, square)


@kernel(*warps(4), in_place=["batches"])
def batch_moments_kernel(
    x: tl.tensor,
    partials: tl.tensor,  # [C, chunks, 2]
    batches: tl.tensor,  # a scalar, or None
    pitch: tl.int64,
    pixels: tl.int64,
    chunk: tl.int32,
    channels: tl.int32,
    plane: tl.int32,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each chunk's mean and sum of squared deviations, by Welford's updates, which a large mean does not harm."""
    channel, exists = program_channels(channels, CHANNELS_LAST, BLOCK, WIDTH)
    first, count = program_pixels(pixels, chunk)
    rows: tl.constexpr = TILE // BLOCK
    for scalar in tl.static_range(1 if CHANNELS_LAST else 2):
        if takes_path(plane, scalar, CHANNELS_LAST):
            means = tl.zeros((rows, BLOCK), tl.float32)  # each element of the tile has its own
            squares = tl.zeros((rows, BLOCK), tl.float32)
            tiles = tl.zeros((), tl.float32)
            for start in range(0, count, rows):
                offset = tile_offsets(first + start, channel, pitch, plane, scalar, CHANNELS_LAST, BLOCK, WIDTH)
                mask = tile_mask(count - start, exists, scalar, CHANNELS_LAST, BLOCK)
                values = tl.load(x + offset, mask, 0.0).to(tl.float32)
                tiles += 1
                deviation = tl.where(mask, values - means, 0.0)
                means += deviation * (1 / tiles)
                squares += deviation * (values - means)
            counts = ((count + rows - 1 - tl.arange(0, rows)[:, None]) // rows).to(tl.float32)
            mean, square = _merge_moments(counts, means, squares, count.to(tl.float32))
            _store_partials(partials, mean, square, channel, exists)
    if batches is not None and tl.program_id(0) + tl.program_id(1) == 0:
        tl.atomic_add(batches, 1, sem="relaxed")


@kernel(*warps(1), in_place=["running_mean", "running_var"])
def batch_statistics_kernel(
    partials: tl.tensor,  # [C, chunks, 2]
    statistics: tl.tensor,  # [2, C]
    running_mean: tl.tensor,  # [C], or None
    running_var: tl.tensor,  # [C], or None
    batches: tl.tensor,  # the scalar whose reciprocal is the momentum, or None
    momentum: tl.tensor,
    pixels: tl.int64,
    chunk: tl.int32,
) -> None:
    """A channel's mean and variance, and the update of its running statistics."""
    channel = tl.program_id(0) + tl.arange(0, 1)
    total = pixels.to(tl.float32)
    means, squares = _load_partials(partials, tl.cdiv(pixels, chunk).to(tl.int32))
    remaining = pixels - tl.arange(0, MAX_CHUNKS).to(tl.int64) * chunk
    counts = tl.minimum(tl.maximum(remaining.to(tl.float32), 0.0), chunk.to(tl.float32))
    mean, square = _merge_moments(counts, means, squares, total)
    tl.store(statistics + channel, mean)
    tl.store(statistics + tl.num_programs(0) + channel, square / total)
    if running_mean is not None:
        if batches is not None:
            momentum = tl.div_rn(1.0, tl.load(batches).to(tl.float32))
        _move(running_mean + channel, mean, momentum)
        _move(running_var + channel, square / (total - 1), momentum)


@triton.jit
def _move(running: tl.tensor, target: tl.tensor, momentum: tl.tensor) -> None:
    tl.store(running, (1 - momentum) * tl.load(running).to(tl.float32) + momentum * target)


@kernel(*warps(4))
def batch_norm_kernel(
    x: tl.tensor,
    output: tl.tensor,
    residual: tl.tensor,  # or None
    weight: tl.tensor,  # [C], or None
    bias: tl.tensor,  # [C], or None
    statistics: tl.tensor,  # [2, C]; read in training, and written in evaluation
    running_mean: tl.tensor,  # [C]; None in training
    running_var: tl.tensor,  # [C]; None in training
    eps: tl.tensor,
    pitch: tl.int64,
    pixels: tl.int64,
    chunk: tl.int32,
    channels: tl.int32,
    plane: tl.int32,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RESIDUAL_AFTER: tl.constexpr,
) -> None:
    """output = activation((x - mean) / deviation * weight + bias + residual), or with the residual added last."""
    channel, exists = program_channels(channels, CHANNELS_LAST, BLOCK, WIDTH)
    first, count = program_pixels(pixels, chunk)
    if running_mean is None:
        mean, variance = _load_statistics(statistics, channel, exists, channels)
    else:
        mean, variance = _vector(running_mean, channel, exists, 0.0), _vector(running_var, channel, exists, 1.0)
        tl.store(statistics + channel, mean, exists & (first == 0))
        tl.store(statistics + channels + channel, variance, exists & (first == 0))
    scale = tl.rsqrt(variance + eps) * _vector(weight, channel, exists, 1.0)
    shift = _vector(bias, channel, exists, 0.0)
    for scalar in tl.static_range(1 if CHANNELS_LAST else 2):
        if takes_path(plane, scalar, CHANNELS_LAST):
            for start in range(0, count, TILE // BLOCK):
                offset = tile_offsets(first + start, channel, pitch, plane, scalar, CHANNELS_LAST, BLOCK, WIDTH)
                mask = tile_mask(count - start, exists, scalar, CHANNELS_LAST, BLOCK)
                y = _affine(tl.load(x + offset, mask).to(tl.float32) - mean, scale, shift)
                if residual is None:
                    y = activate(y, ACTIVATION)
                elif RESIDUAL_AFTER:
                    y = activate(y, ACTIVATION) + tl.load(residual + offset, mask).to(tl.float32)
                else:
                    y = activate(y + tl.load(residual + offset, mask).to(tl.float32), ACTIVATION)
                tl.store(output + offset, y, mask)


@kernel(*warps(4))
def batch_norm_backward_kernel(
    x: tl.tensor,
    upstream: tl.tensor,
    output: tl.tensor,  # of a ReLU, to stand for its input; or None
    residual: tl.tensor,  # to add to the activation's input, or None
    weight: tl.tensor,  # [C], or None
    bias: tl.tensor,  # [C], or None
    statistics: tl.tensor,  # [2, C]
    averages: tl.tensor,  # [2, C], of g and of g * normalized; None in evaluation, and in the first pass of training
    x_gradient: tl.tensor,  # or None
    residual_gradient: tl.tensor,  # or None
    partials: tl.tensor,  # [C, chunks, 2], or None
    eps: tl.tensor,
    upstream_pitch: tl.int64,
    pitch: tl.int64,
    pixels: tl.int64,
    chunk: tl.int32,
    channels: tl.int32,
    plane: tl.int32,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Whichever are asked for, with g as the gradient of the activation's input, which is also the residual's:

    partials = this chunk's sums of g and of g * normalized
    x_gradient = (g - average(g) - normalized * average(g * normalized)) * weight / deviation
    """
    channel, exists = program_channels(channels, CHANNELS_LAST, BLOCK, WIDTH)
    first, count = program_pixels(pixels, chunk)
    mean, variance = _load_statistics(statistics, channel, exists, channels)
    inverse_deviation = tl.rsqrt(variance + eps)
    scale = inverse_deviation * _vector(weight, channel, exists, 1.0)
    shift = _vector(bias, channel, exists, 0.0)
    if averages is not None:
        average, slope = _load_statistics(averages, channel, exists, channels)
        slope *= inverse_deviation
    for scalar in tl.static_range(1 if CHANNELS_LAST else 2):
        if takes_path(plane, scalar, CHANNELS_LAST):
            sums = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
            products = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
            for start in range(0, count, TILE // BLOCK):
                pixel = first + start
                offset = tile_offsets(pixel, channel, pitch, plane, scalar, CHANNELS_LAST, BLOCK, WIDTH)
                sliced = tile_offsets(pixel, channel, upstream_pitch, plane, scalar, CHANNELS_LAST, BLOCK, WIDTH)
                mask = tile_mask(count - start, exists, scalar, CHANNELS_LAST, BLOCK)
                centred = tl.load(x + offset, mask, 0.0).to(tl.float32) - mean
                if output is not None:
                    y = tl.load(output + offset, mask, 0.0).to(tl.float32)
                else:
                    y = _affine(centred, scale, shift)
                    if residual is not None:
                        y += tl.load(residual + offset, mask, 0.0).to(tl.float32)
                g = activation_gradient(tl.load(upstream + sliced, mask, 0.0).to(tl.float32), y, ACTIVATION)
                if residual_gradient is not None:
                    tl.store(residual_gradient + offset, g, mask)
                if partials is not None:
                    g = tl.where(mask, g, 0.0)
                    sums += g
                    products += g * centred
                if averages is not None:
                    g = g - average - centred * slope
                if x_gradient is not None:
                    tl.store(x_gradient + offset, g * scale, mask)
            if partials is not None:
                product = tl.sum(products, 0, keep_dims=True) * inverse_deviation
                _store_partials(partials, tl.sum(sums, 0, keep_dims=True), product, channel, exists)


@kernel(*warps(1))
def batch_norm_sums_kernel(
    partials: tl.tensor,  # [C, chunks, 2]
    bias_gradient: tl.tensor,  # [C], or None
    weight_gradient: tl.tensor,  # [C], or None
    averages: tl.tensor,  # [2, C], or None
    pixels: tl.int64,
    chunks: tl.int32,
) -> None:
    """A channel's sums of g and of g * normalized, which are the gradients of its bias and its weight."""
    channel = tl.program_id(0)
    sums, products = _load_partials(partials, chunks)
    total, product = tl.sum(sums), tl.sum(products)
    if bias_gradient is not None:
        tl.store(bias_gradient + channel, total)
    if weight_gradient is not None:
        tl.store(weight_gradient + channel, product)
    if averages is not None:
        tl.store(averages + channel, total / pixels.to(tl.float32))
        tl.store(averages + tl.num_programs(0) + channel, product / pixels.to(tl.float32))


def batch_norm_act(
    out: Results,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    inner_residual: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    batches: torch.Tensor | None,
    *,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
    residual_after: bool,
    channels_last: bool,
) -> None:
    tiles = tiling(x.shape, channels_last)
    pixels, chunk, channels = tiles.pixels, tiles.chunk, tiles.channels
    running = running_mean, running_var
    if training:
        partials = out.statistics.new_empty((channels, tiles.grid[1], 2))
        batch_moments_kernel.launch(tiles.grid, x, partials, batches, *tiles[1:])
        averaged = batches if momentum is None else None
        batch_statistics_kernel.launch(
            (channels,), partials, out.statistics, *running, averaged, momentum or 0.0, pixels, chunk
        )
        running = None, None
    tensors = x, out.output, residual, weight, bias, out.statistics, *running
    batch_norm_kernel.launch(tiles.grid, *tensors, eps, *tiles[1:], activation, residual_after)


def batch_norm_act_backward(
    gradients: Gradients,
    upstream: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    statistics: torch.Tensor,
    inner_residual: torch.Tensor | None,
    output: torch.Tensor | None = None,
    *,
    training: bool,
    eps: float,
    activation: str | None,
    channels_last: bool,
    **_: object,
) -> None:
    tiles = tiling(x.shape, channels_last)
    pixels, channels, chunks = tiles.pixels, tiles.channels, tiles.grid[1]
    upstream, pitch = pitched(upstream, tiles)
    vectors = weight, bias, statistics
    two_passes = training and gradients.x is not None
    needs_sums = two_passes or gradients.weight is not None or gradients.bias is not None
    partials = statistics.new_empty((channels, chunks, 2)) if needs_sums else None
    averages = torch.empty_like(statistics) if two_passes else None

    def launch(sources: tuple[Any, ...], targets: tuple[Any, ...], pitch: int, activation: str | None) -> None:
        arguments = *sources, *vectors, *targets, eps, pitch, *tiles[1:], activation
        batch_norm_backward_kernel.launch(tiles.grid, x, *arguments)

    sources: tuple[Any, ...] = upstream, output, inner_residual
    launch(sources, (None, None if training else gradients.x, gradients.residual, partials), pitch, activation)
    if needs_sums:
        batch_norm_sums_kernel.launch((channels,), partials, gradients.bias, gradients.weight, averages, pixels, chunks)
    if two_passes:
        # The first pass has stored g. That spares reading a map, where storing it rounded nothing.
        if gradients.residual is not None and output is not None and gradients.residual.dtype == upstream.dtype:
            sources, pitch, activation = (gradients.residual, None, None), tiles.pitch, None
        launch(sources, (averages, gradients.x, None, None), pitch, activation)


batch_norm_add_relu = batch_norm_act


def batch_norm_add_relu_backward(gradients: Gradients, upstream: torch.Tensor, *saved: Any, **options: Any) -> None:
    """The last tensor that it saved is the output, and not the residual."""
    x, weight, bias, statistics, output = saved
    batch_norm_act_backward(gradients, upstream, x, weight, bias, statistics, None, output, **options)
