"""RetinaNet's losses: four launches forward and two backward, reading the head's outputs where they lie.

`background.py` takes every class logit as background. The kernels here correct the class loss and add the box loss.
Each image weighs 1 over its number of positives, and only those weights are kept for the backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_coding import decode, decode_backward, encode, smooth_l1
from tridet_kernels.boxes.box_math import as_rows, iou_loss, load_rows
from tridet_kernels.dense.background import background_gradients, background_sums
from tridet_kernels.dense.class_loss import class_corrections, correct_class_gradients
from tridet_kernels.dense.focal_math import ClassLoss, focal_arguments
from tridet_kernels.dense.locations import as_head, is_channels_last
from tridet_kernels.dense.targets import BACKGROUND, box_count, nan_if_unknown
from tridet_kernels.primitives.levels import (
    ANCHORS,
    count_blocks,
    level_sizes,
    load_four,
    locate_anchors,
    map_offset,
    pick,
)
from tridet_kernels.primitives.sums import finish_losses, image_totals, new_partials, store_partials, sum_gradient
from tridet_kernels.runtime.launch import Gradients, Results, kernel, warps


@triton.jit
def _box_loss(deltas: tl.tuple, anchor: tl.tuple, box: tl.tuple, weights: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """[N] losses and their [N, 4] gradients."""
    if KIND == "l1" or KIND == "smooth_l1":
        error = as_rows(deltas) - as_rows(encode(box, anchor, weights))
        sides, gradients = smooth_l1(error, 0.0 if KIND == "l1" else 1.0)
        loss = tl.sum(sides, 1)
    else:
        predicted = decode(deltas, anchor, weights)
        loss, by_box = iou_loss(predicted, box, 1e-7, KIND)
        gradients = as_rows(decode_backward(by_box, predicted, deltas, anchor, weights))
    return loss, gradients


@triton.jit
def _matched(matches: tl.tensor, labels: tl.tensor, exists: tl.tensor, image: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The anchors' rows among all boxes, and their labels, which are negative unless they are positives."""
    match = tl.load(matches, exists, BACKGROUND)
    match = tl.where(match < rows, match, BACKGROUND)
    row = image * rows + match
    return row, tl.load(labels + row, match >= 0, match)


@kernel(*warps(4, 8))
def retinanet_loss_kernel(
    logits: tl.tuple,  # per level [B, per_cell * classes, H, W]
    deltas: tl.tuple,  # per level [B, per_cell * 4, H, W]
    anchors: tl.tensor,  # [length, 4]
    matches: tl.tensor,  # [B, length]
    boxes: tl.tensor,  # [B, rows, 4]
    labels: tl.tensor,  # [B, rows]
    counts: tl.tensor,  # [B]
    partials: tl.tensor,  # [programs, ROW]
    heights: tl.tuple,
    widths: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    per_cell: tl.int32,
    classes: tl.int32,
    focal: tl.tuple,
    weights: tl.tuple,
    GAMMA: tl.constexpr,
    BOX_LOSS: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    DELTAS_LAST: tl.constexpr,
) -> None:
    """Sums over a block's positives, before the image's weight: focal loss, their number, and the box loss."""
    image = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    level, cell, rank, cells, index = locate_anchors(block, heights, widths, per_cell)
    row, label = _matched(matches + image * length + index, labels, cell < cells, image, rows)
    positive = label >= 0

    class_sum = nan_if_unknown(labels + image * rows, box_count(counts, image, rows), classes, block == 0)
    positives = tl.zeros((), tl.float32)
    box_sum = tl.zeros((), tl.float32)
    if tl.max((label != BACKGROUND).to(tl.int32)) > 0:  # few blocks have more than background
        predicted = load_four(pick(deltas, level), image, rank * 4, cell, cells, positive, per_cell * 4, DELTAS_LAST)
        anchor = load_rows(anchors, index, positive)
        box_loss, _ = _box_loss(predicted, anchor, load_rows(boxes, row, positive), weights, BOX_LOSS)
        box_sum = tl.sum(tl.where(positive, box_loss, 0.0))
        positives = tl.sum(positive.to(tl.float32))

        offset = map_offset(image, rank * classes, cell, cells, per_cell * classes, LOGITS_LAST)
        step = 1 if LOGITS_LAST else cells
        first_logit = pick(logits, level) + offset
        class_sum += class_corrections(first_logit, step, label, 1.0, classes, None, focal, "focal", GAMMA)
    store_partials(partials, tl.program_id(0), (class_sum, positives, box_sum))


@kernel(*warps(4, 8))
def retinanet_loss_backward_kernel(
    logits: tl.tuple,  # the first six as in the forward kernel
    deltas: tl.tuple,
    anchors: tl.tensor,
    matches: tl.tensor,
    boxes: tl.tensor,
    labels: tl.tensor,
    image_weights: tl.tensor,  # [B]
    upstream: tl.tuple,  # a scalar for each loss
    divisors: tl.tensor,  # likewise
    logit_gradients: tl.tuple,  # like `logits`, filled as background; or None
    delta_gradients: tl.tuple,  # like `deltas`, or None
    heights: tl.tuple,
    widths: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    rows: tl.int32,
    per_cell: tl.int32,
    classes: tl.int32,
    focal: tl.tuple,
    weights: tl.tuple,
    GAMMA: tl.constexpr,
    BOX_LOSS: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    DELTAS_LAST: tl.constexpr,
) -> None:
    """At a positive, each loss's gradient is scaled by the image's weight * upstream / divisor. Elsewhere it is 0."""
    image = (tl.program_id(0) // blocks).to(tl.int64)
    level, cell, rank, cells, index = locate_anchors(tl.program_id(0) % blocks, heights, widths, per_cell)
    row, label = _matched(matches + image * length + index, labels, cell < cells, image, rows)
    positive = label >= 0
    class_scale = tl.load(image_weights + image) * sum_gradient(upstream, divisors, 0)
    box_scale = tl.load(image_weights + image) * sum_gradient(upstream, divisors, 1)

    by_delta = tl.zeros((ANCHORS, 4), tl.float32)
    if tl.max((label != BACKGROUND).to(tl.int32)) > 0:
        predicted = load_four(pick(deltas, level), image, rank * 4, cell, cells, positive, per_cell * 4, DELTAS_LAST)
        anchor = load_rows(anchors, index, positive)
        _, gradients = _box_loss(predicted, anchor, load_rows(boxes, row, positive), weights, BOX_LOSS)
        by_delta = tl.where(positive[:, None], gradients * box_scale, 0.0)
        if logit_gradients is not None:
            offset = map_offset(image, rank * classes, cell, cells, per_cell * classes, LOGITS_LAST)
            step = 1 if LOGITS_LAST else cells
            first_logit = pick(logits, level) + offset
            first_gradient = pick(logit_gradients, level) + offset
            correct_class_gradients(
                first_gradient, class_scale, first_logit, step, label, 1.0, classes, None, focal, "focal", GAMMA
            )
    if delta_gradients is not None:
        channel = rank[:, None] * 4 + tl.arange(0, 4)[None, :]
        sides = map_offset(image, channel, cell[:, None], cells, per_cell * 4, DELTAS_LAST)
        tl.store(pick(delta_gradients, level) + sides, by_delta, (cell < cells)[:, None])


def _plan(
    logits: Sequence[torch.Tensor],
    deltas: Sequence[torch.Tensor],
    anchors: torch.Tensor,
    matches: torch.Tensor,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    *,
    class_loss: ClassLoss,
    box_loss: str,
    weights: tuple[float, ...],
) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that both kernels share."""
    per_cell = deltas[0].shape[1] // 4
    heights, widths = level_sizes(logits)
    blocks = count_blocks(heights, widths, per_cell, ANCHORS.value)
    images, rows = labels.shape
    return images * blocks, {
        "logits": tuple(logits),
        "deltas": tuple(deltas),
        "anchors": anchors,
        "matches": matches,
        "boxes": boxes,
        "labels": labels,
        "heights": heights,
        "widths": widths,
        "blocks": blocks,
        "length": anchors.shape[0],
        "rows": rows,
        "per_cell": per_cell,
        "classes": logits[0].shape[1] // per_cell,
        "weights": weights,
        "BOX_LOSS": box_loss,
        "LOGITS_LAST": is_channels_last(logits),
        "DELTAS_LAST": is_channels_last(deltas),
        **focal_arguments(class_loss),
    }


def retinanet_loss(
    out: Results,
    logits: Sequence[torch.Tensor],
    deltas: Sequence[torch.Tensor],
    anchors: torch.Tensor,
    matches: torch.Tensor,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    counts: torch.Tensor,
    **options: Any,
) -> None:
    programs, arguments = _plan(logits, deltas, anchors, matches, boxes, labels, **options)
    partials = new_partials(programs, boxes)
    retinanet_loss_kernel[(programs,)](counts=counts, partials=partials, **arguments)
    totals = image_totals(partials, labels.shape[0], weights=out.kept)
    finish_losses(out, totals, background_sums(logits, options["class_loss"], image_weights=out.kept))


def retinanet_loss_backward(
    gradients: Gradients,
    upstream: Sequence[torch.Tensor],
    logits: Sequence[torch.Tensor],
    deltas: Sequence[torch.Tensor],
    anchors: torch.Tensor,
    matches: torch.Tensor,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    counts: torch.Tensor,
    divisors: torch.Tensor,
    image_weights: torch.Tensor,
    **options: Any,
) -> None:
    loss = options["class_loss"]
    background_gradients(gradients.logits, upstream, divisors, logits, loss, image_weights=image_weights)
    programs, arguments = _plan(logits, deltas, anchors, matches, boxes, labels, **options)
    retinanet_loss_backward_kernel[(programs,)](
        image_weights=image_weights,
        upstream=tuple(upstream),
        divisors=divisors,
        logit_gradients=as_head(gradients.logits),
        delta_gradients=as_head(gradients.deltas),
        **arguments,
    )
