"""The gradient of deformable attention's values: a scatter in fixed point, since integer sums ignore their order.

A cell cannot receive more than the sum over the queries of max |gradient| * sum |weight|. Each head of each image is
scaled by the power of two that brings this bound under a quarter of the integers' range.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.attention.sampling import bilinear_shares, corners, own_queries
from tridet_kernels.runtime.launch import cdiv, kernel, warps

QUERIES = tl.constexpr(8)  # in a program of the scatter
BOUNDS = tl.constexpr(128)  # added at a time
ELEMENTS = tl.constexpr(2048)  # in a program of the conversion


@triton.jit
def _scale_and_unit(bounds: tl.tensor, count: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """The power of two that brings the sum of `bounds` under 2^BITS, and its inverse, or NaN if there is none."""
    partial = tl.zeros((BOUNDS,), tl.float32)
    first = tl.zeros((), tl.int32)
    while first < count:
        index = first + tl.arange(0, BOUNDS)
        partial += tl.load(bounds + index, index < count, 0.0)
        first += BOUNDS
    exponent = (tl.sum(partial).to(tl.int32, bitcast=True) >> 23) & 255  # the sum is under 2^(exponent - 126)
    power = tl.minimum(BITS + 126 - exponent, 126)
    scale = ((127 + power) << 23).to(tl.float32, bitcast=True)
    unit = ((127 - power) << 23).to(tl.float32, bitcast=True)
    return scale, tl.where(exponent == 255, float("nan"), unit)


@kernel(*warps(2, 4), in_place=("sums",))
def attention_scatter_kernel(
    upstream: tl.tensor,  # [B, Q, heads, D]
    locations: tl.tensor,  # [B, Q, heads, K, 2]
    weights: tl.tensor,  # [B, Q, heads, K]
    bounds: tl.tensor,  # [B, heads, bound_count]
    sums: tl.tensor,  # [B, cells, heads, D], integer zeros
    units: tl.tensor,  # [B, heads]
    heights: tl.tuple,
    widths: tl.tuple,
    first_points: tl.tuple,
    cells: tl.int32,
    queries: tl.int32,
    bound_count: tl.int32,
    HEADS: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """sums[cell] += round(upstream * weight * share / unit), for the four cells around each point."""
    image, head, block, row, real = own_queries(queries, HEADS, QUERIES)
    bits: tl.constexpr = sums.dtype.element_ty.primitive_bitwidth - 2
    scale, unit = _scale_and_unit(bounds + (image * HEADS + head) * bound_count, bound_count, bits)
    tl.store(units + image * HEADS + head, unit, block == 0)
    # Integer atomics have no vector form, so adjacent channels must go to adjacent threads, not to the same one.
    channel = tl.max_contiguous(tl.arange(0, LANES), 1)[None, :]
    row, real = row[:, None], real[:, None] & (unit == unit)
    used = channel < CHANNELS
    gradient = tl.load(upstream + row * CHANNELS + channel, real & used, 0.0).to(tl.float32)
    target = sums + (image * cells * HEADS + head) * CHANNELS + channel
    for point in range(POINTS):
        sample = row * POINTS + point
        offsets, exist, across, down, _, _ = corners(
            locations + 2 * sample, real, point, heights, widths, first_points, HEADS * CHANNELS
        )
        shares = bilinear_shares(across, down)
        scaled = gradient * tl.load(weights + sample, real, 0.0).to(tl.float32) * scale
        half = tl.where(scaled < 0.0, -0.5, 0.5)  # the conversion rounds toward zero
        for corner in tl.static_range(4):
            mask = exist[corner] & used
            term = tl.where(mask, scaled * shares[corner] + half, 0.0).to(sums.dtype.element_ty)
            tl.atomic_add(target + offsets[corner], term, mask, sem="relaxed")


@kernel(*warps(4, 8))
def attention_convert_kernel(
    gradient: tl.tensor,  # [B, cells, heads, D]
    sums: tl.tensor,  # likewise
    units: tl.tensor,  # [B, heads]
    rows: tl.int64,  # B * cells * heads
    cells: tl.int32,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """gradient = sums * unit."""
    block: tl.constexpr = (ELEMENTS + LANES - 1) // LANES
    row = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    channel = tl.arange(0, LANES)[None, :]
    image = (row // HEADS).to(tl.int32) // cells
    unit = tl.load(units + image * HEADS + row % HEADS, row < rows)
    mask = (row < rows) & (channel < CHANNELS)
    offset = row * CHANNELS + channel
    tl.store(gradient + offset, tl.load(sums + offset, mask).to(tl.float32) * unit, mask)


def scatter(
    gradient: torch.Tensor,
    upstream: torch.Tensor,
    locations: torch.Tensor,
    weights: torch.Tensor,
    bounds: torch.Tensor,
    levels: tuple[tuple[float, ...], ...],
    lanes: int,
) -> None:
    """Fill the values' `gradient`. Each head's `bounds` add up to its bound."""
    images, cells, heads, channels = gradient.shape
    queries, points = weights.shape[1], weights.shape[3]
    if queries == 0:
        gradient.zero_()
        return
    sums = gradient.new_zeros(gradient.shape, dtype=torch.int64 if gradient.dtype == torch.float32 else torch.int32)
    units = bounds.new_empty((images, heads))
    sizes = cells, queries, bounds.shape[2], heads, points, channels, lanes
    programs = images * cdiv(queries, QUERIES.value) * heads
    attention_scatter_kernel[(programs,)](upstream, locations, weights, bounds, sums, units, *levels, *sizes)
    rows = images * cells * heads
    programs = cdiv(rows, cdiv(ELEMENTS.value, lanes))
    attention_convert_kernel[(programs,)](gradient, sums, units, rows, cells, heads, channels, lanes)
