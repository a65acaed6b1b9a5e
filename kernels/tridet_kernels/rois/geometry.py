"""Where a RoI lies: its image, its level, and its bins on that level's map.

Boxes are [K, 5] rows that start with an image index, or padded [B, R, 4]. Kernels that use this are `exact`, since
a sample's position decides whether it is on the map.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import area, load_box
from tridet_kernels.runtime.launch import Grid, cdiv

MAX_COORDINATE = tl.constexpr(2.0**29)  # RoIPool clamps corners to this many cells, so that sizes fit in int32
MOST_BINS = tl.constexpr(64)  # the most bins of one RoI that one program of a forward pass takes
NCHW_DIVISOR = tl.constexpr(8)  # NCHW channels share no cache lines, so a program takes this many times fewer
FORWARD_CONFIGS = (
    triton.Config({"MOST_CHANNELS": 64}, num_warps=4),
    triton.Config({"MOST_CHANNELS": 64}, num_warps=8),
    triton.Config({"MOST_CHANNELS": 32}, num_warps=4),
)


class Span(NamedTuple):
    """Bins along one axis, in cells."""

    start: tl.tensor
    bin_size: tl.tensor


@triton.constexpr_function
def fitted_block(size: int, most: int, least: int = 1) -> int:
    """The least power of two that covers `size`, within those limits."""
    return max(least, min(most, 1 << (size - 1).bit_length()))


def forward_grid(result: torch.Tensor, maps_last: bool) -> Grid:
    """A program for each RoI, block of its bins, and block of channels."""
    rois, channels, height, width = result.shape
    blocks = rois * cdiv(height * width, MOST_BINS.value)
    divisor = 1 if maps_last else NCHW_DIVISOR.value
    return lambda config: (blocks, cdiv(channels, config["MOST_CHANNELS"] // divisor))


@triton.jit
def program_bins(
    BINS: tl.constexpr, CHANNELS: tl.constexpr, MOST_CHANNELS: tl.constexpr, MAPS_LAST: tl.constexpr
) -> tl.tuple:
    """Undo `forward_grid`: this program's RoI, its bins as a row, and its channels as a column."""
    bin_block: tl.constexpr = fitted_block(BINS, MOST_BINS, 2)
    channel_block: tl.constexpr = fitted_block(CHANNELS, MOST_CHANNELS // (1 if MAPS_LAST else NCHW_DIVISOR))
    blocks: tl.constexpr = (BINS + bin_block - 1) // bin_block
    bins = tl.program_id(0) % blocks * bin_block + tl.arange(0, bin_block)
    channel = tl.program_id(1) * channel_block + tl.arange(0, channel_block)
    return tl.program_id(0) // blocks, bins[None, :], channel[:, None]


@triton.jit
def bin_pointers(
    result: tl.tensor,
    roi: tl.tensor,
    bins: tl.tensor,
    channel: tl.tensor,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """Into a dense [K, CHANNELS, BINS] result. Within a RoI offsets are 32-bit where they can be, which is cheaper."""
    if BINS * CHANNELS >= 2**31:
        bins = bins.to(tl.int64)
        channel = channel.to(tl.int64)
    within = bins * CHANNELS + channel if CHANNELS_LAST else channel * BINS + bins
    return result + roi.to(tl.int64) * (BINS * CHANNELS) + within


@triton.jit
def load_roi(
    boxes: tl.tensor,
    counts: tl.tensor,
    roi: tl.tensor,
    mask: tl.tensor,
    images: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
) -> tl.tuple:
    """Whether the RoI is usable, its image, and its box. Both are zeros for one that is not.

    `rows` and `columns` are the last two sizes of `boxes`. One binary serves both forms, as a list may become either.
    """
    row = boxes + roi.to(tl.int64) * columns
    box = load_box(row + (columns - 4), mask)
    if columns == 4:
        image = roi // rows
        if counts is not None:
            mask &= roi % rows < tl.load(counts + image, mask, 0)
    else:
        image_index = tl.load(row, mask, -1.0)
        mask = (image_index >= 0) & (image_index < images)
        image = image_index.to(tl.int32)
    for side in tl.static_range(4):
        mask &= tl.abs(box[side]) < float("inf")
    return mask, tl.where(mask, image, 0), [tl.where(mask, side, 0.0) for side in box]


@triton.jit
def choose_level(box: tl.tuple, rule: tl.tuple, LEVELS: tl.constexpr) -> tl.tensor:
    """floor(canonical level + log2(sqrt(area) / canonical scale)), counted from the finest; -1 for a negative area."""
    if LEVELS == 1:
        level = tl.zeros(box[0].shape, tl.int32)
    else:
        size = tl.div_rn(tl.sqrt_rn(area(box)), rule.canonical_scale)
        ideal = tl.floor(rule.canonical_level + tl.log2(size) + 1e-6)
        level = tl.where(area(box) >= 0, clamp(ideal, rule.finest, rule.coarsest) - rule.finest, -1.0).to(tl.int32)
    return level


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Unlike `tl.clamp`, this takes integers too. It makes a NaN `low`."""
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """Rounds halves away from zero."""
    size = tl.minimum(tl.abs(x), MAX_COORDINATE)
    size = tl.floor(size) + tl.where(size - tl.floor(size) >= 0.5, 1.0, 0.0)
    return tl.where(x < 0, -size, size).to(tl.int32)


@triton.jit
def bin_span(low: tl.tensor, high: tl.tensor, scale: tl.tensor, BINS: tl.constexpr, KIND: tl.constexpr) -> Span:
    """The bins between two edges of a box. KIND is "pool", "align" or "aligned"."""
    if KIND == "pool":
        first = _nearest(low * scale)
        start = first.to(tl.float32)
        extent = tl.maximum(_nearest(high * scale) - first + 1, 1).to(tl.float32)
    elif KIND == "aligned":
        start = low * scale - 0.5
        extent = (high * scale - 0.5) - start
    else:
        start = low * scale
        extent = tl.maximum(high * scale - start, 1.0)
    return Span(start, tl.div_rn(extent, tl.full(extent.shape, BINS, tl.float32)))


@triton.jit
def from_bin(span: Span, index: tl.tensor) -> Span:
    """The same bins, from number `index` on."""
    return Span(span.start + index * span.bin_size, span.bin_size)
