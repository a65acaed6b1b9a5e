"""NMS on a head that has decoded its own boxes: rank the scores, select the best, suppress, and gather the rows.

A rank's index is location * CLASSES + class. Suppression stops at the last candidate, or once enough boxes are kept.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_rows
from tridet_kernels.detections.nms import nms_few_kernel
from tridet_kernels.detections.suppression import Inputs, Kept
from tridet_kernels.primitives.ordering import mirror_negatives, sort_key
from tridet_kernels.primitives.selection import NOTHING, make_rank, rank_index, rank_key, select
from tridet_kernels.runtime.launch import Results, cdiv, kernel

LOCATIONS = tl.constexpr(128)  # per program
STEP = tl.constexpr(16)  # channels at once
SLOTS = tl.constexpr(256)  # candidates per program
ROWS = tl.constexpr(64)  # detections per program
MOST_RANKS = 2**26  # at once: with more, as for LVIS's classes, the images take turns, to bound memory


@kernel()
def flat_ranks_kernel(
    outputs: tl.tensor,  # [B, CHANNELS, L]
    allowed: tl.tensor,  # [CLASSES], or None
    ranks: tl.tensor,  # [images, CLASSES, L] if MULTI_LABEL, else [images, L]
    threshold: tl.tensor,
    first_image: tl.int32,
    length: tl.int32,
    CHANNELS: tl.constexpr,
    CLASSES: tl.constexpr,
    MULTI_LABEL: tl.constexpr,
) -> None:
    """ranks = those of every class of a location, or of its best one. What fails the threshold gets NOTHING."""
    blocks = tl.cdiv(length, LOCATIONS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    location = tl.program_id(0) % blocks * LOCATIONS + tl.arange(0, LOCATIONS)[None, :]
    exists = location < length
    scores = outputs + ((first_image + image) * CHANNELS + 4) * length + location
    least = tl.full((1, 1), threshold, tl.float32).to(outputs.dtype.element_ty).to(tl.float32)
    best = tl.full((STEP, LOCATIONS), NOTHING, tl.int64)
    nans = tl.zeros((STEP, LOCATIONS), tl.int32)
    for start in range(0, CLASSES, STEP):
        label = start + tl.arange(0, STEP)[:, None]
        score = tl.load(scores + label * length, exists & (label < CLASSES), -float("inf")).to(tl.float32)
        best = tl.maximum(best, make_rank(sort_key(score), location * CLASSES + label, score > least))
        nans += (score != score).to(tl.int32)
    usable = exists & (tl.sum(nans, 0, keep_dims=True) == 0)
    if MULTI_LABEL:
        for start in range(0, CLASSES, STEP):
            label = start + tl.arange(0, STEP)[:, None]
            score = tl.load(scores + label * length, usable & (label < CLASSES), -float("inf")).to(tl.float32)
            passes = score > least
            if allowed is not None:
                passes &= tl.load(allowed + label, label < CLASSES, 0) != 0
            rank = make_rank(sort_key(score), location * CLASSES + label, passes)
            tl.store(ranks + (image * CLASSES + label) * length + location, rank, exists & (label < CLASSES))
    else:
        top = tl.max(best, 0, keep_dims=True)
        if allowed is not None:
            usable &= tl.load(allowed + rank_index(top) % CLASSES) != 0
        tl.store(ranks + image * length + location, tl.where(usable, top, NOTHING), exists)


@triton.jit
def _candidates(outputs: tl.tensor, rank: tl.tensor, length: tl.tensor, CLASSES: tl.constexpr) -> tl.tuple:
    """For ranks of the image at `outputs`: their locations, boxes, scores and classes. NOTHING gives zeros."""
    valid = rank != NOTHING
    index = tl.where(valid, rank_index(rank), 0)
    location = index // CLASSES
    x = tl.load(outputs + location, valid, 0.0).to(tl.float32)
    y = tl.load(outputs + length + location, valid, 0.0).to(tl.float32)
    half_width = 0.5 * tl.load(outputs + 2 * length + location, valid, 0.0).to(tl.float32)
    half_height = 0.5 * tl.load(outputs + 3 * length + location, valid, 0.0).to(tl.float32)
    boxes = as_rows((x - half_width, y - half_height, x + half_width, y + half_height))
    score = tl.where(valid, mirror_negatives(rank_key(rank)).to(tl.float32, bitcast=True), 0.0)
    return location, boxes.to(outputs.dtype.element_ty).to(tl.float32), score, (index % CLASSES).to(tl.float32)


@kernel(exact=True)
def flat_candidates_kernel(
    outputs: tl.tensor,
    ranks: tl.tensor,  # [B, slots], sorted
    out: tl.tuple,  # `Inputs` of [B, slots]
    class_offset: tl.tensor,
    length: tl.int32,
    slots: tl.int32,
    CHANNELS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """out[slot] = the score of ranks[slot], and its box moved by class * class_offset."""
    blocks = tl.cdiv(slots, SLOTS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    slot = tl.program_id(0) % blocks * SLOTS + tl.arange(0, SLOTS)
    place = image * slots + slot
    rank = tl.load(ranks + place, slot < slots, NOTHING)
    _, boxes, score, label = _candidates(outputs + image * CHANNELS * length, rank, length, CLASSES)
    moved = boxes + (label * class_offset)[:, None]
    tl.store(out.boxes + place[:, None] * 4 + tl.arange(0, 4)[None, :], moved, (slot < slots)[:, None])
    tl.store(out.scores + place, score, slot < slots)
    tl.store(out.order + place, make_rank(tl.zeros_like(slot), slot, rank != NOTHING), slot < slots)


@kernel(exact=True)
def flat_rows_kernel(
    outputs: tl.tensor,
    ranks: tl.tensor,  # [B, slots]
    kept_slots: tl.tensor,  # [B, limit]; -1 for padding
    out: tl.tuple,  # `FlatDetections`
    length: tl.int32,
    slots: tl.int32,
    limit: tl.int32,
    CHANNELS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """out.rows[n] = the box, score, class and extras of ranks[kept_slots[n]]."""
    EXTRAS: tl.constexpr = CHANNELS - 4 - CLASSES
    blocks = tl.cdiv(limit, ROWS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    row = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    exists = row < limit
    slot = tl.load(kept_slots + image * limit + row, exists, -1)
    rank = tl.load(ranks + image * slots + slot, slot >= 0, NOTHING)
    outputs += image * CHANNELS * length
    location, boxes, score, label = _candidates(outputs, rank, length, CLASSES)
    rows = out.rows + (image * limit + row) * (6 + EXTRAS)
    tl.store(rows[:, None] + tl.arange(0, 4)[None, :], boxes, exists[:, None])
    tl.store(rows + 4, score, exists)
    tl.store(rows + 5, label, exists)
    tl.store(out.locations + image * limit + row, tl.where(slot >= 0, location, -1), exists)
    for start in range(0, EXTRAS, STEP):
        extra = start + tl.arange(0, STEP)[None, :]
        source = outputs + (4 + CLASSES + extra).to(tl.int64) * length + location[:, None]
        values = tl.load(source, (slot >= 0)[:, None] & (extra < EXTRAS), 0.0)
        tl.store(rows[:, None] + 6 + extra, values.to(tl.float32), exists[:, None] & (extra < EXTRAS))


def _best_ranks(
    outputs: torch.Tensor, allowed: torch.Tensor | None, classes: int, threshold: float, multi_label: bool, slots: int
) -> torch.Tensor:
    """[B, slots]: the ranks of each image's candidates, best first, and then NOTHING."""
    images, channels, length = outputs.shape
    per_image = length * classes if multi_label else length
    at_once = max(1, MOST_RANKS // per_image)
    best = []
    for first in range(0, images, at_once):
        count = min(at_once, images - first)
        ranks = outputs.new_empty((count, per_image), dtype=torch.int64)
        flat_ranks_kernel[(count * cdiv(length, LOCATIONS.value),)](
            outputs, allowed, ranks, threshold, first, length, channels, classes, multi_label
        )
        best.append(select(ranks, count, [per_image], slots))
    return best[0] if len(best) == 1 else torch.cat(best)


def flat_nms(
    out: Results,
    outputs: torch.Tensor,
    allowed: torch.Tensor | None,
    *,
    classes: int,
    score_threshold: float,
    iou_threshold: float,
    multi_label: bool,
    class_offset: float,
    candidates: int,
    limit: int,
) -> None:
    images, channels, length = outputs.shape
    if images == 0:
        return
    ranks = _best_ranks(outputs, allowed, classes, score_threshold, multi_label, candidates)
    new = out.rows.new_empty
    inputs = Inputs(new((images, candidates, 4)), new((images, candidates)), None, None, torch.empty_like(ranks))
    flat_candidates_kernel[(images * cdiv(candidates, SLOTS.value),)](
        outputs, ranks, inputs, class_offset, length, candidates, channels, classes
    )
    kept = Kept(new((images, limit, 4)), new((images, limit)), None, torch.empty_like(out.locations), out.counts)
    nms_few_kernel[(images,)](inputs, kept, iou_threshold, candidates, limit, PADDED=True)
    flat_rows_kernel[(images * cdiv(limit, ROWS.value),)](
        outputs, ranks, kept.indices, out, length, candidates, limit, channels, classes
    )
