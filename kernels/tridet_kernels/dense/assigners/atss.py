"""Adaptive training sample selection."""

from __future__ import annotations

import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import exact_iou
from tridet_kernels.dense.assigners.conflicts import RuleInputs, Scratch, claim, contend, load_ground_truth, settle
from tridet_kernels.dense.assigners.ranking import empty_slots, is_filled, keep_best, key_index, rank_key, slots_for
from tridet_kernels.dense.assigners.reach import extent_of, inside_margin, reaches
from tridet_kernels.dense.assigners.windows import points_at, window_locations, window_near
from tridet_kernels.dense.locations import from_centre, is_inside
from tridet_kernels.runtime.launch import Results, kernel, warps

BLOCK = tl.constexpr(128)  # cells per step: all that the usual 9 candidates can lie in


@kernel(*warps(1, 4), in_place=("scratch",), exact=True)
def atss_kernel(
    scratch: tl.tuple,
    rows: tl.tuple,
    pyramid: tl.tuple,
    reach: tl.tuple,
    images: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    top_k: tl.int32,
    anchor_side: tl.tensor,
    margin: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Of each level's `top_k` nearest locations, claim those inside whose anchor's IoU is at least mean + deviation."""
    truth = load_ground_truth(rows, images, classes)
    if truth.usable:
        level_of_row = tl.arange(0, triton.next_power_of_2(len(pyramid.heights)))[:, None]
        candidates = tl.zeros((level_of_row.shape[0], SLOTS), tl.int64)
        for number in range(len(pyramid.heights)):
            level = tl.cast(number, tl.int32)
            window = window_near(pyramid, level, truth.box, top_k + 2)  # one cell more each way, for ties
            nearest = empty_slots(top_k, SLOTS)
            for start in range(0, window.cells, BLOCK):
                at = window_locations(pyramid, length, truth.image, window, start, BLOCK)
                x, y = from_centre(truth.box, at)
                nearest = keep_best(nearest, rank_key(-(x * x + y * y), at.location, at.exists))
            candidates = tl.where(level_of_row == level, nearest[None, :], candidates)

        filled = is_filled(candidates)
        points = points_at(pyramid, length, truth.image, key_index(candidates))
        half = 0.5 * anchor_side * points.unit
        anchors = points.x - half, points.y - half, points.x + half, points.y + half
        iou = tl.where(filled, exact_iou(anchors, truth.box), 0.0)
        # Counted from the highest, so that equal IoUs reach their own mean exactly.
        shifted = tl.where(filled, iou - tl.max(iou), 0.0)
        count = tl.sum(filled.to(tl.float32))
        mean = tl.sum(shifted) / count
        variance = tl.sum(tl.where(filled, (shifted - mean) * (shifted - mean), 0.0)) / tl.maximum(count - 1, 1.0)
        extent = extent_of(truth.box, pyramid, reach)
        inside = is_inside(truth.box, points, inside_margin(extent, points, margin))
        eligible = filled & inside & reaches(truth.box, points, extent, reach)
        claimed = eligible & (shifted >= mean + tl.sqrt(variance))
        # A long box's best anchors may all be on levels that do not span it.
        is_stranded = extent.long & (tl.max(claimed.to(tl.int32)) == 0)
        claimed = tl.where(is_stranded, eligible, claimed)
        claim(scratch, points.position, truth, claimed)
        contend(scratch, points.position, truth, iou, claimed)


def assign(
    out: Results, scratch: Scratch, inputs: RuleInputs, *, top_k: int, anchor_side: float, margin: float, quality: str
) -> None:
    grid, arguments = inputs.by_box()
    atss_kernel[grid](
        scratch,
        top_k=top_k,
        anchor_side=float(anchor_side),
        margin=float(margin),
        SLOTS=slots_for(top_k),
        **arguments,
    )
    settle(out, scratch, inputs, quality)
