"""RoIPool. The forward pass is laid out as RoIAlign's, and the backward pass runs on the skeleton of `tiles`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import map_offset
from tridet_kernels.rois.geometry import (
    FORWARD_CONFIGS,
    Span,
    bin_pointers,
    bin_span,
    clamp,
    fitted_block,
    forward_grid,
    load_roi,
    program_bins,
)
from tridet_kernels.rois.tiles import Step, Tile, add_bins, list_rois, lists_in, program_tile, tile_maps
from tridet_kernels.runtime.launch import Gradients, Results, cdiv, kernel

SIDE = tl.constexpr(2)  # each bin is compared with every cell of a tile, so tiles are small
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _cells(span: Span, index: tl.tensor, size: tl.int32) -> tl.tuple:
    """Along one axis, the first cell on the map of bin `index`, and its number of cells."""
    first = clamp(tl.floor(index * span.bin_size).to(tl.int32) + span.start.to(tl.int32), 0, size)
    end = clamp(tl.ceil((index + 1) * span.bin_size).to(tl.int32) + span.start.to(tl.int32), 0, size)
    return first, end - first


@kernel(*FORWARD_CONFIGS, exact=True)
def roi_pool_kernel(
    level: tl.tensor,  # [B, CHANNELS, height, width]
    boxes: tl.tensor,  # [rows, 5] or [B, rows, 4]
    counts: tl.tensor,  # [B], or None
    maxima: tl.tensor,  # [K, CHANNELS, HEIGHT, WIDTH]
    argmax: tl.tensor,  # [K, HEIGHT, WIDTH, CHANNELS]: y * width + x, or -1
    scale: tl.tensor,
    images: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    MAPS_LAST: tl.constexpr,
    MOST_CHANNELS: tl.constexpr,
) -> None:
    """maxima[k, c, bin] = the first of the largest level[c, y, x] in the bin, or 0 if the bin is empty."""
    roi, bins, channel = program_bins(HEIGHT * WIDTH, CHANNELS, MOST_CHANNELS, MAPS_LAST)
    usable, image, box = load_roi(boxes, counts, roi, roi >= 0, images, rows, columns)
    top, bin_height = _cells(bin_span(box[1], box[3], scale, HEIGHT, "pool"), bins // WIDTH, height)
    left, bin_width = _cells(bin_span(box[0], box[2], scale, WIDTH, "pool"), bins % WIDTH, width)
    filled = usable & (bins < HEIGHT * WIDTH) & (bin_height > 0) & (bin_width > 0)
    source = level + map_offset(image, channel, 0, height.to(tl.int64) * width, CHANNELS, MAPS_LAST)
    in_result = (bins < HEIGHT * WIDTH) & (channel < CHANNELS)
    max_value = tl.broadcast_to(tl.where(filled, LOWEST, 0.0).to(level.dtype.element_ty), in_result.shape)
    max_cell = tl.full(in_result.shape, -1, argmax.dtype.element_ty)
    cell_stride: tl.constexpr = CHANNELS if MAPS_LAST else 1
    # A bin smaller than the largest reads its last row and column again, which is cheaper than a mask.
    widest = tl.max(tl.where(filled, bin_width, 0))
    for y in range(tl.max(tl.where(filled, bin_height, 0))):
        first = (top + tl.minimum(y, bin_height - 1)).to(tl.int64) * width + left
        row = source + first * cell_stride
        for x in range(widest):
            column = tl.minimum(x, bin_width - 1)
            values = tl.load(row + column.to(tl.int64) * cell_stride, filled & (channel < CHANNELS), 0.0)
            better = values > max_value
            max_value = tl.where(better, values, max_value)
            max_cell = tl.where(better, first.to(max_cell.dtype) + column.to(max_cell.dtype), max_cell)
    tl.store(bin_pointers(maxima, roi, bins, channel, HEIGHT * WIDTH, CHANNELS, False), max_value, in_result)
    tl.store(bin_pointers(argmax, roi, bins, channel, HEIGHT * WIDTH, CHANNELS, True), max_cell, in_result)


@triton.jit
def _add_step(totals: tl.tuple, step: Step, tile: Tile, inputs: tl.tuple, CHANNELS: tl.constexpr) -> tl.tuple:
    """To the [lanes, channels] totals of each cell of the tile, add the gradients of the maxima that lie on it."""
    upstream, argmax, channel = inputs
    lanes: tl.constexpr = totals[0].shape[0]
    shape: tl.constexpr = (step.row.shape[0] // lanes, lanes, channel.shape[0])
    offset = step.row[:, None] * CHANNELS + channel[None, :]
    mask = step.valid[:, None] & (channel < CHANNELS)[None, :]
    gradient = tl.load(upstream + offset, mask, 0.0).reshape(shape).to(tl.float32)
    max_cell = tl.load(argmax + offset, mask).reshape(shape)
    updated = ()
    for i in tl.static_range(SIDE * SIDE):
        cell = (tile.top + i // SIDE.value).to(tl.int64) * tile.width + (tile.left + i % SIDE.value)
        received = tl.sum(tl.where(max_cell == cell.to(max_cell.dtype), gradient, 0.0), 0)
        updated += (totals[i] + received,)  # type: ignore[assignment]
    return updated


@triton.jit
def _sum_lanes(total: tl.tensor) -> tl.tensor:
    """`tl.sum(total, 0)`, which across warps would be slowed by conflicts in shared memory."""
    total = tl.trans(total)
    for _ in tl.static_range(3):
        if total.shape[1] > 1:
            even, odd = tl.split(total.reshape(total.shape[0], total.shape[1] // 2, 2))
            total = even + odd
    return total.reshape(total.shape[0])


@kernel(
    triton.Config({"MOST_CHANNELS": 256, "SCAN": 256, "STEP": 32, "LANES": 4}, num_warps=4, num_stages=1),
    triton.Config({"MOST_CHANNELS": 256, "SCAN": 128, "STEP": 16, "LANES": 2}, num_warps=2, num_stages=1),
    triton.Config({"MOST_CHANNELS": 64, "SCAN": 128, "STEP": 32, "LANES": 4}, num_warps=1, num_stages=1),
    exact=True,
)
def roi_pool_backward_kernel(
    upstream: tl.tensor,  # [K, HEIGHT, WIDTH, CHANNELS]
    argmax: tl.tensor,  # likewise
    gradient: tl.tensor,  # [B, CHANNELS, H, W]
    table: tl.tensor,
    tiling: tl.tuple,
    images: tl.int32,
    rois: tl.int32,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    MAPS_LAST: tl.constexpr,
    MOST_CHANNELS: tl.constexpr,
    SCAN: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,  # a step's bins that lie in different threads, and so are not added up until the end
) -> None:
    """gradient[c, cell] = the sum of upstream[bin, c] over the bins with argmax[bin, c] = cell."""
    lists = lists_in(table, rois)
    tile, channel = program_tile(tiling, images, CHANNELS, fitted_block(CHANNELS, MOST_CHANNELS), SIDE, MARGIN=0)
    zeros = tl.zeros((LANES, channel.shape[0]), tl.float32)
    totals = (zeros, zeros, zeros, zeros)
    inputs = (upstream, argmax, channel)
    totals = add_bins(totals, lists, tile, inputs, _add_step, CHANNELS, SCAN, STEP, 0, HEIGHT, WIDTH)
    width = tile.width.to(tl.int64)
    for i in tl.static_range(SIDE * SIDE):
        y = tile.top + i // SIDE.value
        x = tile.left + i % SIDE.value
        offset = map_offset(tile.image, channel, y * width + x, tile.height * width, CHANNELS, MAPS_LAST)
        tl.store(gradient + offset, _sum_lanes(totals[i]), (y < tile.height) & (x < tile.width) & (channel < CHANNELS))


def roi_pool(
    out: Results,
    level: torch.Tensor,
    boxes: torch.Tensor,
    counts: torch.Tensor | None,
    *,
    size: tuple[int, int],
    scale: float,
) -> None:
    images, channels, height, width = level.shape
    maps_last = not level.is_contiguous()
    roi_pool_kernel[forward_grid(out.maxima, maps_last)](
        level,
        boxes,
        counts,
        out.maxima,
        out.argmax,
        scale,
        images,
        rows=boxes.shape[-2],
        columns=boxes.shape[-1],
        height=height,
        width=width,
        CHANNELS=channels,
        HEIGHT=size[0],
        WIDTH=size[1],
        MAPS_LAST=maps_last,
    )


def roi_pool_backward(
    gradients: Gradients,
    upstream: torch.Tensor,
    argmax: torch.Tensor,
    boxes: torch.Tensor,
    counts: torch.Tensor | None,
    *,
    size: tuple[int, int],
    scale: float,
) -> None:
    images, channels, _, _ = gradients.level.shape
    by_bin, table = list_rois(upstream, boxes, counts, images=images, scales=(scale,), rule=None, kind="pool")
    tiling, tiles = tile_maps(SIDE.value, gradients.level.shape)
    roi_pool_backward_kernel[lambda config: (tiles * cdiv(channels, config["MOST_CHANNELS"]),)](
        by_bin,
        argmax,
        gradients.level,
        table,
        tiling,
        images,
        rois=upstream.shape[0],
        CHANNELS=channels,
        HEIGHT=size[0],
        WIDTH=size[1],
        MAPS_LAST=not gradients.level.is_contiguous(),
    )
