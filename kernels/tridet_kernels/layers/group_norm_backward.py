"""The gradients of `group_norm`, in the same three steps: sums for each chunk, their totals, and a pass.

With n the normalised x, g the upstream gradient where y > 0, and means taken over a group:

    dx = (gamma * g - mean(gamma * g) - n * mean(gamma * g * n)) / deviation
"""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.layers.canvas import Layout, Maps, as_pair, chunk_map, find_pixels, program_chunk
from tridet_kernels.layers.group_norm import (
    APPLIED,
    STREAMING,
    SUMMED,
    TILE,
    Parameters,
    load_normaliser,
    normalise,
    per_channel,
    program_groups,
    split_groups,
)
from tridet_kernels.runtime.launch import LaunchCache, kernel


@kernel(*STREAMING)
def group_norm_sums_kernel(
    canvases: tl.tuple,
    upstream: tl.tuple,  # canvases
    partials: tl.tensor,  # [B * chunks, 3, C]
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
    """For each chunk and channel: the sums of n, of g * n and of g."""
    chunk = program_chunk(slots, per_image, CHUNK, False)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    normaliser = load_normaliser(parameters, statistics, slots, chunk, channel, CHANNELS, GROUPS)
    sum_n = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    sum_gn = sum_n
    sum_g = sum_n
    for start in tl.range(0, chunk.count, TILE // BLOCK, num_stages=STAGES):
        pixel, on_level = find_pixels(chunk, start + tl.arange(0, TILE // BLOCK)[:, None], True)
        offset = pixel * CHANNELS + channel
        mask = on_level & (channel < CHANNELS)
        n, y = normalise(tl.load(chunk_map(canvases, chunk) + offset, mask, 0.0), normaliser)
        n = tl.where(mask, n, 0.0)
        g = tl.where(y <= 0, 0.0, tl.load(chunk_map(upstream, chunk) + offset, mask, 0.0).to(tl.float32))
        sum_n += n
        sum_gn += g * n
        sum_g += g
    row = partials + tl.program_id(0).to(tl.int64) * 3 * CHANNELS + channel
    tl.store(row, tl.sum(sum_n, 0, keep_dims=True), channel < CHANNELS)
    tl.store(row + CHANNELS, tl.sum(sum_gn, 0, keep_dims=True), channel < CHANNELS)
    tl.store(row + 2 * CHANNELS, tl.sum(sum_g, 0, keep_dims=True), channel < CHANNELS)


@kernel(exact=True)  # a product fused into a sum would leave the threads that share it with different last bits
def group_norm_totals_kernel(
    partials: tl.tensor,  # [B * chunks, 3, C]
    gammas: tl.tensor,  # [C]
    statistics: tl.tensor,  # [B, levels, 2, GROUPS]
    means: tl.tensor,  # [B, levels, 2, GROUPS]
    gradients: tl.tensor,  # [B * levels, 3, C]
    slots: tl.tuple,
    per_image: tl.int32,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    MEMBER_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For each image and level: the formula's two means, and the gradients of bias, gamma and beta.

    Those are the sums of dx, of g * n and of g.
    """
    CHANNELS: tl.constexpr = GROUPS * MEMBERS
    groups = program_groups(slots, per_image, CHUNK, GROUPS, MEMBERS, GROUP_BLOCK, MEMBER_BLOCK)
    chunks = tl.cdiv(groups.pixels, CHUNK)
    sum_n = tl.zeros((STEP, GROUP_BLOCK, MEMBER_BLOCK), tl.float32)
    sum_gn = sum_n
    sum_g = sum_n
    for start in range(0, chunks, STEP):
        chunk = start + tl.arange(0, STEP)[:, None, None]
        mask = (chunk < chunks) & groups.real[None]
        row = partials + (groups.first_chunk + chunk) * (3 * CHANNELS) + groups.channel[None]
        sum_n += tl.load(row, mask, 0.0)
        sum_gn += tl.load(row + CHANNELS, mask, 0.0)
        sum_g += tl.load(row + 2 * CHANNELS, mask, 0.0)
    gamma = per_channel(gammas, groups.channel, groups.real)
    gamma_gradient = tl.sum(sum_gn, 0)
    beta_gradient = tl.sum(sum_g, 0)
    elements = groups.pixels.to(tl.float32) * MEMBERS
    mean_g = tl.sum(gamma * beta_gradient, 1, keep_dims=True) / elements
    mean_gn = tl.sum(gamma * gamma_gradient, 1, keep_dims=True) / elements
    tl.store(means + groups.place, mean_g, groups.real_group)
    tl.store(means + groups.place + GROUPS, mean_gn, groups.real_group)
    scale = tl.load(statistics + groups.place + GROUPS, groups.real_group, 0.0)
    result = gradients + tl.program_id(0).to(tl.int64) * 3 * CHANNELS + groups.channel
    tl.store(result, scale * (gamma * beta_gradient - mean_g * groups.pixels - mean_gn * tl.sum(sum_n, 0)), groups.real)
    tl.store(result + CHANNELS, gamma_gradient, groups.real)
    tl.store(result + 2 * CHANNELS, beta_gradient, groups.real)


@kernel(*STREAMING)
def group_norm_backward_kernel(
    canvases: tl.tuple,
    upstream: tl.tuple,  # canvases
    gradients: tl.tuple,  # canvases
    parameters: tl.tuple,
    statistics: tl.tensor,  # [B, levels, 2, GROUPS]
    means: tl.tensor,  # [B, levels, 2, GROUPS]
    slots: tl.tuple,
    per_image: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """gradient = dx on each level, and 0 around it."""
    chunk = program_chunk(slots, per_image, CHUNK, True)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    normaliser = load_normaliser(parameters, statistics, slots, chunk, channel, CHANNELS, GROUPS)
    mean_g = per_channel(means, normaliser.place, channel < CHANNELS)
    mean_gn = per_channel(means, normaliser.place + GROUPS, channel < CHANNELS)
    for start in tl.range(0, chunk.count, TILE // BLOCK, num_stages=STAGES):
        index = start + tl.arange(0, TILE // BLOCK)[:, None]
        pixel, on_level = find_pixels(chunk, index, True)
        offset = pixel * CHANNELS + channel
        mask = on_level & (channel < CHANNELS)
        n, y = normalise(tl.load(chunk_map(canvases, chunk) + offset, mask), normaliser)
        g = tl.where(y <= 0, 0.0, tl.load(chunk_map(upstream, chunk) + offset, mask).to(tl.float32))
        dx = tl.where(on_level, normaliser.scale * (normaliser.gamma * g - mean_g - n * mean_gn), 0.0)
        tl.store(chunk_map(gradients, chunk) + offset, dx, (index < chunk.count) & (channel < CHANNELS))


def group_norm_backward(
    cache: LaunchCache, upstream: Maps, canvases: Maps, parameters: Parameters, statistics: torch.Tensor, layout: Layout
) -> tuple[Maps, torch.Tensor]:
    """The gradients of the canvases; and [rows, 3 * C], the partial sums of those of the parameters."""
    maps = as_pair(canvases), as_pair(upstream)
    images, levels, _, groups = statistics.shape
    channels = canvases[0].shape[1]
    chunks = layout.chunks(channels, SUMMED, whole_slots=False)
    partials = statistics.new_empty((chunks.grid[0], 3, channels))
    group_norm_sums_kernel.launch_at(
        cache, chunks.grid, *maps, partials, parameters, statistics, *chunks.arguments, groups
    )

    means = torch.empty_like(statistics)
    by_level = statistics.new_empty((images * levels, 3 * channels))
    blocks, constants = split_groups(channels, groups)
    grid = images * levels, blocks
    sizes = layout.slots, chunks.per_image, chunks.size, *constants
    group_norm_totals_kernel.launch_at(cache, grid, partials, parameters.gamma, statistics, means, by_level, *sizes)

    gradients = list(map(torch.empty_like, canvases))
    chunks = layout.chunks(channels, APPLIED, whole_slots=True)
    group_norm_backward_kernel.launch_at(
        cache, chunks.grid, *maps, as_pair(gradients), parameters, statistics, means, *chunks.arguments, groups
    )
    return gradients, by_level
