"""The class and box losses of all sets and of the denoising queries. A query has one box, so backward only stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import iou_loss, load_box
from tridet_kernels.primitives.sums import ROW, new_partials, store_partials
from tridet_kernels.runtime.launch import Gradients, kernel, power_of_two, warps
from tridet_kernels.sets.bin_losses import bin_losses_kernel
from tridet_kernels.sets.blocks import QUERIES, Pairs, count_blocks, load_pairs, load_scale, load_upstream, locate_block
from tridet_kernels.sets.boxes import (
    Truth,
    corners,
    l1_distance,
    layout_of,
    load_predicted,
    missing_queries,
    pair_iou,
    query_rows,
)
from tridet_kernels.sets.class_loss import class_losses, predicts_object, store_class_gradients

OBJECTS = tl.constexpr(5)  # among the partial sums, after the five losses: the queries that predict an object
IMAGES = tl.constexpr(8)  # per step of the last sum
BLOCKS = tl.constexpr(16)


@triton.jit
def _is_finite(box: tl.tuple) -> tl.tensor:
    return tl.abs(box[0]) + tl.abs(box[1]) + tl.abs(box[2]) + tl.abs(box[3]) < float("inf")


@triton.jit
def _store_box_gradients(
    gradients: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    paired: tl.tensor,
    box: tl.tuple,
    true_box: tl.tuple,
    l1_scale: tl.tensor,
    giou_scale: tl.tensor,
    iou_eps: tl.tensor,
    CLAMP: tl.constexpr,
) -> None:
    by_edge = iou_loss(corners(box), corners(true_box), iou_eps, "giou")[1]
    by_number = (
        by_edge[0] + by_edge[2],
        by_edge[1] + by_edge[3],
        0.5 * (by_edge[2] - by_edge[0]),
        0.5 * (by_edge[3] - by_edge[1]),
    )
    unclamped = load_box(rows, mask)
    for number in tl.static_range(4):
        sign = tl.where(box[number] > true_box[number], 1.0, tl.where(box[number] < true_box[number], -1.0, 0.0))
        counted = paired & (unclamped[number] == box[number]) if CLAMP else paired
        tl.store(gradients + number, tl.where(counted, l1_scale * sign + giou_scale * by_number[number], 0.0), mask)


@kernel(*warps(2, 4))
def set_loss_kernel(
    logits: tl.tuple,
    logit_layout: tl.tuple,
    boxes: tl.tuple,
    box_layout: tl.tuple,
    truth: tl.tuple,
    image_sizes: tl.tensor,  # [B, 2], or None
    pairs: tl.tuple,
    partials: tl.tensor,  # forward: [programs, ROW]; backward: None
    logit_gradients: tl.tuple,  # or None
    box_gradients: tl.tuple,  # or None
    upstream: tl.tensor,  # backward: the table's gradient; forward: None
    section_stride: tl.int64,
    row_stride: tl.int64,
    set_stride: tl.int64,
    sets: tl.int32,
    images: tl.int32,
    leading: tl.int32,
    queries: tl.int32,
    alpha: tl.tensor,
    gamma: tl.tensor,
    iou_eps: tl.tensor,
    ranks: tl.tensor,
    CLASSES: tl.constexpr,
    KIND: tl.constexpr,
    GAMMA: tl.constexpr,
    DETACH: tl.constexpr,
    UNION: tl.constexpr,
    CLAMP: tl.constexpr,
    CARDINALITY: tl.constexpr,
) -> None:
    """A block's share of each loss, or its gradients."""
    block = locate_block(images, leading, queries)
    set_index, image, _, query, inside = block
    length = leading + queries
    present = inside & (query >= missing_queries(box_layout, set_index, length))
    logit_rows = query_rows(logits, logit_layout, set_index, image, query, length, CLASSES)
    box_rows = query_rows(boxes, box_layout, set_index, image, query, length, 4)
    box = load_predicted(box_rows, present, CLAMP)
    paired, slot, true_box = load_pairs(pairs, truth, image_sizes, block, images, leading, queries, False)
    label = tl.load(truth.labels + slot, paired, -1)
    object_classes: tl.constexpr = CLASSES - 1 if KIND == "softmax" else CLASSES
    label = tl.where((label >= 0) & (label < object_classes), label, -1).to(tl.int32)
    iou = pair_iou(box, true_box, paired, iou_eps)
    if UNION:
        paired, slot, true_box = load_pairs(pairs, truth, image_sizes, block, images, leading, queries, True)
    paired &= present
    class_scale = load_scale(pairs, block, sets, ranks, 0)
    box_scale = load_scale(pairs, block, sets, ranks, 1)

    if partials is not None:
        class_loss = class_scale * class_losses(logit_rows, present, label, iou, alpha, gamma, CLASSES, KIND, GAMMA)
        diverged = tl.where(_is_finite(box), 0.0, float("nan"))  # reaches the loss, paired or not
        l1 = tl.where(paired, l1_distance(box, true_box), 0.0) + diverged
        giou = tl.where(paired, iou_loss(corners(box), corners(true_box), iou_eps, "giou")[0], 0.0) + diverged
        objects = 0.0
        if CARDINALITY:
            objects = tl.sum(predicts_object(logit_rows, present, CLASSES, KIND).to(tl.float32))
        class_sum = tl.sum(tl.where(present, class_loss, 0.0))
        sums = (class_sum, box_scale * tl.sum(l1), box_scale * tl.sum(giou), 0.0, 0.0, objects)
        store_partials(partials, tl.program_id(0), sums)

    strides = (section_stride, row_stride, set_stride)
    if logit_gradients is not None:
        out = query_rows(logit_gradients, logit_layout, set_index, image, query, length, CLASSES)
        scale = class_scale * load_upstream(upstream, strides, block, 0)
        store_class_gradients(out, scale, logit_rows, present, label, iou, alpha, gamma, CLASSES, KIND, GAMMA, DETACH)
    if box_gradients is not None:
        box_out = query_rows(box_gradients, box_layout, set_index, image, query, length, 4)
        l1_scale = box_scale * load_upstream(upstream, strides, block, 1)
        giou_scale = box_scale * load_upstream(upstream, strides, block, 2)
        _store_box_gradients(box_out, box_rows, present, paired, box, true_box, l1_scale, giou_scale, iou_eps, CLAMP)


@kernel(*warps(4))
def set_totals_kernel(
    partials: tl.tensor,  # [S, B, blocks, ROW]
    starts: tl.tensor,
    ends: tl.tensor,
    table: tl.tensor,  # [1 or 2, rows, S]: the matched queries' losses, then the denoising queries'
    rows: tl.int32,
    losses: tl.int32,  # a row after these is the mean error in an image's number of objects
    sets: tl.int32,
    images: tl.int32,
    leading: tl.int32,
    queries: tl.int32,
) -> None:
    """A program adds up one set's matched or denoising blocks, in a fixed order."""
    set_index = tl.program_id(0) % sets
    denoising = tl.program_id(0) // sets
    leading_blocks = tl.cdiv(leading, QUERIES)
    blocks = leading_blocks + tl.cdiv(queries, QUERIES)
    end = tl.where(denoising == 1, leading_blocks, blocks)
    column = tl.arange(0, ROW)
    totals = tl.zeros((ROW,), tl.float32)
    for first in range(0, images, IMAGES):
        image = first + tl.arange(0, IMAGES)
        image_rows = partials + (set_index * images + image).to(tl.int64)[:, None, None] * blocks * ROW
        sums = tl.zeros((IMAGES, BLOCKS, ROW), tl.float32)
        for begin in range(tl.where(denoising == 1, 0, leading_blocks), end, BLOCKS):
            block = begin + tl.arange(0, BLOCKS)[None, :, None]
            mask = (image < images)[:, None, None] & (block < end)
            sums += tl.load(image_rows + block * ROW + column[None, None, :], mask, 0.0)
        by_image = tl.sum(sums, 1)
        count = tl.load(ends + image, image < images, 0) - tl.load(starts + image, image < images, 0)
        error = tl.abs(by_image - count.to(tl.float32)[:, None]) / images
        totals += tl.sum(tl.where(column[None, :] == OBJECTS, error, by_image), 0)
    row = tl.where(column == OBJECTS, losses, column)
    wanted = (column < losses) | ((column == OBJECTS) & (losses < rows))
    tl.store(table + (denoising * rows + row) * sets + set_index, totals, wanted)


def _launch(
    partials: torch.Tensor | None,
    gradients: Gradients,
    upstream: torch.Tensor | None,
    logits: Sequence[torch.Tensor],
    boxes: Sequence[torch.Tensor],
    bin_logits: torch.Tensor | None,
    bin_targets: Sequence[torch.Tensor],
    *inputs: Any,
    class_loss: tuple[str, float, float, bool],
    bin_options: tuple[Any, ...] | None,
    union: bool,
    iou_eps: float,
    clamp: bool,
    ranks: float,
    cardinality: bool,
) -> None:
    """Forward into `partials`, or backward from `upstream` into the logits', boxes' and bins' `gradients`."""
    pairs = Pairs(*inputs[5:])
    programs, sizes = count_blocks(pairs)
    sets, _, leading, _ = sizes
    strides = (0, 0, 0)
    if upstream is not None:
        row_stride, set_stride = upstream.stride()
        strides = (upstream.shape[0] // 2 * row_stride if leading else 0, row_stride, set_stride)
    shared = (tuple(boxes), layout_of(boxes), Truth(*inputs[:4]), inputs[4], pairs)
    logit_gradients, box_gradients, bin_gradient = gradients
    kind, alpha, gamma, detach = class_loss
    classes = logits[0].shape[-1]
    set_loss_kernel[(sets * programs,)](
        tuple(logits),
        layout_of(logits),
        *shared,
        partials,
        logit_gradients and tuple(logit_gradients),
        box_gradients and tuple(box_gradients),
        upstream,
        *strides,
        *sizes,
        alpha,
        gamma,
        iou_eps,
        ranks,
        CLASSES=classes,
        KIND=kind,
        GAMMA=int(gamma) if gamma in (0, 2) else None,
        DETACH=detach,
        UNION=union,
        CLAMP=clamp,
        CARDINALITY=cardinality,
    )
    out = partials if upstream is None else bin_gradient
    if bin_logits is not None and out is not None:
        bins = (bin_logits, *bin_targets)
        count = bin_logits.shape[3] // 4
        bin_losses_kernel[(bin_logits.shape[0] * programs,)](
            bins,
            tuple([layout_of([tensor]) for tensor in bins]),
            *shared,
            out,
            upstream,
            *strides,
            *sizes,
            bin_options,
            iou_eps,
            ranks,
            CLASSES=classes,
            BINS=count,
            LANES=max(4, power_of_two(count) // 16),
            UNION=union,
            CLAMP=clamp,
        )


def set_loss(table: torch.Tensor, *inputs: Any, **options: Any) -> None:
    *_, starts, ends, _, box_index, shared_index, counts = inputs
    programs, sizes = count_blocks(Pairs(box_index, shared_index, counts))
    sets, _, leading, _ = sizes
    partials = new_partials(sets * programs, table)
    _launch(partials, (None, None, None), None, *inputs, **options)
    sections = 2 if leading else 1
    rows = table.shape[0] // sections
    set_totals_kernel[(sections * sets,)](partials, starts, ends, table, rows, rows - options["cardinality"], *sizes)


def set_loss_backward(gradients: Gradients, upstream: torch.Tensor, *inputs: Any, **options: Any) -> None:
    _launch(None, gradients, upstream, *inputs, **options)
