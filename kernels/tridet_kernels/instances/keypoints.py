"""Decoding keypoints. A program searches one heatmap, resized to its box a tile at a time, and never stores it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import load_box
from tridet_kernels.runtime.launch import Results, kernel, warps

ROWS = tl.constexpr(16)  # of a tile
COLUMNS = tl.constexpr(32)
LONGEST_SIDE = tl.constexpr(2.0**14)
NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def _cubic_taps(pixel: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The first of the four cells that a pixel reads along one axis, and their weights."""
    source = scale * (pixel.to(tl.float32) + 0.5) - 0.5
    below = tl.floor(source)
    t = source - below
    weights = _outer_weight(t + 1), _inner_weight(t), _inner_weight(1 - t), _outer_weight(2 - t)
    return below.to(tl.int32) - 1, weights


@triton.jit
def _inner_weight(distance: tl.tensor) -> tl.tensor:
    """Keys' cubic convolution, with PyTorch's a = -0.75, at a distance of up to 1 cell."""
    return (1.25 * distance - 2.25) * distance * distance + 1


@triton.jit
def _outer_weight(distance: tl.tensor) -> tl.tensor:
    """Likewise from 1 to 2 cells."""
    return ((-0.75 * distance + 3.75) * distance - 6) * distance + 3


@triton.jit
def _clamped(cell: tl.tensor, cells: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(cell, 0), cells - 1)


@kernel(*warps(4, 8), exact=True)
def keypoints_kernel(
    heatmaps: tl.tensor,  # [N, per_box, map_height, map_width]
    boxes: tl.tensor,  # [N, 4]
    out: tl.tuple,  # `Keypoints`
    per_box: tl.int32,
    map_height: tl.int32,
    map_width: tl.int32,
) -> None:
    """The first pixel at which the resized heatmap is highest. As in `argmax`, NaN is the highest of all."""
    index = tl.program_id(0).to(tl.int64)
    heatmap = heatmaps + index * map_height * map_width
    box = load_box(boxes + index // per_box * 4, True)
    usable = (tl.abs(box[2] - box[0]) <= LONGEST_SIDE) & (tl.abs(box[3] - box[1]) <= LONGEST_SIDE)
    box_width = tl.where(usable, tl.maximum(box[2] - box[0], 1.0), 1.0)
    box_height = tl.where(usable, tl.maximum(box[3] - box[1], 1.0), 1.0)
    width = tl.ceil(box_width).to(tl.int32)
    height = tl.ceil(box_height).to(tl.int32)
    scale_x = tl.div_rn(map_width.to(tl.float32), tl.ceil(box_width))
    scale_y = tl.div_rn(map_height.to(tl.float32), tl.ceil(box_height))

    best = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    best_pixel = tl.full((ROWS, COLUMNS), NOWHERE, tl.int32)
    first_nan = tl.full((ROWS, COLUMNS), NOWHERE, tl.int32)
    for left in range(0, width, COLUMNS):
        x = left + tl.arange(0, COLUMNS)[None, :]
        column, across = _cubic_taps(x, scale_x)
        for top in range(0, height, ROWS):
            y = top + tl.arange(0, ROWS)[:, None]
            row, down = _cubic_taps(y, scale_y)
            value = tl.zeros((ROWS, COLUMNS), tl.float32)
            for i in tl.static_range(4):
                cells = heatmap + _clamped(row + i, map_height) * map_width
                along_row = tl.zeros((ROWS, COLUMNS), tl.float32)
                for j in tl.static_range(4):
                    cell = tl.load(cells + _clamped(column + j, map_width)).to(tl.float32)
                    along_row = tl.fma(cell, tl.broadcast_to(across[j], (ROWS, COLUMNS)), along_row)
                value += along_row * down[i]
            exists = (x < width) & (y < height)
            pixel = y * width + x
            better = exists & ((value > best) | ((value == best) & (pixel < best_pixel)))
            best = tl.where(better, value, best)
            best_pixel = tl.where(better, pixel, best_pixel)
            first_nan = tl.where(exists & (value != value), tl.minimum(first_nan, pixel), first_nan)

    score = tl.max(best)
    nan_pixel = tl.min(first_nan)
    peak = tl.where(nan_pixel < NOWHERE, nan_pixel, tl.min(tl.where(best == score, best_pixel, NOWHERE)))
    peak_x = ((peak % width).to(tl.float32) + 0.5) * tl.div_rn(box_width, tl.ceil(box_width)) + box[0]
    peak_y = ((peak // width).to(tl.float32) + 0.5) * tl.div_rn(box_height, tl.ceil(box_height)) + box[1]
    tl.store(out.keypoints + index * 3, tl.where(usable, peak_x, float("nan")))
    tl.store(out.keypoints + index * 3 + 1, tl.where(usable, peak_y, float("nan")))
    tl.store(out.keypoints + index * 3 + 2, 1.0)
    tl.store(out.scores + index, tl.where(usable & (nan_pixel == NOWHERE), score, float("nan")))


def heatmaps_to_keypoints(out: Results, heatmaps: torch.Tensor, boxes: torch.Tensor) -> None:
    count, per_box, height, width = heatmaps.shape
    keypoints_kernel[(count * per_box,)](heatmaps, boxes, out, per_box, height, width)
