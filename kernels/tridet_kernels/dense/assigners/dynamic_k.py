"""SimOTA, and RTMDet's form of it.

A pair's class cost is a sum over all classes. That sum is taken once for each location, with every target 0, and a
pair then corrects the term of its own class.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import load_box
from tridet_kernels.dense.assigners.conflicts import (
    LOCATIONS,
    SCAN_CONFIGS,
    RuleInputs,
    Scratch,
    claim,
    contend,
    is_usable,
    load_ground_truth,
    overlap_with,
    settle,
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
from tridet_kernels.dense.assigners.windows import whole_level, window_locations
from tridet_kernels.dense.class_loss import CLASSES
from tridet_kernels.dense.focal_math import background_focal, quality_focal
from tridet_kernels.dense.locations import (
    block_locations,
    first_channel,
    from_centre,
    is_central,
    is_channels_last,
    is_inside,
)
from tridet_kernels.runtime.launch import Results, kernel, warps

LEAST_LOG = tl.constexpr(-100.0)  # where PyTorch's binary cross-entropy clamps
LOG2_OF_10 = tl.constexpr(3.321928094887362)
NOT_IN_POOL = tl.constexpr(-1.0)  # in place of a cost


class Costs(NamedTuple):
    eps: float
    iou_weight: float
    radius: float
    penalty: float


@triton.jit
def _objectness(objectness: tl.tuple, at: tl.tuple, mask: tl.tensor) -> tl.tensor:
    probability = tl.full(mask.shape, 1.0, tl.float32)
    if objectness is not None:
        pointers, _ = first_channel(objectness, at, 1, False)
        probability = tl.sigmoid(tl.load(pointers, mask, 0.0).to(tl.float32))
    return probability


@triton.jit
def _class_costs(logit: tl.tensor, objectness: tl.tensor, iou: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """One class's cost if it is background, and if it is the box's."""
    if KIND == "quality_focal":
        as_background, _ = background_focal(logit, 2.0, 2)
        as_label, _ = quality_focal(logit, iou)
    else:
        score = tl.sqrt(tl.sigmoid(logit) * objectness)
        as_background = -tl.maximum(tl.log(1 - score), LEAST_LOG, propagate_nan=tl.PropagateNan.ALL)
        as_label = -tl.maximum(tl.log(score), LEAST_LOG)
    return as_background, as_label


@triton.jit
def _prior(box: tl.tuple, at: tl.tuple, costs: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "distance":
        x, y = from_centre(box, at)
        prior = tl.exp2((tl.sqrt(x * x + y * y) / at.unit - costs.radius) * LOG2_OF_10)
    else:
        likely = is_central(box, at, costs.radius * at.unit)
        if KIND == "both":
            likely &= is_inside(box, at, 0.0)
        prior = tl.where(likely, 0.0, costs.penalty)
    return prior


@kernel(*warps(8, 4), exact=True)
def dynamic_pool_kernel(
    logits: tl.tuple,  # per level [B, classes, H, W], or flat
    objectness: tl.tuple,  # likewise with one channel, or None
    background_costs: tl.tensor,  # [B, L]
    rows: tl.tuple,
    pyramid: tl.tuple,
    reach: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    radius: tl.tensor,
    POOL: tl.constexpr,
    CLASS_COST: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    """background_costs = the class cost with every target 0, or `NOT_IN_POOL` if no box admits the location."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    in_pool = tl.zeros((LOCATIONS,), tl.int1)
    end = tl.load(rows.ends + at.image)
    for row in range(tl.load(rows.starts + at.image), end):
        box = load_box(rows.boxes + row * 4, row < end)
        usable = is_usable(box, tl.load(rows.labels + row), classes)
        if POOL != "inside":
            in_pool |= is_central(box, at, radius * at.unit) & usable
        if POOL != "central":
            margin = inside_margin(extent_of(box, pyramid, reach), at, 0.0)
            in_pool |= is_inside(box, at, margin) & usable
    in_pool &= at.exists

    first, step = first_channel(logits, at, classes, CHANNELS_LAST)
    location_objectness = _objectness(objectness, at, in_pool)[:, None]
    costs = tl.zeros((LOCATIONS, CLASSES), tl.float32)
    for start in range(0, classes, CLASSES):
        column = start + tl.arange(0, CLASSES)[None, :]
        logit = tl.load(first[:, None] + column * step, in_pool[:, None] & (column < classes), 0.0).to(tl.float32)
        as_background, _ = _class_costs(logit, location_objectness, 0.0, CLASS_COST)
        costs += tl.where(column < classes, as_background, 0.0)
    tl.store(background_costs + at.position, tl.where(in_pool, tl.sum(costs, 1), NOT_IN_POOL), at.exists)


@kernel(*SCAN_CONFIGS, in_place=("scratch",), exact=True)
def dynamic_k_kernel(
    logits: tl.tuple,
    objectness: tl.tuple,
    background_costs: tl.tensor,  # [B, L]
    scratch: tl.tuple,
    rows: tl.tuple,
    pyramid: tl.tuple,
    reach: tl.tuple,
    images: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    top_k: tl.int32,
    costs: tl.tuple,
    PRIOR: tl.constexpr,
    CLASS_COST: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Claim the k locations of least class cost - iou_weight * ln(IoU + eps) + prior. The priority is minus that cost.

    k is the sum of the `top_k` highest IoUs in the pool, rounded down, and at least 1.
    """
    truth = load_ground_truth(rows, images, classes)
    if truth.usable:
        extent = extent_of(truth.box, pyramid, reach)
        cheapest = empty_slots(top_k, SLOTS)
        highest_ious = empty_slots(top_k, SLOTS)
        for number in range(len(pyramid.heights)):
            window = whole_level(pyramid, tl.cast(number, tl.int32))
            for start in range(0, window.cells, BLOCK):
                at = window_locations(pyramid, length, truth.image, window, start, BLOCK)
                background_cost = tl.load(background_costs + at.position, at.exists, NOT_IN_POOL)
                in_pool = (background_cost != NOT_IN_POOL) & reaches(truth.box, at, extent, reach)
                iou = overlap_with(scratch, at, truth.box, in_pool, "iou")
                first, step = first_channel(logits, at, classes, CHANNELS_LAST)
                logit = tl.load(first + truth.label * step, in_pool, 0.0).to(tl.float32)
                as_background, as_label = _class_costs(logit, _objectness(objectness, at, in_pool), iou, CLASS_COST)
                cost = background_cost - as_background + as_label - costs.iou_weight * tl.log(iou + costs.eps)
                cost += _prior(truth.box, at, costs, PRIOR)
                affordable = in_pool & (cost < float("inf"))
                contend(scratch, at.position, truth, -cost, affordable)
                cheapest = keep_best(cheapest, rank_key(-cost, at.location, affordable))
                highest_ious = keep_best(highest_ious, rank_key(iou, at.location, iou > 0))

        k = tl.maximum(tl.sum(tl.where(is_filled(highest_ious), key_score(highest_ious), 0.0)).to(tl.int32), 1)
        filled = is_filled(cheapest)
        cheaper = tl.sum((filled[None, :] & (cheapest[None, :] > cheapest[:, None])).to(tl.int32), 1)
        claim(scratch, truth.image * length + key_index(cheapest), truth, filled & (cheaper < k))


def assign(
    out: Results,
    scratch: Scratch,
    inputs: RuleInputs,
    *,
    top_k: int,
    eps: float,
    iou_weight: float,
    radius: float,
    pool: str,
    prior: str,
    penalty: float,
    class_cost: str,
) -> None:
    costs = Costs(float(eps), float(iou_weight), float(radius), float(penalty))
    shared = {
        "logits": inputs.logits,
        "objectness": inputs.objectness,
        "background_costs": out.quality,  # which is written last
        "CLASS_COST": class_cost,
        "CHANNELS_LAST": is_channels_last(inputs.logits),
    }
    grid, arguments = inputs.by_location()
    dynamic_pool_kernel[grid](
        classes=inputs.logits[0].shape[1], reach=inputs.reach, radius=costs.radius, POOL=pool, **shared, **arguments
    )
    grid, arguments = inputs.by_box()
    dynamic_k_kernel[grid](
        scratch=scratch, top_k=top_k, costs=costs, PRIOR=prior, SLOTS=slots_for(top_k), **shared, **arguments
    )
    settle(out, scratch, inputs, "iou")
