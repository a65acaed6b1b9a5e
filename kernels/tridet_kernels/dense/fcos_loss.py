"""FCOS's three losses: three launches forward and two backward, reading the head's outputs where they lie.

`background.py` takes every class logit as background. The kernels here assign boxes, correct the class loss, and add
the box and center-ness losses. Only each location's box index is kept for the backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_rows, iou_loss, load_box
from tridet_kernels.dense.background import background_gradients, background_sums
from tridet_kernels.dense.class_loss import class_corrections, correct_class_gradients
from tridet_kernels.dense.fcos_assign import LOCATIONS, choose_boxes, ranges_of
from tridet_kernels.dense.focal_math import ClassLoss, binary_cross_entropy, focal_arguments
from tridet_kernels.dense.locations import (
    Level,
    around_origin,
    as_head,
    block_locations,
    centerness,
    first_channel,
    is_channels_last,
    plan_locations,
    side_distances,
)
from tridet_kernels.dense.targets import BACKGROUND, box_count, nan_if_unknown
from tridet_kernels.primitives.levels import load_four, pick
from tridet_kernels.primitives.sums import finish_losses, new_partials, store_partials, sum_gradient
from tridet_kernels.runtime.launch import Gradients, Results, kernel, kind_of, warps


@triton.jit
def _box_loss(
    distances: tl.tuple,
    at: tl.tuple,
    positive: tl.tensor,
    true_sides: tl.tuple,
    KIND: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tuple:
    """The loss, and its gradient in the predicted box, which is in pixels around its location."""
    predicted = load_four(pick(distances, at.level), at.image, 0, at.cell, at.cells, positive, 4, CHANNELS_LAST)
    return iou_loss(around_origin(predicted, at.unit), around_origin(true_sides, 1.0), 1e-7, KIND)


@triton.jit
def _centerness_loss(logits: tl.tuple, at: tl.tuple, positive: tl.tensor, quality: tl.tensor) -> tl.tuple:
    pointers, _ = first_channel(logits, at, 1, False)
    return binary_cross_entropy(tl.load(pointers, positive, 0.0).to(tl.float32), quality)


@kernel(*warps(4, 8), exact=True)
def fcos_loss_kernel(
    logits: tl.tuple,  # per level [B, classes, H, W]
    distances: tl.tuple,  # per level [B, 4, H, W]
    centerness_logits: tl.tuple,  # per level [B, 1, H, W], or None
    boxes: tl.tensor,  # [B, rows, 4]
    labels: tl.tensor,  # [B, rows]
    counts: tl.tensor,  # [B]
    box_index: tl.tensor,  # [B, L]
    partials: tl.tensor,  # [programs, ROW]
    pyramid: tl.tuple,
    ranges: tl.tuple,
    rows: tl.int32,
    blocks: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    focal: tl.tuple,
    GAMMA: tl.constexpr,
    BOX_LOSS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    DISTANCES_LAST: tl.constexpr,
    CLOSED: tl.constexpr,
) -> None:
    """Sums over a block's positives: focal loss, IoU loss (by center-ness if WEIGHTED), center-ness cross-entropy."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    boxes += at.image * rows * 4
    labels += at.image * rows
    count = box_count(counts, at.image, rows)
    chosen, _, _ = choose_boxes(boxes, labels, count, at, ranges, CLOSED)
    tl.store(box_index + at.position, chosen, at.exists)
    positive = chosen >= 0
    label = tl.load(labels + chosen, positive, chosen)
    true_sides = side_distances(load_box(boxes + chosen * 4, positive), at)
    quality = centerness(true_sides)

    weight = tl.where(positive, quality if WEIGHTED else 1.0, 0.0)
    box_loss, _ = _box_loss(distances, at, positive, true_sides, BOX_LOSS, DISTANCES_LAST)
    centerness_loss = tl.zeros_like(quality)
    if centerness_logits is not None:
        centerness_loss, _ = _centerness_loss(centerness_logits, at, positive, quality)
    first_logit, step = first_channel(logits, at, classes, LOGITS_LAST)
    class_sum = class_corrections(first_logit, step, label, quality, classes, None, focal, "focal", GAMMA)

    class_sum += nan_if_unknown(labels, count, classes, tl.program_id(0) % blocks == 0)
    box_sum = tl.sum(tl.where(positive, box_loss * weight, 0.0))
    centerness_sum = tl.sum(tl.where(positive, centerness_loss, 0.0))
    positives = tl.sum(positive.to(tl.float32))
    store_partials(
        partials, tl.program_id(0), (class_sum, positives, box_sum, tl.sum(weight), centerness_sum, positives)
    )


@kernel(*warps(4, 8))
def fcos_loss_backward_kernel(
    logits: tl.tuple,  # the first five as in the forward kernel
    distances: tl.tuple,
    centerness_logits: tl.tuple,
    boxes: tl.tensor,
    labels: tl.tensor,
    box_index: tl.tensor,  # [B, L]
    upstream: tl.tuple,  # a scalar for each loss
    divisors: tl.tensor,  # likewise
    logit_gradients: tl.tuple,  # like `logits`, filled as background; or None
    distance_gradients: tl.tuple,  # like `distances`, or None
    centerness_gradients: tl.tuple,  # like `centerness_logits`, or None
    pyramid: tl.tuple,
    rows: tl.int32,
    blocks: tl.int32,
    length: tl.int32,
    classes: tl.int32,
    focal: tl.tuple,
    GAMMA: tl.constexpr,
    BOX_LOSS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    DISTANCES_LAST: tl.constexpr,
) -> None:
    """At a positive, each loss's gradient is scaled by upstream / divisor. Elsewhere it is 0."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    chosen = tl.load(box_index + at.position, at.exists, BACKGROUND)
    positive = chosen >= 0
    row = at.image * rows + chosen
    label = tl.load(labels + row, positive, chosen)
    true_sides = side_distances(load_box(boxes + row * 4, positive), at)
    quality = centerness(true_sides)

    if distance_gradients is not None:
        _, by_box = _box_loss(distances, at, positive, true_sides, BOX_LOSS, DISTANCES_LAST)
        weight = sum_gradient(upstream, divisors, 1) * at.unit * (quality if WEIGHTED else 1.0)
        by_distance = tl.where(positive[:, None], as_rows(around_origin(by_box, weight)), 0.0)
        sides, side_step = first_channel(distance_gradients, at, 4, DISTANCES_LAST)
        tl.store(sides[:, None] + tl.arange(0, 4)[None, :] * side_step, by_distance, at.exists[:, None])
    if centerness_gradients is not None:
        _, gradient = _centerness_loss(centerness_logits, at, positive, quality)
        pointers, _ = first_channel(centerness_gradients, at, 1, False)
        tl.store(pointers, tl.where(positive, gradient * sum_gradient(upstream, divisors, 2), 0.0), at.exists)
    if logit_gradients is not None:
        first_logit, step = first_channel(logits, at, classes, LOGITS_LAST)
        first_gradient, _ = first_channel(logit_gradients, at, classes, LOGITS_LAST)
        scale = sum_gradient(upstream, divisors, 0)
        correct_class_gradients(
            first_gradient, scale, first_logit, step, label, quality, classes, None, focal, "focal", GAMMA
        )


def _constants(
    logits: Sequence[torch.Tensor], distances: Sequence[torch.Tensor], box_loss: str, weighted: bool
) -> tuple[str, bool, bool, bool]:
    """`BOX_LOSS`, `WEIGHTED`, `LOGITS_LAST` and `DISTANCES_LAST`."""
    return box_loss, weighted, is_channels_last(logits), is_channels_last(distances)


def fcos_loss(
    out: Results,
    logits: Sequence[torch.Tensor],
    distances: Sequence[torch.Tensor],
    centerness_logits: Sequence[torch.Tensor],
    boxes: torch.Tensor,
    labels: torch.Tensor,
    counts: torch.Tensor,
    *,
    levels: tuple[Level, ...],
    closed: bool,
    class_loss: ClassLoss,
    box_loss: str,
    weighted: bool,
) -> None:
    background = background_sums(logits, class_loss)
    pyramid, blocks, length = plan_locations(levels, LOCATIONS.value)
    images, rows = labels.shape
    partials = new_partials(images * blocks, boxes)
    heads = tuple(logits), tuple(distances), as_head(centerness_logits)
    sizes = pyramid, ranges_of(levels), rows, blocks, length, logits[0].shape[1]
    focal, gamma = focal_arguments(class_loss).values()
    constants = gamma, *_constants(logits, distances, box_loss, weighted), closed
    given = *logits, *distances, *centerness_logits, boxes, labels, counts
    kind = boxes.device, len(levels), kind_of(given), constants
    fcos_loss_kernel.launch_as(
        kind, images * blocks, *heads, boxes, labels, counts, out.kept, partials, *sizes, focal, *constants
    )
    finish_losses(out, partials, background)


def fcos_loss_backward(
    gradients: Gradients,
    upstream: Sequence[torch.Tensor],
    logits: Sequence[torch.Tensor],
    distances: Sequence[torch.Tensor],
    centerness_logits: Sequence[torch.Tensor],
    boxes: torch.Tensor,
    labels: torch.Tensor,
    counts: torch.Tensor,
    divisors: torch.Tensor,
    box_index: torch.Tensor,
    *,
    levels: tuple[Level, ...],
    class_loss: ClassLoss,
    box_loss: str,
    weighted: bool,
    **_: object,
) -> None:
    background_gradients(gradients.logits, upstream, divisors, logits, class_loss)
    pyramid, blocks, length = plan_locations(levels, LOCATIONS.value)
    images, rows = labels.shape
    heads = tuple(logits), tuple(distances), as_head(centerness_logits)
    saved = boxes, labels, box_index, tuple(upstream), divisors
    head_gradients = tuple(map(as_head, gradients))
    sizes = pyramid, rows, blocks, length, logits[0].shape[1]
    focal, gamma = focal_arguments(class_loss).values()
    constants = gamma, *_constants(logits, distances, box_loss, weighted)
    given = *logits, *distances, *centerness_logits, boxes, labels, box_index, *upstream, divisors
    kind = boxes.device, len(levels), kind_of(given), constants, *map(bool, head_gradients)
    fcos_loss_backward_kernel.launch_as(
        kind, images * blocks, *heads, *saved, *head_gradients, *sizes, focal, *constants
    )
