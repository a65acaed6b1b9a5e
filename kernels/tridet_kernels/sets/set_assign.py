"""The costs of every pair of query and box, laid out for the solver; and the class and IoU of each chosen pair."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import iou_loss
from tridet_kernels.dense.focal_math import sigmoids
from tridet_kernels.runtime.launch import Results, cdiv, kernel, warps
from tridet_kernels.sets.boxes import (
    Truth,
    corners,
    l1_distance,
    layout_of,
    load_predicted,
    load_true,
    pair_iou,
    query_rows,
)
from tridet_kernels.sets.class_loss import power, softmax_terms
from tridet_kernels.sets.solver import (
    COST_BLOCK,
    cost_row,
    empty_summary,
    new_workspace,
    problem_shape,
    solve,
    store_costs,
    store_summary,
)

LOG_EPS = tl.constexpr(1e-8)
QUERIES = tl.constexpr(32)  # per program
IMAGES = tl.constexpr(32)  # per step


@triton.jit
def _locate(images: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """A program's set, image and queries, and the queries' places in [S, B, queries]."""
    blocks = tl.cdiv(queries, QUERIES)
    matrix = tl.program_id(0) // blocks
    query = tl.program_id(0) % blocks * QUERIES + tl.arange(0, QUERIES)
    return matrix // images, matrix % images, query, matrix.to(tl.int64) * queries + query


@kernel(*warps(4))
def log_partitions_kernel(
    logits: tl.tuple,
    layout: tl.tuple,
    log_partitions: tl.tensor,  # [S, B, queries]
    images: tl.int32,
    queries: tl.int32,
    CLASSES: tl.constexpr,
) -> None:
    """The logarithm of each query's softmax denominator."""
    set_index, image, query, place = _locate(images, queries)
    rows = query_rows(logits, layout, set_index, image, query, queries, CLASSES)
    top, total = softmax_terms(rows, query < queries, CLASSES)
    tl.store(log_partitions + place, top + tl.log(total), query < queries)


@triton.jit
def _image_of(starts: tl.tensor, images: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The last image that starts at or before `slot`; 0 if there is none."""
    started = tl.zeros((IMAGES,), tl.int32)
    for begin in range(0, images, IMAGES):
        image = begin + tl.arange(0, IMAGES)
        started += ((image < images) & (tl.load(starts + image, image < images, 0) <= slot)).to(tl.int32)
    return tl.maximum(tl.sum(started) - 1, 0)


@triton.jit
def _pair_costs(
    predictions: tl.tuple,
    log_partitions: tl.tensor,
    truth: tl.tuple,
    image_sizes: tl.tensor,
    image: tl.tensor,
    query: tl.tensor,
    is_query: tl.tensor,
    slot: tl.tensor,
    is_slot: tl.tensor,
    costs: tl.tuple,
    CLASSES: tl.constexpr,
    SQUARE: tl.constexpr,  # gamma is 2
    CLAMP: tl.constexpr,
) -> tl.tensor:
    """One query against a block of boxes, or one box against a block of queries. NaN for a label without a class."""
    logits, boxes, first_query = predictions
    label = tl.load(truth.labels + slot, is_slot, -1)
    known = (label >= 0) & (label < CLASSES)
    logit = tl.load(logits + (query.to(tl.int64) * CLASSES + label), is_query & known, 0.0).to(tl.float32)
    if log_partitions is None:
        p, not_p, _, _ = sigmoids(logit)
        as_background = (costs.alpha - 1) * (p * p if SQUARE else power(p, costs.gamma)) * tl.log(not_p + LOG_EPS)
        as_object = -costs.alpha * (not_p * not_p if SQUARE else power(not_p, costs.gamma)) * tl.log(p + LOG_EPS)
        class_cost = as_object - as_background
    else:
        class_cost = -tl.exp(logit - tl.load(log_partitions + first_query + query, is_query, 0.0))
    box = load_predicted(boxes + query * 4, is_query, CLAMP)
    true_box = load_true(truth.boxes, image_sizes, image, slot, is_slot)
    giou = 1 - iou_loss(corners(box), corners(true_box), costs.iou_eps, "giou")[0]
    total = costs.class_weight * class_cost + costs.l1_weight * l1_distance(box, true_box) - costs.giou_weight * giou
    return tl.where(known, total, float("nan"))


@kernel(*warps(1, 4), exact=True)
def set_costs_kernel(
    logits: tl.tuple,
    logit_layout: tl.tuple,
    boxes: tl.tuple,
    box_layout: tl.tuple,
    log_partitions: tl.tensor,  # for the softmax cost; None for the focal one
    truth: tl.tuple,
    image_sizes: tl.tensor,  # [B, 2], or None
    work: tl.tuple,
    costs: tl.tuple,
    images: tl.int32,
    groups: tl.int32,
    slots: tl.int32,
    queries: tl.int32,  # of a group
    zero_non_finite: tl.int32,
    CLASSES: tl.constexpr,
    SQUARE: tl.constexpr,  # gamma is 2
    CLAMP: tl.constexpr,
) -> None:
    """A program writes one row: a box's costs, or a query's where its image has more boxes than queries."""
    run = tl.program_id(0) // slots
    slot = tl.program_id(0) % slots
    image = _image_of(truth.starts, images, slot)
    start = tl.load(truth.starts + image)
    count = (tl.load(truth.ends + image) - start).to(tl.int32)
    row = (slot - start).to(tl.int32)
    rows, columns, padded = problem_shape(count, queries)
    is_row = (row >= 0) & (row < rows)
    if is_row:
        set_index = run // groups
        first = run % groups * queries
        length = groups * queries
        predictions = (
            query_rows(logits, logit_layout, set_index, image, first, length, CLASSES),
            query_rows(boxes, box_layout, set_index, image, first, length, 4),
            (set_index * images + image).to(tl.int64) * length + first,
        )
        first_slot = run.to(tl.int64) * slots + start
        line = cost_row(work, first_slot, row, queries, padded)
        summary = empty_summary()
        for begin in range(0, columns, COST_BLOCK):
            column = begin + tl.arange(0, COST_BLOCK)
            is_column = column < columns
            if count > queries:
                cost = _pair_costs(
                    predictions, log_partitions, truth, image_sizes, image,
                    row, is_row, start + column, is_column, costs, CLASSES, SQUARE, CLAMP,
                )  # fmt: skip
            else:
                cost = _pair_costs(
                    predictions, log_partitions, truth, image_sizes, image,
                    column, is_column, start + row, is_row, costs, CLASSES, SQUARE, CLAMP,
                )  # fmt: skip
            cost = tl.where((zero_non_finite == 0) | (tl.abs(cost) < float("inf")), cost, 0.0)
            summary = store_costs(line, column, columns, cost, summary)
        store_summary(work, first_slot + row, summary)


def set_assign(
    box_index: torch.Tensor,
    logits: Sequence[torch.Tensor],
    boxes: Sequence[torch.Tensor],
    true_boxes: torch.Tensor,
    labels: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    image_sizes: torch.Tensor | None,
    *,
    queries: int,
    groups: int,
    class_cost: str,
    costs: Any,
    non_finite_cost: str,
    clamp: bool,
) -> None:
    sets, images, _ = box_index.shape
    slots = labels.shape[0]
    classes = logits[0].shape[-1]
    logit_layout = layout_of(logits)
    log_partitions = None
    if class_cost == "softmax":
        log_partitions = true_boxes.new_empty(box_index.shape)
        grid = (sets * images * cdiv(queries, QUERIES.value),)
        log_partitions_kernel[grid](tuple(logits), logit_layout, log_partitions, images, queries, classes)
    work = new_workspace(box_index, sets * groups, images, slots, queries // groups)
    set_costs_kernel[(sets * groups * slots,)](
        tuple(logits),
        logit_layout,
        tuple(boxes),
        layout_of(boxes),
        log_partitions,
        Truth(true_boxes, labels, starts, ends),
        image_sizes,
        work,
        costs,
        images,
        groups,
        slots,
        queries // groups,
        int(non_finite_cost == "zero"),
        classes,
        costs.gamma == 2,
        clamp,
    )
    solve(box_index, work, starts, ends, slots, groups)


@kernel(*warps(1))
def pair_targets_kernel(
    boxes: tl.tuple,
    layout: tl.tuple,
    box_index: tl.tensor,  # [S, B, queries]
    true_boxes: tl.tensor,
    labels: tl.tensor,
    starts: tl.tensor,
    image_sizes: tl.tensor,
    out: tl.tuple,  # labels and quality, [S, B, queries] each
    images: tl.int32,
    queries: tl.int32,
    iou_eps: tl.tensor,
    CLAMP: tl.constexpr,
) -> None:
    set_index, image, query, place = _locate(images, queries)
    index = tl.load(box_index + place, query < queries, -1)
    paired = index >= 0
    slot = tl.load(starts + image) + index
    box = load_predicted(query_rows(boxes, layout, set_index, image, query, queries, 4), paired, CLAMP)
    iou = pair_iou(box, load_true(true_boxes, image_sizes, image, slot, paired), paired, iou_eps)
    tl.store(out.labels + place, tl.load(labels + slot, paired, -1), query < queries)
    tl.store(out.quality + place, iou, query < queries)


def pair_targets(
    out: Results, boxes: Sequence[torch.Tensor], *inputs: torch.Tensor | None, iou_eps: float, clamp: bool
) -> None:
    sets, images, queries = out.labels.shape
    grid = (sets * images * cdiv(queries, QUERIES.value),)
    pair_targets_kernel[grid](tuple(boxes), layout_of(boxes), *inputs, out, images, queries, iou_eps, clamp)
