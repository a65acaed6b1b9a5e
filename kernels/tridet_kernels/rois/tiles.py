"""The skeleton of the RoI ops' backward passes, which need no atomics, zero-fill or cast.

One launch lists the RoIs of each image and level, in index order, and makes their gradient channels-last. In the next,
a program takes a square tile of one map: it scans that list, adds the gradient of each bin near the tile, and stores
once. The bins of many RoIs are concatenated and taken a step at a time, so a crowded tile's cost grows with its bins,
and not with its RoIs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_rows, load_box, load_rows
from tridet_kernels.primitives.levels import count_blocks, floats, locate, pick
from tridet_kernels.rois.geometry import (
    Span,
    bin_pointers,
    bin_span,
    choose_level,
    clamp,
    fitted_block,
    from_bin,
    load_roi,
)
from tridet_kernels.runtime.launch import cdiv, kernel

GROUP = tl.constexpr(512)  # RoIs listed per step
PATCH = tl.constexpr(64)  # the most bins, and channels, that one program transposes


class Lists(NamedTuple):
    """The usable RoIs, by image and then level."""

    spans: tl.tensor  # [K, 4]: each listed RoI's `Span` in y, then in x
    rois: tl.tensor  # [K]
    bounds: tl.tensor  # [B * levels, 2]: where each list starts and ends


class Tiling(NamedTuple):
    """Per level, in cells and in tiles."""

    heights: tuple[float, ...]
    widths: tuple[float, ...]
    rows: tuple[float, ...]
    columns: tuple[float, ...]


class Tile(NamedTuple):
    """A square of cells, on a map of `height` by `width`."""

    image: tl.tensor
    level: tl.tensor
    roi_list: tl.tensor  # the index of that map's list of RoIs
    side: tl.tensor
    margin: tl.tensor  # a bin reaches this many cells further than it lies
    top: tl.tensor
    left: tl.tensor
    height: tl.tensor
    width: tl.tensor


class Window(NamedTuple):
    """Along one axis of some RoIs: all their bins, and those of them that reach a tile."""

    span: Span
    first: tl.tensor
    count: tl.tensor


class Step(NamedTuple):
    """Bins that reach a tile, of any RoIs."""

    valid: tl.tensor  # false for padding
    row: tl.tensor  # in the [K * h * w, C] gradient
    y: Span
    x: Span


@triton.jit
def lists_in(table: tl.tensor, rois: tl.int32) -> Lists:
    """The lists share one int32 tensor, since each allocation costs the host microseconds."""
    rois = rois.to(tl.int64)
    return Lists(table.to(tl.pointer_type(tl.float32)), table + 4 * rois, table + 5 * rois)


@triton.jit
def _transpose(
    source: tl.tensor, target: tl.tensor, patch: tl.tensor, BINS: tl.constexpr, CHANNELS: tl.constexpr
) -> None:
    """One patch of [K, CHANNELS, BINS] into [K, BINS, CHANNELS]."""
    bin_patches: tl.constexpr = (BINS + PATCH - 1) // PATCH
    channel_patches: tl.constexpr = (CHANNELS + PATCH - 1) // PATCH
    roi = patch // (bin_patches * channel_patches)
    bins = patch % bin_patches * PATCH + tl.arange(0, fitted_block(BINS, PATCH))[None, :]
    channel = patch // bin_patches % channel_patches * PATCH + tl.arange(0, fitted_block(CHANNELS, PATCH))[:, None]
    inside = (bins < BINS) & (channel < CHANNELS)
    values = tl.load(bin_pointers(source, roi, bins, channel, BINS, CHANNELS, False), inside)
    tl.store(bin_pointers(target, roi, bins, channel, BINS, CHANNELS, True), values, inside)


@kernel(exact=True)
def list_rois_kernel(
    upstream: tl.tensor,  # [K, CHANNELS, HEIGHT, WIDTH]
    by_bin: tl.tensor,  # [K, HEIGHT, WIDTH, CHANNELS]
    boxes: tl.tensor,  # [rows, 5] or [B, rows, 4]
    counts: tl.tensor,  # [B], or None
    table: tl.tensor,
    scales: tl.tuple,
    rule: tl.tuple,  # None for one level
    images: tl.int32,
    rois: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """Program `image * levels + level` writes that list. A first pass counts the RoIs of the lists before it.

    Any further programs copy `upstream` to `by_bin`.
    """
    program = tl.program_id(0)
    if program >= images * len(scales):
        _transpose(upstream, by_bin, program - images * len(scales), HEIGHT * WIDTH, CHANNELS)
        return
    lists = lists_in(table, rois)
    scale = pick(scales, program % len(scales))
    first = program // len(scales) * rows if columns == 4 else 0
    end = first
    for writing in tl.static_range(2):
        for start in range(first, first + rows, GROUP):
            roi = start + tl.arange(0, GROUP)
            usable, image, box = load_roi(boxes, counts, roi, roi < first + rows, images, rows, columns)
            level = choose_level(box, rule, len(scales))
            list_index = image * len(scales) + level
            taken = usable & (level >= 0) & ((list_index == program) if writing else (list_index < program))
            if writing:
                place = (end + tl.cumsum(taken.to(tl.int32), 0) - 1).to(tl.int64)
                y = bin_span(box[1], box[3], scale, HEIGHT, KIND)
                x = bin_span(box[0], box[2], scale, WIDTH, KIND)
                fields = place[:, None] * 4 + tl.arange(0, 4)[None, :]
                tl.store(lists.spans + fields, as_rows((y.start, y.bin_size, x.start, x.bin_size)), taken[:, None])
                tl.store(lists.rois + place, roi, taken)
            end += tl.sum(taken.to(tl.int32))
        tl.store(lists.bounds + program * 2 + writing, end)


def list_rois(
    upstream: torch.Tensor,
    boxes: torch.Tensor,
    counts: torch.Tensor | None,
    *,
    images: int,
    scales: tuple[float, ...],
    rule: tuple[float, ...] | None,
    kind: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The RoIs' [K, C, h, w] gradient `upstream` in channels-last order, and the table of their lists."""
    rois, channels, height, width = upstream.shape
    lists = images * len(scales)
    table = boxes.new_empty(5 * rois + 2 * lists, dtype=torch.int32)
    if upstream.is_contiguous() and not upstream.is_contiguous(memory_format=torch.channels_last):
        by_bin = torch.empty_like(upstream, memory_format=torch.channels_last)
        patches = rois * cdiv(height * width, PATCH.value) * cdiv(channels, PATCH.value)
    else:
        by_bin = upstream.contiguous(memory_format=torch.channels_last)
        patches = 0
    list_rois_kernel[(lists + patches,)](
        upstream,
        by_bin,
        boxes,
        counts,
        table,
        scales,
        rule,
        images,
        rois,
        rows=boxes.shape[-2],
        columns=boxes.shape[-1],
        CHANNELS=channels,
        HEIGHT=height,
        WIDTH=width,
        KIND=kind,
    )
    return by_bin, table


@functools.lru_cache(1024)
def tile_maps(side: int, *shapes: Sequence[int]) -> tuple[Tiling, int]:
    """The tiling of maps of these shapes, and its number of tiles in all the images."""
    images, _, heights, widths = zip(*shapes)
    rows = floats(cdiv(height, side) for height in heights)
    columns = floats(cdiv(width, side) for width in widths)
    return Tiling(floats(heights), floats(widths), rows, columns), images[0] * count_blocks(rows, columns, 1, 1)


@triton.jit
def program_tile(
    tiling: Tiling,
    images: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIDE: tl.constexpr,
    MARGIN: tl.constexpr,
) -> tl.tuple:
    """This program's tile, and its channels. The coarsest level's tiles have the most to do, so they start first."""
    blocks: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    channel = number % blocks * BLOCK + tl.arange(0, BLOCK)
    number //= blocks
    level, index, _, _ = locate(number // images, tiling.rows, tiling.columns, 1, 1)
    columns = pick(tiling.columns, level).to(tl.int32)
    top = index.to(tl.int32) // columns * SIDE
    left = index.to(tl.int32) % columns * SIDE
    height = pick(tiling.heights, level).to(tl.int32)
    width = pick(tiling.widths, level).to(tl.int32)
    image = number % images
    return Tile(image, level, image * len(tiling.rows) + level, SIDE, MARGIN, top, left, height, width), channel


@triton.jit
def _window(span: Span, low: tl.tensor, high: tl.tensor, BINS: tl.constexpr) -> Window:
    """The bins that meet the interval from `low` to `high`. The margins cover rounding."""
    inverse = 1 / tl.where(tl.abs(span.bin_size) < 1e-6, 1e-6, span.bin_size)
    near = (low - 0.01 - span.start) * inverse
    far = (high + 0.01 - span.start) * inverse
    first = clamp(tl.minimum(near, far) - 1e-3, 0.0, BINS).to(tl.int32)
    end = clamp(tl.maximum(near, far) + (1 + 1e-3), 0.0, BINS).to(tl.int32)
    return Window(span, first, end - first)


@triton.jit
def _windows(spans: tl.tuple, tile: Tile, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """In y and in x, for rows of `Lists.spans`. A scan and its steps must agree on these, so kernels are `exact`."""
    y = _window(Span(spans[0], spans[1]), tile.top - tile.margin, tile.top + tile.side, HEIGHT)
    x = _window(Span(spans[2], spans[3]), tile.left - tile.margin, tile.left + tile.side, WIDTH)
    return y, x


@triton.jit
def _step(
    lists: Lists,
    start: tl.tensor,
    before: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    tile: Tile,
    STEP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Step:
    """STEP bins from number `first` on, out of `count`. `before[i]` of them precede those of listed RoI `start + i`."""
    number = first + tl.arange(0, STEP)
    valid = number < count
    # A bin belongs to the last RoI that starts at or before it.
    owner = tl.cumsum(tl.histogram(tl.maximum(before - first, 0), STEP, before < first + STEP), 0) - 1
    index = number - tl.gather(before, owner, 0)
    place = (start + owner).to(tl.int64)
    ys, xs = _windows(load_box(lists.spans + place * 4, valid), tile, HEIGHT, WIDTH)
    window_row = index // tl.maximum(xs.count, 1)
    y = ys.first + window_row
    x = xs.first + index - window_row * xs.count
    row = tl.load(lists.rois + place, valid, 0).to(tl.int64) * (HEIGHT * WIDTH) + (y * WIDTH + x)
    return Step(valid, row, from_bin(ys.span, y), from_bin(xs.span, x))


@triton.jit
def add_bins(
    total: tl.tensor,
    lists: Lists,
    tile: Tile,
    inputs: tl.tuple,
    ADD: tl.constexpr,
    OPTION: tl.constexpr,
    SCAN: tl.constexpr,
    STEP: tl.constexpr,
    LAST_STEP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`total = ADD(total, step, tile, inputs, OPTION)` over the bins that reach the tile, STEP at a time.

    The list is scanned SCAN RoIs at a time. If at most LAST_STEP of their bins are left, those take a smaller step.
    """
    end = tl.load(lists.bounds + tile.roi_list * 2 + 1)
    for start in range(tl.load(lists.bounds + tile.roi_list * 2), end, SCAN):
        place = start + tl.arange(0, SCAN)
        ys, xs = _windows(load_rows(lists.spans, place.to(tl.int64), place < end), tile, HEIGHT, WIDTH)
        bins_per_roi = tl.where(place < end, ys.count * xs.count, 0)
        count = tl.sum(bins_per_roi)
        if count > 0:
            before = tl.cumsum(bins_per_roi, 0) - bins_per_roi
            first = 0
            while first < count - LAST_STEP:
                step = _step(lists, start, before, first, count, tile, STEP, HEIGHT, WIDTH)
                total = ADD(total, step, tile, inputs, OPTION)
                first += STEP
            if LAST_STEP > 0:
                if first < count:
                    last = _step(lists, start, before, first, count, tile, LAST_STEP, HEIGHT, WIDTH)
                    total = ADD(total, last, tile, inputs, OPTION)
    return total
