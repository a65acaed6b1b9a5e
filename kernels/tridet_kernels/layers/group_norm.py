"""A convolution's bias, GroupNorm and ReLU on canvases: y = relu(gamma * (x + bias - mean) / deviation + beta).

It takes three launches: moments for each chunk and channel, their totals for each image, level and group, and a pass
that applies those. Variances are merged from each chunk's own, so a large mean costs no precision.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.layers.canvas import ChunkShape, Layout, Maps, as_pair, chunk_map, find_pixels, program_chunk
from tridet_kernels.runtime.launch import LaunchCache, cdiv, kernel, power_of_two

TILE = tl.constexpr(2048)  # elements that a program takes in one step
# With few channels a chunk has many pixels, so that its sums and its parameters are a small part of the work.
SUMMED = ChunkShape(16 * TILE.value, max_channels=64)
APPLIED = ChunkShape(8 * TILE.value, max_channels=64)
# STAGES is the number of tiles whose loads are under way at once.
STREAMING = [triton.Config({"STAGES": 4}, num_warps=count) for count in (4, 8)]


class Parameters(NamedTuple):
    bias: torch.Tensor | None  # the convolution's, [C]
    gamma: torch.Tensor  # [C]
    beta: torch.Tensor  # [C]


class Normaliser(NamedTuple):
    """For a block of channels: normalised = (x - centre) * scale."""

    centre: tl.tensor
    scale: tl.tensor
    gamma: tl.tensor
    beta: tl.tensor
    place: tl.tensor  # of each channel's group in `statistics`


class Groups(NamedTuple):
    """What a program of a totals kernel takes: one image and level, and [GROUP_BLOCK, MEMBER_BLOCK] channels."""

    first_chunk: tl.tensor
    pixels: tl.tensor
    channel: tl.tensor
    real: tl.tensor
    place: tl.tensor  # of each group in `statistics`
    real_group: tl.tensor


@triton.jit
def per_channel(values: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`values[index]` in float32; zeros if `values` is None."""
    return tl.zeros(index.shape, tl.float32) if values is None else tl.load(values + index, mask, 0.0).to(tl.float32)


@triton.jit
def load_normaliser(
    parameters: tl.tuple,
    statistics: tl.tensor,
    slots: tl.tuple,
    chunk: tl.tuple,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    real = channel < CHANNELS
    place = (chunk.image * len(slots.heights) + chunk.level) * 2 * GROUPS + channel // (CHANNELS // GROUPS)
    return Normaliser(
        per_channel(statistics, place, real) - per_channel(parameters.bias, channel, real),
        per_channel(statistics, place + GROUPS, real),
        per_channel(parameters.gamma, channel, real),
        per_channel(parameters.beta, channel, real),
        place,
    )


@triton.jit
def normalise(x: tl.tensor, normaliser: tl.tuple) -> tl.tuple:
    """The normalised x, and y before its ReLU. Every pass rounds alike, so that they agree on y's sign."""
    normalised = (x.to(tl.float32) - normaliser.centre) * normaliser.scale
    gamma = tl.broadcast_to(normaliser.gamma, x.shape)
    return normalised, tl.fma(normalised, gamma, tl.broadcast_to(normaliser.beta, x.shape))


@triton.jit
def program_groups(
    slots: tl.tuple,
    per_image: tl.tensor,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    MEMBER_BLOCK: tl.constexpr,
) -> tl.tuple:
    program = tl.program_id(0).to(tl.int64)
    level = tl.program_id(0) % len(slots.heights)
    first_chunk = program // len(slots.heights) * per_image
    pixels = tl.zeros((), tl.int32)
    for other in tl.static_range(len(slots.heights)):
        size = slots.heights[other].to(tl.int32) * slots.widths[other].to(tl.int32)
        pixels = tl.where(level == other, size, pixels)
        first_chunk += tl.where(level > other, tl.cdiv(size, CHUNK), 0)
    group = tl.program_id(1) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[:, None]
    member = tl.arange(0, MEMBER_BLOCK)[None, :]
    real = (group < GROUPS) & (member < MEMBERS)
    return Groups(first_chunk, pixels, group * MEMBERS + member, real, program * 2 * GROUPS + group, group < GROUPS)


@kernel(*STREAMING)
def group_norm_moments_kernel(
    canvases: tl.tuple,
    partials: tl.tensor,  # [B * chunks, 2, C]
    slots: tl.tuple,
    per_image: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """For each chunk and channel: the mean of x, and the sum of (x - mean)^2."""
    chunk = program_chunk(slots, per_image, CHUNK, False)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    source = chunk_map(canvases, chunk) + channel
    first, _ = find_pixels(chunk, 0, True)
    centre = tl.load(source + first * CHANNELS, channel < CHANNELS, 0.0).to(tl.float32)  # near the mean
    sums = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    squares = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    for start in tl.range(0, chunk.count, TILE // BLOCK, num_stages=STAGES):
        pixel, on_level = find_pixels(chunk, start + tl.arange(0, TILE // BLOCK)[:, None], True)
        mask = on_level & (channel < CHANNELS)
        x = tl.where(mask, tl.load(source + pixel * CHANNELS, mask).to(tl.float32) - centre, 0.0)
        sums += x
        squares += x * x
    total = tl.sum(sums, 0, keep_dims=True)
    spread = tl.sum(squares, 0, keep_dims=True) - total * total / chunk.count
    row = partials + tl.program_id(0).to(tl.int64) * 2 * CHANNELS + channel
    tl.store(row, centre + total / chunk.count, channel < CHANNELS)
    tl.store(row + CHANNELS, spread, channel < CHANNELS)


@kernel()
def group_norm_statistics_kernel(
    partials: tl.tensor,  # [B * chunks, 2, C]
    bias: tl.tensor,  # [C], or None
    statistics: tl.tensor,  # [B, levels, 2, GROUPS]
    slots: tl.tuple,
    per_image: tl.int32,
    eps: tl.tensor,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    MEMBER_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For each image, level and group: the mean of x + bias, and 1 / sqrt(its variance + eps)."""
    groups = program_groups(slots, per_image, CHUNK, GROUPS, MEMBERS, GROUP_BLOCK, MEMBER_BLOCK)
    shift = per_channel(bias, groups.channel, groups.real)[None]
    elements = groups.pixels.to(tl.float32) * MEMBERS
    mean = tl.zeros((GROUP_BLOCK, 1), tl.float32)
    for power in tl.static_range(1, 3):  # the first moment, then the second around it
        total = tl.zeros((STEP, GROUP_BLOCK, MEMBER_BLOCK), tl.float32)
        for start in range(0, tl.cdiv(groups.pixels, CHUNK), STEP):
            chunk = start + tl.arange(0, STEP)[:, None, None]
            count = tl.minimum(groups.pixels - chunk * CHUNK, CHUNK)
            mask = (count > 0) & groups.real[None]
            row = partials + (groups.first_chunk + chunk) * (2 * GROUPS * MEMBERS) + groups.channel[None]
            gap = tl.load(row, mask, 0.0) + shift - mean[None]
            term = count * gap if power == 1 else count * gap * gap + tl.load(row + GROUPS * MEMBERS, mask, 0.0)
            total += tl.where(mask, term, 0.0)
        moment = tl.sum(tl.sum(total, 0), 1, keep_dims=True) / elements
        if power == 1:
            mean = moment
        else:
            tl.store(statistics + groups.place, mean, groups.real_group)
            tl.store(statistics + groups.place + GROUPS, tl.rsqrt(tl.abs(moment) + eps), groups.real_group)


@kernel(*STREAMING)
def group_norm_kernel(
    canvases: tl.tuple,
    outputs: tl.tuple,  # canvases
    parameters: tl.tuple,
    statistics: tl.tensor,  # [B, levels, 2, GROUPS]
    slots: tl.tuple,
    per_image: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """output = relu(gamma * normalised + beta) on each level, and 0 around it."""
    chunk = program_chunk(slots, per_image, CHUNK, True)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    normaliser = load_normaliser(parameters, statistics, slots, chunk, channel, CHANNELS, GROUPS)
    for start in tl.range(0, chunk.count, TILE // BLOCK, num_stages=STAGES):
        index = start + tl.arange(0, TILE // BLOCK)[:, None]
        pixel, on_level = find_pixels(chunk, index, True)
        offset = pixel * CHANNELS + channel
        _, y = normalise(tl.load(chunk_map(canvases, chunk) + offset, on_level & (channel < CHANNELS)), normaliser)
        y = tl.where((y < 0) | ~on_level, 0.0, y)  # keeps a NaN
        tl.store(chunk_map(outputs, chunk) + offset, y, (index < chunk.count) & (channel < CHANNELS))


@functools.lru_cache(64)
def split_groups(channels: int, groups: int) -> tuple[int, tuple[int, ...]]:
    """For a totals kernel: its programs for each image and level, and its constants from GROUPS on.

    Its time is all latency, so it gets many programs.
    """
    members = channels // groups
    member_block = power_of_two(members)
    group_block = min(power_of_two(groups), max(1, 16 // member_block))
    step = max(1, 1024 // (group_block * member_block))
    return cdiv(groups, group_block), (groups, members, group_block, member_block, step)


def group_norm(
    cache: LaunchCache, canvases: Maps, parameters: Parameters, layout: Layout, groups: int, eps: float
) -> tuple[Maps, torch.Tensor]:
    """The output canvases, and the statistics."""
    sources = as_pair(canvases)
    images, channels, _, _ = sources[0].shape
    levels = len(layout.sizes)
    chunks = layout.chunks(channels, SUMMED, whole_slots=False)
    partials = sources[0].new_empty((chunks.grid[0], 2, channels), dtype=torch.float32)
    group_norm_moments_kernel.launch_at(cache, chunks.grid, sources, partials, *chunks.arguments)

    statistics = partials.new_empty((images, levels, 2, groups))
    blocks, constants = split_groups(channels, groups)
    grid = images * levels, blocks
    group_norm_statistics_kernel.launch_at(
        cache, grid, partials, parameters.bias, statistics, layout.slots, chunks.per_image, eps, chunks.size, *constants
    )

    outputs = list(map(torch.empty_like, canvases))
    chunks = layout.chunks(channels, APPLIED, whole_slots=True)
    group_norm_kernel.launch_at(
        cache, chunks.grid, sources, as_pair(outputs), parameters, statistics, *chunks.arguments, groups
    )
    return outputs, statistics
