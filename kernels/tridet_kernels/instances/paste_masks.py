"""Pasting masks. A program writes a run of one mask's pixels, which for most runs are all zeros."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import load_box
from tridet_kernels.runtime.launch import cdiv, kernel, warps

RUN = tl.constexpr(8192)  # pixels per program
STEP = tl.constexpr(1024)  # of those, at a time
FARTHEST = tl.constexpr(2.0**29)


@triton.jit
def _grown_edges(low: tl.tensor, high: tl.tensor, growth: tl.tensor) -> tl.tuple:
    """A box's first and last pixel along one axis. A bad box has none."""
    centre = (high + low) * 0.5
    half = (high - low) * 0.5 * growth
    usable = (tl.abs(centre - half) <= FARTHEST) & (tl.abs(centre + half) <= FARTHEST)
    return tl.where(usable, centre - half, 0.0).to(tl.int32), tl.where(usable, centre + half, -1.0).to(tl.int32)


@triton.jit
def _source(target: tl.tensor, scale: tl.tensor, padded_size: tl.tensor, padding: tl.tensor) -> tl.tuple:
    """The lower of the two mask cells that a pixel reads, counted without the padding, and the upper one's weight."""
    source = tl.minimum(tl.maximum((target.to(tl.float32) + 0.5) * scale - 0.5, 0.0), padded_size - 1)
    below = source.to(tl.int32)
    return below - padding, source - below


@triton.jit
def _along_row(
    mask: tl.tensor, row: tl.tensor, column: tl.tensor, weight: tl.tensor, read: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    read &= (row >= 0) & (row < shape[0])
    left = tl.load(mask + row * shape[1] + column, read & (column >= 0) & (column < shape[1]), 0.0).to(tl.float32)
    right = tl.load(mask + row * shape[1] + column + 1, read & (column >= -1) & (column + 1 < shape[1]), 0.0)
    return left + weight * (right.to(tl.float32) - left)


@kernel(*warps(4, 8), exact=True)
def paste_masks_kernel(
    masks: tl.tensor,  # [N, mask_height, mask_width]
    boxes: tl.tensor,  # [N, 4]
    planes: tl.tensor,  # [N, 3]: start, height and width
    pasted: tl.tensor,
    mask_height: tl.int32,
    mask_width: tl.int32,
    padding: tl.int32,
    runs: tl.int32,  # per mask
    growth: tl.tensor,
) -> None:
    """Inside its grown box, a plane is the padded mask resized bilinearly. Elsewhere it is 0."""
    index = (tl.program_id(0) // runs).to(tl.int64)
    first = tl.program_id(0) % runs * RUN
    pasted += tl.load(planes + index * 3)
    width = tl.load(planes + index * 3 + 2).to(tl.int32)
    end = tl.minimum(first + RUN, tl.load(planes + index * 3 + 1).to(tl.int32) * width)
    box = load_box(boxes + index * 4, True)
    x1, x2 = _grown_edges(box[0], box[2], growth)
    y1, y2 = _grown_edges(box[1], box[3], growth)

    if (first // width > y2) | ((end - 1) // width < y1):
        for start in range(first, end, STEP):
            pixel = start + tl.arange(0, STEP)
            tl.store(pasted + pixel, 0.0, pixel < end)
    else:
        mask = masks + index * mask_height * mask_width
        padded_height = (mask_height + 2 * padding).to(tl.float32)
        padded_width = (mask_width + 2 * padding).to(tl.float32)
        scale_y = tl.div_rn(padded_height, tl.maximum(y2 - y1 + 1, 1).to(tl.float32))
        scale_x = tl.div_rn(padded_width, tl.maximum(x2 - x1 + 1, 1).to(tl.float32))
        for start in range(first, end, STEP):
            pixel = start + tl.arange(0, STEP)
            y = pixel // width
            x = pixel - y * width
            inside = (x >= x1) & (x <= x2) & (y >= y1) & (y <= y2)
            row, down = _source(y - y1, scale_y, padded_height, padding)
            column, across = _source(x - x1, scale_x, padded_width, padding)
            upper = _along_row(mask, row, column, across, inside, (mask_height, mask_width))
            lower = _along_row(mask, row + 1, column, across, inside, (mask_height, mask_width))
            tl.store(pasted + pixel, upper + down * (lower - upper), pixel < end)


def paste_masks(
    out: torch.Tensor,
    masks: torch.Tensor,
    boxes: torch.Tensor,
    planes: torch.Tensor,
    *,
    padding: int,
    largest: int,
    **_: object,
) -> None:
    count, height, width = masks.shape
    runs = cdiv(largest, RUN.value)
    growth = (width + 2 * padding) / width
    paste_masks_kernel[(count * runs,)](masks, boxes, planes, out, height, width, padding, runs, growth)
