"""Deformable attention. The result, and the gradients of the locations and weights, each belong to one query."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tridet_kernels.attention import fixed_point
from tridet_kernels.attention.sampling import bilinear_shares, corners, own_queries, pyramid
from tridet_kernels.runtime.launch import Gradients, cdiv, kernel, power_of_two, warps

QUERIES = tl.constexpr(32)  # in a program


@triton.jit
def _load_cells(source: tl.tensor, offsets: tl.tensor, exist: tl.tensor, used: tl.tensor) -> tl.tensor:
    """[queries, channels]. Per-query numbers are vectors until here: as columns, a thread loads each once a channel."""
    return tl.load(source + offsets[:, None], exist[:, None] & used, 0.0).to(tl.float32)


@kernel(*warps(4, 2))
def deformable_attention_kernel(
    value: tl.tensor,  # [B, cells, heads, D]
    locations: tl.tensor,  # [B, Q, heads, K, 2]
    weights: tl.tensor,  # [B, Q, heads, K]
    out: tl.tensor,  # [B, Q, heads, D]
    heights: tl.tuple,
    widths: tl.tuple,
    first_points: tl.tuple,
    cells: tl.int32,
    queries: tl.int32,
    HEADS: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,  # the power of two that holds the channels
) -> None:
    """out = the sum over points and their four cells of weight * share * value[cell]."""
    image, head, _block, row, real = own_queries(queries, HEADS, QUERIES)
    channel = tl.arange(0, LANES)[None, :]
    used = channel < CHANNELS
    source = value + (image * cells * HEADS + head) * CHANNELS + channel
    total = tl.zeros((QUERIES, LANES), tl.float32)
    for point in range(POINTS):
        sample = row * POINTS + point
        offsets, exist, across, down, _, _ = corners(
            locations + 2 * sample, real, point, heights, widths, first_points, HEADS * CHANNELS
        )
        shares = bilinear_shares(across, down)
        weight = tl.load(weights + sample, real, 0.0).to(tl.float32)
        for corner in tl.static_range(4):
            total += (weight * shares[corner])[:, None] * _load_cells(source, offsets[corner], exist[corner], used)
    tl.store(out + row[:, None] * CHANNELS + channel, total, real[:, None] & used)


@kernel(*warps(4, 2), exact=True)  # a location's gradient jumps from cell to cell
def deformable_attention_backward_kernel(
    value: tl.tensor,  # [B, cells, heads, D]
    locations: tl.tensor,  # [B, Q, heads, K, 2]
    weights: tl.tensor,  # [B, Q, heads, K]
    upstream: tl.tensor,  # [B, Q, heads, D]
    location_gradient: tl.tensor,  # or None
    weight_gradient: tl.tensor,  # or None
    bounds: tl.tensor,  # [B, heads, blocks of queries]
    heights: tl.tuple,
    widths: tl.tuple,
    first_points: tl.tuple,
    cells: tl.int32,
    queries: tl.int32,
    HEADS: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Both gradients follow from the dot products of `upstream` with a point's four cells.

    Each program also stores its queries' part of the bound that `fixed_point` needs.
    """
    image, head, block, row, real = own_queries(queries, HEADS, QUERIES)
    channel = tl.arange(0, LANES)[None, :]
    used = channel < CHANNELS
    source = value + (image * cells * HEADS + head) * CHANNELS + channel
    gradient = tl.load(upstream + row[:, None] * CHANNELS + channel, real[:, None] & used, 0.0).to(tl.float32)
    total_weight = tl.zeros((QUERIES,), tl.float32)
    for point in range(POINTS):
        sample = row * POINTS + point
        offsets, exist, across, down, width, height = corners(
            locations + 2 * sample, real, point, heights, widths, first_points, HEADS * CHANNELS
        )
        weight = tl.load(weights + sample, real, 0.0).to(tl.float32)
        total_weight += tl.abs(weight)
        dots = (
            tl.sum(gradient * _load_cells(source, offsets[0], exist[0], used), 1),
            tl.sum(gradient * _load_cells(source, offsets[1], exist[1], used), 1),
            tl.sum(gradient * _load_cells(source, offsets[2], exist[2], used), 1),
            tl.sum(gradient * _load_cells(source, offsets[3], exist[3], used), 1),
        )
        upper = dots[0] * (1.0 - across) + dots[1] * across
        lower = dots[2] * (1.0 - across) + dots[3] * across
        if weight_gradient is not None:
            tl.store(weight_gradient + sample, upper * (1.0 - down) + lower * down, real)
        if location_gradient is not None:
            along_x = (dots[1] - dots[0]) * (1.0 - down) + (dots[3] - dots[2]) * down
            tl.store(location_gradient + 2 * sample, weight * width * along_x, real)
            tl.store(location_gradient + 2 * sample + 1, weight * height * (lower - upper), real)
    sizes = tl.where(gradient == gradient, tl.abs(gradient), float("inf"))  # a maximum would pass over NaN
    bound = tl.sum(tl.max(sizes, 1) * total_weight)
    tl.store(bounds + (image * HEADS + head) * tl.cdiv(queries, QUERIES) + block, bound)


def deformable_attention(
    out: torch.Tensor,
    value: torch.Tensor,
    locations: torch.Tensor,
    weights: torch.Tensor,
    *,
    level_shapes: Sequence[Sequence[int]],
    points: Sequence[int],
) -> None:
    images, cells, heads, channels = value.shape
    queries = weights.shape[1]
    sizes = cells, queries, heads, weights.shape[3], channels, power_of_two(channels)
    programs = images * cdiv(queries, QUERIES.value) * heads
    deformable_attention_kernel[(programs,)](value, locations, weights, out, *pyramid(level_shapes, points), *sizes)


def deformable_attention_backward(
    gradients: Gradients,
    upstream: torch.Tensor,
    value: torch.Tensor,
    locations: torch.Tensor,
    weights: torch.Tensor,
    *,
    level_shapes: Sequence[Sequence[int]],
    points: Sequence[int],
) -> None:
    images, cells, heads, channels = value.shape
    queries = weights.shape[1]
    upstream = upstream.contiguous()
    levels = pyramid(level_shapes, points)
    lanes = power_of_two(channels)
    bounds = value.new_empty((images, heads, cdiv(queries, QUERIES.value)), dtype=torch.float32)
    sizes = cells, queries, heads, weights.shape[3], channels, lanes
    deformable_attention_backward_kernel[(bounds.numel(),)](
        value, locations, weights, upstream, gradients.locations, gradients.weights, bounds, *levels, *sizes
    )
    if gradients.value is not None:
        fixed_point.scatter(gradients.value, upstream, locations, weights, bounds, levels, lanes)
