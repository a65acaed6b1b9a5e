"""FCOS target assignment. A program takes a block of one level's locations in one image, and loops over its boxes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_rows, load_box
from tridet_kernels.dense.locations import (
    block_locations,
    centerness,
    is_central,
    is_inside,
    plan_locations,
    side_distances,
)
from tridet_kernels.dense.targets import BACKGROUND, IGNORED, box_count
from tridet_kernels.primitives.levels import floats, pick
from tridet_kernels.runtime.launch import Results, kernel, warps

LOCATIONS = tl.constexpr(256)  # per program
BOXES = tl.constexpr(128)  # screened at once


class Ranges(NamedTuple):
    """The fields of `Level` that say which boxes it takes, each for all levels."""

    radii: tuple[float, ...]
    lowers: tuple[float, ...]
    uppers: tuple[float, ...]


@functools.lru_cache(256)
def ranges_of(levels: tuple[Any, ...]) -> Ranges:
    return Ranges(
        radii=floats(level.radius for level in levels),
        lowers=floats(level.lower for level in levels),
        uppers=floats(level.upper for level in levels),
    )


@triton.jit
def _candidate_rows(
    boxes: tl.tensor,
    labels: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    at: tl.tuple,
    lower: tl.tensor,
    upper: tl.tensor,
) -> tl.tensor:
    """The next rows, with `count` in place of those that miss the block, or are objects of another level's size."""
    row = start + tl.arange(0, BOXES)
    x1, y1, x2, y2 = load_box(boxes + row * 4, row < count)
    is_region = tl.load(labels + row, row < count, 0) == IGNORED
    longest = tl.maximum(x2 - x1, y2 - y1)  # the largest distance from inside is between half of this and all of it
    in_range = (longest >= lower) & (longest * 0.5 <= upper)
    overlaps = (y1 < tl.max(at.y)) & (y2 > tl.min(at.y))
    return tl.where((row < count) & overlaps & (is_region | in_range), row, count)


@triton.jit
def choose_boxes(
    boxes: tl.tensor, labels: tl.tensor, count: tl.tensor, at: tl.tuple, ranges: tl.tuple, CLOSED: tl.constexpr
) -> tl.tuple:
    """Each location's box, `BACKGROUND` or `IGNORED`; how many boxes claim it; and whether their classes differ."""
    radius = pick(ranges.radii, at.level)
    lower = pick(ranges.lowers, at.level)
    upper = pick(ranges.uppers, at.level)
    chosen = tl.full(at.x.shape, BACKGROUND, tl.int32)
    smallest = tl.full(at.x.shape, float("inf"), tl.float64)
    claims = tl.zeros(at.x.shape, tl.int32)
    last_label = tl.zeros(at.x.shape, tl.int64)
    contested = claims > 0
    for start in range(0, count, BOXES):
        candidates = _candidate_rows(boxes, labels, start, count, at, lower, upper)
        index = tl.min(candidates)
        while index < count:
            box = load_box(boxes + index * 4, index < count)
            label = tl.load(labels + index)
            inside = is_inside(box, at, 0.0)
            left, top, right, bottom = side_distances(box, at)
            size = tl.maximum(tl.maximum(left, right), tl.maximum(top, bottom))
            in_range = (size >= lower) & (size <= upper) if CLOSED else (size > lower) & (size < upper)
            claimed = inside & in_range & is_central(box, at, radius) & (label != IGNORED)
            chosen = tl.where(inside & (label == IGNORED) & (chosen < 0), IGNORED, chosen)
            # In float32, areas above 2^24 that differ would tie.
            area = (box[2].to(tl.float64) - box[0].to(tl.float64)) * (box[3].to(tl.float64) - box[1].to(tl.float64))
            better = claimed & (area < smallest)
            chosen = tl.where(better, index, chosen)
            smallest = tl.where(better, area, smallest)
            contested |= claimed & (claims > 0) & (label != last_label)
            claims += claimed.to(tl.int32)
            last_label = tl.where(claimed, label, last_label)
            index = tl.min(tl.where(candidates > index, candidates, count))
    return tl.where(at.exists, chosen, BACKGROUND), claims, contested


@kernel(*warps(4, 8), exact=True)
def fcos_assign_kernel(
    boxes: tl.tensor,  # [B, rows, 4]
    labels: tl.tensor,  # [B, rows]
    counts: tl.tensor,  # [B]
    out: tl.tuple,  # an `FCOSAssignment`
    pyramid: tl.tuple,
    ranges: tl.tuple,
    rows: tl.int32,
    blocks: tl.int32,
    length: tl.int32,
    CLOSED: tl.constexpr,
) -> None:
    """A location takes the smallest box that it is inside, near the centre of, and on the level for."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    boxes += at.image * rows * 4
    labels += at.image * rows
    chosen, claims, contested = choose_boxes(boxes, labels, box_count(counts, at.image, rows), at, ranges, CLOSED)
    positive = chosen >= 0
    distances = side_distances(load_box(boxes + chosen * 4, positive), at)
    sides = at.position[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(out.box_index + at.position, chosen, at.exists)
    tl.store(out.labels + at.position, tl.load(labels + chosen, positive, chosen), at.exists)
    tl.store(out.distances + sides, tl.where(positive[:, None], as_rows(distances), 0.0), at.exists[:, None])
    tl.store(out.centerness + at.position, tl.where(positive, centerness(distances), 0.0), at.exists)
    tl.store(out.claims + at.position, claims, at.exists)
    tl.store(out.contested + at.position, contested, at.exists)


def fcos_assign(
    out: Results,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    counts: torch.Tensor,
    *,
    levels: tuple[Any, ...],
    closed: bool,
) -> None:
    pyramid, blocks, length = plan_locations(levels, LOCATIONS.value)
    images, rows = labels.shape
    fcos_assign_kernel[(images * blocks,)](
        boxes, labels, counts, out, pyramid, ranges_of(levels), rows, blocks, length, CLOSED=closed
    )
