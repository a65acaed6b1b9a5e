"""Task-aligned assignment. A pair's score is p^alpha * u^beta, for its class's probability p and its overlap u."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import load_rows
from tridet_kernels.dense.assigners.conflicts import (
    LOCATIONS,
    SCAN_CONFIGS,
    RuleInputs,
    Scratch,
    claim,
    contend,
    load_ground_truth,
    overlap_with,
    store_assignment,
    winners,
)
from tridet_kernels.dense.assigners.ranking import (
    empty_slots,
    is_filled,
    keep_best,
    key_index,
    key_score,
    rank_key,
    slots_for,
)
from tridet_kernels.dense.assigners.reach import extent_of, inside_margin, reaches
from tridet_kernels.dense.assigners.windows import points_at, whole_level, window_locations, window_over
from tridet_kernels.dense.focal_math import sigmoids
from tridet_kernels.dense.locations import block_locations, first_channel, is_channels_last, is_inside
from tridet_kernels.dense.targets import BACKGROUND
from tridet_kernels.runtime.launch import Results, kernel, warps


class Powers(NamedTuple):
    alpha: float
    beta: float


@triton.jit
def _score(
    logits: tl.tuple,
    at: tl.tuple,
    label: tl.tensor,
    overlap: tl.tensor,
    classes: tl.tensor,
    powers: tl.tuple,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    first, step = first_channel(logits, at, classes, CHANNELS_LAST)
    _, _, minus_log_p, _ = sigmoids(tl.load(first + label * step, overlap > 0, 0.0).to(tl.float32))
    score = tl.exp(powers.beta * tl.log(overlap) - powers.alpha * minus_log_p)
    return tl.where(score > 0, score, 0.0)


@triton.jit
def _overlap(
    scratch: tl.tuple, at: tl.tuple, box: tl.tuple, extent: tl.tuple, mask: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """A slender box takes plain IoU, since CIoU's aspect term would leave it no positive overlap."""
    overlap = overlap_with(scratch, at, box, mask, KIND)
    if KIND == "ciou":
        overlap = tl.where(extent.slender, overlap_with(scratch, at, box, mask, "iou"), overlap)
    return overlap


@triton.jit
def _grown(start: tl.tensor, end: tl.tensor, below: tl.tensor, to: tl.tensor) -> tl.tuple:
    small = end - start < below
    centre = (start + end) * 0.5
    return tl.where(small, centre - to * 0.5, start), tl.where(small, centre + to * 0.5, end)


@kernel(*SCAN_CONFIGS, in_place=("scratch",), exact=True)
def task_aligned_kernel(
    logits: tl.tuple,  # per level [B, classes, H, W], or flat
    scratch: tl.tuple,
    rows: tl.tuple,
    pyramid: tl.tuple,
    reach: tl.tuple,
    images: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    top_k: tl.int32,
    powers: tl.tuple,
    margin: tl.tensor,
    grow_below: tl.tensor,
    grow_to: tl.tensor,
    OVERLAP: tl.constexpr,
    RANK_OUTSIDE: tl.constexpr,
    RIVALS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Claim those of the `top_k` locations by score that are inside the box. Its priority is the overlap."""
    truth = load_ground_truth(rows, images, classes)
    if truth.usable:
        x1, x2 = _grown(truth.box[0], truth.box[2], grow_below, grow_to)
        y1, y2 = _grown(truth.box[1], truth.box[3], grow_below, grow_to)
        grown = x1, y1, x2, y2
        extent = extent_of(truth.box, pyramid, reach)
        best = empty_slots(top_k, SLOTS)
        for number in range(len(pyramid.heights)):
            level = tl.cast(number, tl.int32)
            if RANK_OUTSIDE or RIVALS == "all":
                window = whole_level(pyramid, level)
            else:
                window = window_over(pyramid, level, grown)
            for start in range(0, window.cells, BLOCK):
                at = window_locations(pyramid, length, truth.image, window, start, BLOCK)
                inside = is_inside(grown, at, inside_margin(extent, at, margin))
                in_reach = at.exists & reaches(truth.box, at, extent, reach)
                overlap = _overlap(scratch, at, truth.box, extent, in_reach, OVERLAP)
                score = _score(logits, at, truth.label, overlap, classes, powers, CHANNELS_LAST)
                if RIVALS != "claimants":
                    is_rival = overlap > 0 if RIVALS == "all" else inside & (overlap > 0)
                    contend(scratch, at.position, truth, overlap, is_rival)
                ranked = score > 0 if RANK_OUTSIDE else inside & (score > 0)
                best = keep_best(best, rank_key(score, at.location, ranked))

        points = points_at(pyramid, length, truth.image, key_index(best))
        claimed = is_filled(best) & is_inside(grown, points, inside_margin(extent, points, margin))
        claim(scratch, points.position, truth, claimed)
        if RIVALS == "claimants":
            overlaps = _overlap(scratch, points, truth.box, extent, claimed, OVERLAP)
            contend(scratch, points.position, truth, overlaps, claimed)


@triton.jit
def _winning_pairs(
    logits: tl.tuple,
    scratch: tl.tuple,
    rows: tl.tuple,
    pyramid: tl.tuple,
    reach: tl.tuple,
    at: tl.tuple,
    classes: tl.tensor,
    powers: tl.tuple,
    OVERLAP: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tuple:
    """Each location's winner, that box's row, and their overlap and score."""
    winner, row = winners(scratch, rows, at)
    box = load_rows(rows.boxes, row, winner >= 0)
    overlap = _overlap(scratch, at, box, extent_of(box, pyramid, reach), winner >= 0, OVERLAP)
    label = tl.load(rows.labels + row, winner >= 0, 0)
    return winner, row, overlap, _score(logits, at, label, overlap, classes, powers, CHANNELS_LAST)


@kernel(*warps(4, 8), exact=True)
def aligned_maxima_kernel(
    logits: tl.tuple,
    scratch: tl.tuple,
    maxima: tl.tensor,  # [T, 2], zeros
    rows: tl.tuple,
    pyramid: tl.tuple,
    reach: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    powers: tl.tuple,
    OVERLAP: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    """maxima[box] = the keys of the highest score and of the highest overlap among the locations that it won."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    winner, row, overlap, score = _winning_pairs(
        logits, scratch, rows, pyramid, reach, at, classes, powers, OVERLAP, CHANNELS_LAST
    )
    won = winner >= 0
    tl.atomic_max(maxima + row * 2, rank_key(score, at.location, won), won, sem="relaxed")
    tl.atomic_max(maxima + row * 2 + 1, rank_key(overlap, at.location, won), won, sem="relaxed")


@kernel(*warps(4, 8), exact=True)
def aligned_settle_kernel(
    logits: tl.tuple,
    scratch: tl.tuple,
    maxima: tl.tensor,  # [T, 2]
    out: tl.tuple,  # an `Assignment`
    rows: tl.tuple,
    pyramid: tl.tuple,
    reach: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    powers: tl.tuple,
    eps: tl.tensor,
    OVERLAP: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    ONE_TO_ONE: tl.constexpr,
) -> None:
    """quality = score * the box's highest overlap / (its highest score + eps)."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    winner, row, overlap, score = _winning_pairs(
        logits, scratch, rows, pyramid, reach, at, classes, powers, OVERLAP, CHANNELS_LAST
    )
    best = tl.load(maxima + row * 2, winner >= 0, 0)
    if ONE_TO_ONE:
        winner = tl.where(key_index(best) == at.location, winner, BACKGROUND)
    else:
        overlap = key_score(tl.load(maxima + row * 2 + 1, winner >= 0, 0))
    store_assignment(out, scratch, rows, at, winner, score * overlap / (key_score(best) + eps))


def assign(
    out: Results,
    scratch: Scratch,
    inputs: RuleInputs,
    *,
    top_k: int,
    alpha: float,
    beta: float,
    eps: float,
    overlap: str,
    margin: float,
    rank_outside: bool,
    rivals: str,
    grow_below: float,
    grow_to: float,
    one_to_one: bool,
) -> None:
    logits = inputs.logits
    scoring = {
        "powers": Powers(float(alpha), float(beta)),
        "OVERLAP": overlap,
        "CHANNELS_LAST": is_channels_last(logits),
    }
    grid, arguments = inputs.by_box()
    task_aligned_kernel[grid](
        logits,
        scratch,
        top_k=top_k,
        margin=float(margin),
        grow_below=float(grow_below),
        grow_to=float(grow_to),
        RANK_OUTSIDE=rank_outside,
        RIVALS=rivals,
        SLOTS=slots_for(top_k),
        **scoring,
        **arguments,
    )
    maxima = scratch.priorities.new_zeros((inputs.rows.labels.shape[0], 2))
    grid, arguments = inputs.by_location()
    arguments |= scoring | {"classes": logits[0].shape[1], "reach": inputs.reach}
    aligned_maxima_kernel[grid](logits, scratch, maxima, **arguments)
    aligned_settle_kernel[grid](logits, scratch, maxima, out, eps=float(eps), ONE_TO_ONE=one_to_one, **arguments)
