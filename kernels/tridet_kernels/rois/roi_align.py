"""RoIAlign's forward pass, in one launch for all levels.

A program takes up to 64 bins of one RoI and a block of channels, so the geometry is worked out once for them all.
A tap is a row or column of the map, with its weight in a bin. Each step reads two rows by four columns at once.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import level_sizes, map_offset, pick
from tridet_kernels.rois.geometry import (
    FORWARD_CONFIGS,
    Span,
    bin_pointers,
    bin_span,
    choose_level,
    clamp,
    forward_grid,
    from_bin,
    load_roi,
    program_bins,
)
from tridet_kernels.rois.roi_align_backward import roi_align_backward
from tridet_kernels.rois.samples import Sampling, cell_weights, place_sample, plan_samples
from tridet_kernels.runtime.launch import kernel

__all__ = ["roi_align", "roi_align_backward"]


@triton.jit
def _sample_taps(bins: Span, grid: tl.tensor, sample: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The cells on either side of a sample, and their weights."""
    position, share = place_sample(bins, grid, sample, size)
    below = tl.floor(position)
    fraction = position - below
    return (below.to(tl.int32), below.to(tl.int32) + 1), (share * (1 - fraction), share * fraction)


@triton.jit
def _column_groups(bins: Span, size: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    """How many groups of four columns cover each bin."""
    if RATIO > 0:
        groups = tl.full((), (RATIO + 1) // 2, tl.int32)
    else:
        first = tl.floor(clamp(bins.start, 0.0, size - 1))
        last = tl.floor(clamp(bins.start + bins.bin_size + 1, 0.0, size - 1))
        groups = tl.max(last - first).to(tl.int32) // 4 + 1
    return groups


@triton.jit
def _column_taps(bins: Span, group: tl.tensor, size: tl.tensor, RATIO: tl.constexpr) -> tl.tuple:
    """Four columns and their weights: those around two samples, or four adjacent ones if sampling is adaptive."""
    if RATIO > 0:
        grid = tl.full((), RATIO, tl.float32)
        near, near_weights = _sample_taps(bins, grid, 2 * group, size)
        far, far_weights = _sample_taps(bins, grid, 2 * group + 1, size)
        columns = (near[0], near[1], far[0], far[1])
        weights = (near_weights[0], near_weights[1], far_weights[0], far_weights[1])
    else:
        first = clamp(bins.start, 0.0, size - 1).to(tl.int32) + 4 * group
        even, odd = tl.split(tl.reshape(tl.trans(cell_weights(bins, first, size, 4, RATIO)), (1, first.shape[1], 2, 2)))
        even = tl.split(even)
        odd = tl.split(odd)
        columns = (first, first + 1, first + 2, first + 3)
        weights = (even[0], odd[0], even[1], odd[1])
    return columns, weights


@kernel(*FORWARD_CONFIGS, exact=True)
def roi_align_kernel(
    maps: tl.tuple,  # per level [B, CHANNELS, H, W]
    boxes: tl.tensor,  # [rows, 5] or [B, rows, 4]
    counts: tl.tensor,  # [B], or None
    result: tl.tensor,  # [K, CHANNELS, HEIGHT, WIDTH]
    heights: tl.tuple,
    widths: tl.tuple,
    scales: tl.tuple,
    rule: tl.tuple,
    images: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    KIND: tl.constexpr,
    MAPS_LAST: tl.constexpr,
    RESULT_LAST: tl.constexpr,
    MOST_CHANNELS: tl.constexpr,
) -> None:
    """result[k, c, bin] = the sum over the bin's rows y and columns x of weight(y) * weight(x) * map[c, y, x]."""
    roi, bins, channel = program_bins(HEIGHT * WIDTH, CHANNELS, MOST_CHANNELS, MAPS_LAST)
    usable, image, box = load_roi(boxes, counts, roi, roi >= 0, images, rows, columns)
    level = choose_level(box, rule, len(maps))
    in_result = (bins < HEIGHT * WIDTH) & (channel < CHANNELS)
    total = tl.zeros(in_result.shape, tl.float32)
    if usable & (level >= 0):
        height = pick(heights, level)
        width = pick(widths, level)
        y_bins = from_bin(bin_span(box[1], box[3], pick(scales, level), HEIGHT, KIND), bins // WIDTH)
        x_bins = from_bin(bin_span(box[0], box[2], pick(scales, level), WIDTH, KIND), bins % WIDTH)
        y_grid, y_first, y_visits = plan_samples(y_bins, -1.0, height + 1, RATIO)
        cells = height.to(tl.int64) * width.to(tl.int64)
        source = pick(maps, level) + map_offset(image, channel, 0, cells, CHANNELS, MAPS_LAST)
        cell_stride: tl.constexpr = CHANNELS if MAPS_LAST else 1
        for group in range(_column_groups(x_bins, width, RATIO)):
            xs, x_weights = _column_taps(x_bins, group, width, RATIO)
            for sample in range(y_visits):
                ys, y_weights = _sample_taps(y_bins, y_grid, y_first + sample, height)
                for i in tl.static_range(2):
                    row = source + ys[i].to(tl.int64) * width.to(tl.int32) * cell_stride
                    for j in tl.static_range(2 if RATIO == 1 else 4):
                        weight = y_weights[i] * x_weights[j]
                        # A cell of weight zero may be off the map, or NaN.
                        values = tl.load(row + xs[j].to(tl.int64) * cell_stride, in_result & (weight > 0), 0.0)
                        total = tl.fma(tl.broadcast_to(weight, total.shape), values.to(tl.float32), total)
    tl.store(bin_pointers(result, roi, bins, channel, HEIGHT * WIDTH, CHANNELS, RESULT_LAST), total, in_result)


def roi_align(
    out: torch.Tensor,
    maps: Sequence[torch.Tensor],
    boxes: torch.Tensor,
    counts: torch.Tensor | None,
    *,
    sampling: Sampling,
    scales: tuple[float, ...],
    rule: tuple[float, ...] | None,
    channels_last: bool,
) -> None:
    heights, widths = level_sizes(maps)
    images, channels, _, _ = maps[0].shape
    maps_last = not maps[0].is_contiguous()
    roi_align_kernel[forward_grid(out, maps_last)](
        tuple(maps),
        boxes,
        counts,
        out,
        heights,
        widths,
        scales,
        rule,
        images,
        rows=boxes.shape[-2],
        columns=boxes.shape[-1],
        CHANNELS=channels,
        HEIGHT=sampling.height,
        WIDTH=sampling.width,
        RATIO=sampling.ratio,
        KIND="aligned" if sampling.aligned else "align",
        MAPS_LAST=maps_last,
        RESULT_LAST=channels_last,
    )
