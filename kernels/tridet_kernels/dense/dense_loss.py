"""The losses of a dense head, given its assignment: three or four launches forward, and two backward.

`background.py` takes every class logit as background. The kernels here correct the class loss, and add the IoU loss
and either distribution focal loss or L1. Only each location's box weight is kept for the backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_coding import smooth_l1
from tridet_kernels.boxes.box_math import as_box, as_rows, iou_loss, load_box
from tridet_kernels.dense.background import background_gradients, background_sums
from tridet_kernels.dense.class_loss import class_corrections, correct_class_gradients, top_probability
from tridet_kernels.dense.distances import bin_numbers, bin_pointers, load_sides, locations_per_program
from tridet_kernels.dense.focal_math import ClassLoss, focal_arguments
from tridet_kernels.dense.locations import (
    Level,
    around_origin,
    as_head,
    block_locations,
    first_channel,
    is_channels_last,
    plan_locations,
    side_distances,
)
from tridet_kernels.dense.targets import BACKGROUND, IGNORED, nan_if_unknown
from tridet_kernels.primitives.sums import finish_losses, image_totals, new_partials, store_partials, sum_gradient
from tridet_kernels.runtime.launch import Gradients, Results, kernel, warps


class Assigned(NamedTuple):
    boxes: torch.Tensor  # [T, 4], of which image b has the rows from starts[b] to ends[b]
    starts: torch.Tensor
    ends: torch.Tensor
    box_index: torch.Tensor  # [B, L]
    labels: torch.Tensor  # [B, L]
    quality: torch.Tensor  # [B, L]


@triton.jit
def _load_assignment(assigned: tl.tuple, at: tl.tuple, classes: tl.tensor) -> tl.tuple:
    """The locations' labels, quality, whether they are positives, and their boxes."""
    label = tl.load(assigned.labels + at.position, at.exists, BACKGROUND)
    index = tl.load(assigned.box_index + at.position, at.exists, BACKGROUND)
    start = tl.load(assigned.starts + at.image)
    positive = (label >= 0) & (label < classes) & (index >= 0) & (index < tl.load(assigned.ends + at.image) - start)
    box = load_box(assigned.boxes + (start + index) * 4, positive)
    return label, tl.load(assigned.quality + at.position, at.exists, 0.0), positive, box


@triton.jit
def _iou_loss(sides: tl.tuple, box: tl.tuple, at: tl.tuple, first_bin: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """[N] losses, and their [N, 4] gradients in the distances."""
    x1, y1, x2, y2 = around_origin(as_box(sides.distances + first_bin), at.unit)
    loss, by_box = iou_loss((at.x + x1, at.y + y1, at.x + x2, at.y + y2), box, 1e-7, KIND)
    return loss, as_rows(around_origin(by_box, at.unit))


@triton.jit
def _side_loss(
    sides: tl.tuple,
    box: tl.tuple,
    at: tl.tuple,
    pyramid: tl.tuple,
    gap: tl.tensor,
    first_bin: tl.tensor,
    BINS: tl.constexpr,
) -> tl.tuple:
    """Distribution focal loss, or L1 if there are no bins: [N] means over the sides, and [N, 4, bins] gradients."""
    true_sides = as_rows(side_distances(box, at))
    if BINS == 1:
        width = pyramid.widths[0] * pyramid.steps_x[0]
        height = pyramid.heights[0] * pyramid.steps_y[0]
        extent = tl.where(tl.arange(0, 4)[None, :] % 2 == 0, width, height)
        error, sign = smooth_l1(sides.distances * at.unit - true_sides, 0.0)
        losses = error / extent
        gradients = (sign * at.unit / extent)[:, :, None]
    else:
        target = true_sides / at.unit - first_bin
        target = tl.where(target < 0, 0.0, tl.where(target > BINS - 1 - gap, BINS - 1 - gap, target))
        shares = tl.maximum(1 - tl.abs(target[:, :, None] - bin_numbers(BINS)), 0.0)  # of its two neighbours
        losses = -tl.sum(tl.where(shares > 0, shares * sides.log_p, 0.0), 2)
        gradients = sides.p - shares
    return tl.sum(losses, 1) * 0.25, gradients * 0.25


@kernel(*warps(4, 8))
def dense_loss_kernel(
    logits: tl.tuple,  # per level [B, classes, H, W], or flat
    distances: tl.tuple,  # per level [B, 4 * BINS, H, W], or flat
    assigned: tl.tuple,
    class_weights: tl.tensor,  # [classes], or None
    box_labels: tl.tensor,  # [T]
    box_weights: tl.tensor,  # [B, L]
    partials: tl.tensor,  # [programs, ROW]
    pyramid: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    focal: tl.tuple,
    gap: tl.tensor,
    first_bin: tl.tensor,
    GAMMA: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    BOX_LOSS: tl.constexpr,
    BINS: tl.constexpr,
    LOCATIONS: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    DISTANCES_LAST: tl.constexpr,
    BOX_WEIGHT: tl.constexpr,
    COUNT_QUALITY: tl.constexpr,
) -> None:
    """Sums over a block's positives: the class loss, and by each one's weight the IoU loss and the sides' loss."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    label, quality, positive, box = _load_assignment(assigned, at, classes)
    first_logit, step = first_channel(logits, at, classes, LOGITS_LAST)
    if BOX_WEIGHT == "top_probability":
        weight = top_probability(first_logit, step, positive, classes)
    else:
        weight = tl.where(positive, quality if BOX_WEIGHT == "quality" else 1.0, 0.0)
    tl.store(box_weights + at.position, weight, at.exists)

    start = tl.load(assigned.starts + at.image)
    count = (tl.load(assigned.ends + at.image) - start).to(tl.int32)
    class_sum = nan_if_unknown(box_labels + start, count, classes, tl.program_id(0) % blocks == 0)
    class_count = tl.zeros((), tl.float32)
    box_sum = tl.zeros((), tl.float32)
    side_sum = tl.zeros((), tl.float32)
    weights = tl.zeros((), tl.float32)
    if tl.max(((label != BACKGROUND) | (quality != quality)).to(tl.int32)) > 0:
        sides = load_sides(distances, at, positive, BINS, DISTANCES_LAST)
        box_loss, _ = _iou_loss(sides, box, at, first_bin, BOX_LOSS)
        side_loss, _ = _side_loss(sides, box, at, pyramid, gap, first_bin, BINS)
        malformed = (label < IGNORED) | ((label >= 0) & ~positive)
        class_sum += tl.sum(tl.where(malformed, float("nan"), 0.0))
        class_sum += class_corrections(
            first_logit, step, label, quality, classes, class_weights, focal, CLASS_LOSS, GAMMA
        )
        class_count = tl.sum(tl.where(positive, quality if COUNT_QUALITY else 1.0, 0.0))
        box_sum = tl.sum(tl.where(quality != quality, quality, tl.where(positive, box_loss * weight, 0.0)))
        side_sum = tl.sum(tl.where(positive, side_loss * weight, 0.0))
        weights = tl.sum(weight)
    store_partials(partials, tl.program_id(0), (class_sum, class_count, box_sum, weights, side_sum, weights))


@kernel(*warps(4, 8))
def dense_loss_backward_kernel(
    logits: tl.tuple,  # the first four as in the forward kernel
    distances: tl.tuple,
    assigned: tl.tuple,
    class_weights: tl.tensor,
    box_weights: tl.tensor,  # [B, L]
    upstream: tl.tuple,  # a scalar for each loss
    divisors: tl.tensor,  # likewise
    logit_gradients: tl.tuple,  # like `logits`, filled as background; or None
    distance_gradients: tl.tuple,  # like `distances`, or None
    pyramid: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    focal: tl.tuple,
    gap: tl.tensor,
    first_bin: tl.tensor,
    GAMMA: tl.constexpr,
    CLASS_LOSS: tl.constexpr,
    BOX_LOSS: tl.constexpr,
    BINS: tl.constexpr,
    LOCATIONS: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    DISTANCES_LAST: tl.constexpr,
) -> None:
    """At a positive, each loss's gradient is scaled by upstream / divisor * weight. Elsewhere it is 0."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    label, quality, positive, box = _load_assignment(assigned, at, classes)
    if distance_gradients is not None:
        pointers, mask = bin_pointers(distance_gradients, at, at.exists, BINS, DISTANCES_LAST)
        if tl.max(positive.to(tl.int32)) == 0:
            tl.store(pointers, 0.0, mask)
        else:
            sides = load_sides(distances, at, positive, BINS, DISTANCES_LAST)
            _, by_distance = _iou_loss(sides, box, at, first_bin, BOX_LOSS)
            gradients = (by_distance * sum_gradient(upstream, divisors, 1))[:, :, None]
            if BINS > 1:
                gradients *= sides.p * (bin_numbers(BINS) - sides.distances[:, :, None])  # the gradient of the mean
            if len(upstream) == 3:
                _, side_gradients = _side_loss(sides, box, at, pyramid, gap, first_bin, BINS)
                gradients += side_gradients * sum_gradient(upstream, divisors, 2)
            weight = tl.load(box_weights + at.position, positive, 0.0)[:, None, None]
            tl.store(pointers, tl.where(positive[:, None, None], gradients * weight, 0.0), mask)
    if logit_gradients is not None:
        first_logit, step = first_channel(logits, at, classes, LOGITS_LAST)
        first_gradient, _ = first_channel(logit_gradients, at, classes, LOGITS_LAST)
        scale = sum_gradient(upstream, divisors, 0)
        correct_class_gradients(
            first_gradient, scale, first_logit, step, label, quality, classes, class_weights, focal, CLASS_LOSS, GAMMA
        )


def _plan(
    logits: Sequence[torch.Tensor],
    distances: Sequence[torch.Tensor],
    assigned: Assigned,
    class_weights: torch.Tensor | None,
    *,
    levels: tuple[Level, ...],
    class_loss: ClassLoss,
    box_loss: str,
    distribution_gap: float,
    first_bin: float,
    **_: object,
) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that both kernels share."""
    bins = distances[0].shape[1] // 4
    block = locations_per_program(bins)
    pyramid, blocks, length = plan_locations(levels, block)
    images, classes = logits[0].shape[:2]
    return images * blocks, {
        "logits": tuple(logits),
        "distances": tuple(distances),
        "assigned": assigned,
        "class_weights": class_weights,
        "pyramid": pyramid,
        "blocks": blocks,
        "length": length,
        "classes": classes,
        "gap": distribution_gap,
        "first_bin": first_bin,
        "CLASS_LOSS": class_loss.kind,
        "BOX_LOSS": box_loss,
        "BINS": bins,
        "LOCATIONS": block,
        "LOGITS_LAST": is_channels_last(logits),
        "DISTANCES_LAST": is_channels_last(distances),
        **focal_arguments(class_loss),
    }


def dense_loss(
    out: Results,
    logits: Sequence[torch.Tensor],
    distances: Sequence[torch.Tensor],
    boxes: torch.Tensor,
    labels: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    box_index: torch.Tensor,
    location_labels: torch.Tensor,
    quality: torch.Tensor,
    class_weights: torch.Tensor | None,
    *,
    class_divisor: str,
    box_weight: str,
    **options: Any,
) -> None:
    background = background_sums(logits, options["class_loss"], class_weights=class_weights)
    assigned = Assigned(boxes, starts, ends, box_index, location_labels, quality)
    programs, arguments = _plan(logits, distances, assigned, class_weights, **options)
    partials = new_partials(programs, boxes)
    dense_loss_kernel[(programs,)](
        box_labels=labels,
        box_weights=out.kept,
        partials=partials,
        BOX_WEIGHT=box_weight,
        COUNT_QUALITY=class_divisor == "quality",
        **arguments,
    )
    if class_divisor == "positives_per_image":
        partials = image_totals(partials, starts.shape[0])
    finish_losses(out, partials, background, least=1.0)


def dense_loss_backward(
    gradients: Gradients,
    upstream: Sequence[torch.Tensor],
    logits: Sequence[torch.Tensor],
    distances: Sequence[torch.Tensor],
    boxes: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    box_index: torch.Tensor,
    location_labels: torch.Tensor,
    quality: torch.Tensor,
    class_weights: torch.Tensor | None,
    divisors: torch.Tensor,
    box_weights: torch.Tensor,
    **options: Any,
) -> None:
    loss = options["class_loss"]
    background_gradients(gradients.logits, upstream, divisors, logits, loss, class_weights=class_weights)
    assigned = Assigned(boxes, starts, ends, box_index, location_labels, quality)
    programs, arguments = _plan(logits, distances, assigned, class_weights, **options)
    dense_loss_backward_kernel[(programs,)](
        box_weights=box_weights,
        upstream=tuple(upstream),
        divisors=divisors,
        logit_gradients=as_head(gradients.logits),
        distance_gradients=as_head(gradients.distances),
        **arguments,
    )
