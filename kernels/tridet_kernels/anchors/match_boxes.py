"""Matching anchors to ground-truth boxes by IoU, which is never stored.

A program takes a block of one image's anchors. They lie close together, so most boxes miss all of them: it tests many
boxes at once against the block's hull, and visits only those that touch it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import area, load_box, load_rows, overlap
from tridet_kernels.dense.targets import BACKGROUND, IGNORED, box_count
from tridet_kernels.runtime.launch import Config, cdiv, kernel

BOXES = tl.constexpr(32)  # tested against the hull at once
CONFIGS = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((128, 1), (256, 1), (256, 2))]


class Inputs(NamedTuple):
    anchors: Any  # [A, 4] or [B, A, 4]
    boxes: Any  # [B, rows, 4]
    labels: Any  # [B, rows]
    box_counts: Any  # [B]


@triton.jit
def _load_anchors(
    inputs: tl.tuple,
    anchor_counts: tl.tensor,
    image_sizes: tl.tensor,
    length: tl.tensor,
    image_stride: tl.tensor,
    rows: tl.tensor,
    APPENDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This program's image and its number of boxes; its anchors' indices and coordinates, and which are usable."""
    blocks = tl.cdiv(length, BLOCK)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    count = box_count(inputs.box_counts, image, rows)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    usable = index < length
    anchor = load_rows(inputs.anchors + image * image_stride * 4, index.to(tl.int64), usable)
    if anchor_counts is not None:
        usable &= index < tl.load(anchor_counts + image)
    if APPENDED:
        row = index - (length - rows)
        label = tl.load(inputs.labels + image * rows + row, (row >= 0) & (row < count), IGNORED)
        usable = tl.where(row >= 0, label != IGNORED, usable)
    if image_sizes is not None:
        height = tl.load(image_sizes + image * 2).to(tl.float32)
        width = tl.load(image_sizes + image * 2 + 1).to(tl.float32)
        usable &= (anchor[0] >= 0) & (anchor[1] >= 0) & (anchor[2] <= width) & (anchor[3] <= height)
    return image, count, index, anchor, usable


@triton.jit
def _hull(anchor: tl.tuple, usable: tl.tensor) -> tl.tuple:
    """The smallest box around the usable anchors that have an area."""
    counted = usable & (anchor[2] > anchor[0]) & (anchor[3] > anchor[1])
    return (
        tl.min(tl.where(counted, anchor[0], float("inf"))),
        tl.min(tl.where(counted, anchor[1], float("inf"))),
        tl.max(tl.where(counted, anchor[2], -float("inf"))),
        tl.max(tl.where(counted, anchor[3], -float("inf"))),
    )


@triton.jit
def _touching(boxes: tl.tensor, row: tl.tensor, count: tl.tensor, hull: tl.tuple) -> tl.tensor:
    """`row` where that box touches the hull, and `count` elsewhere."""
    box = load_box(boxes + row * 4, row < count)
    touches = (box[0] < hull[2]) & (box[1] < hull[3]) & (box[2] > hull[0]) & (box[3] > hull[1])
    return tl.where(touches & (row < count), row, count)


@triton.jit
def _intersection_and_iou(box: tl.tuple, anchor: tl.tuple, usable: tl.tensor) -> tl.tuple:
    width, height, union = overlap(box, anchor)
    iou = tl.div_rn(width * height, union)
    return width * height, tl.where(usable & (iou > 0), iou, 0.0)


@kernel(*CONFIGS, exact=True)
def best_iou_kernel(
    inputs: tl.tuple,
    anchor_counts: tl.tensor,  # [B], or None
    image_sizes: tl.tensor,  # [B, 2], or None
    box_best: tl.tensor,  # [B, rows] int32, zeros at first
    length: tl.int32,
    image_stride: tl.int32,  # in anchors; 0 if the images share them
    rows: tl.int32,
    APPENDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """box_best[n] = the bits of max over anchors a of IoU(boxes[n], a).

    Non-negative floats sort as their bits do, and an integer atomic gives the same result in any order.
    """
    image, count, _, anchor, usable = _load_anchors(
        inputs, anchor_counts, image_sizes, length, image_stride, rows, APPENDED, BLOCK
    )
    boxes = inputs.boxes + image * rows * 4
    hull = _hull(anchor, usable)
    for start in range(0, count, BOXES):
        pending = _touching(boxes, start + tl.arange(0, BOXES), count, hull)
        row = tl.min(pending)
        while row < count:
            iou = _intersection_and_iou(load_box(boxes + row * 4, row < count), anchor, usable)[1]
            tl.atomic_max(box_best + image * rows + row, tl.max(iou.to(tl.int32, bitcast=True)), sem="relaxed")
            row = tl.min(tl.where(pending > row, pending, count))


@kernel(*CONFIGS, exact=True)
def match_boxes_kernel(
    inputs: tl.tuple,
    anchor_counts: tl.tensor,  # [B], or None
    image_sizes: tl.tensor,  # [B, 2], or None
    box_best: tl.tensor,  # [B, rows] from `best_iou_kernel`, or None for no low-quality matches
    matches: tl.tensor,  # [B, length]
    length: tl.int32,
    image_stride: tl.int32,
    rows: tl.int32,
    foreground_iou: tl.tensor,
    background_iou: tl.tensor,
    APPENDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """matches[a] = argmax over objects n of IoU(boxes[n], a), if that reaches `foreground_iou` or a is some n's best.

    Otherwise a is background if that IoU is under `background_iou` and a lies in no region to ignore.
    """
    image, count, index, anchor, usable = _load_anchors(
        inputs, anchor_counts, image_sizes, length, image_stride, rows, APPENDED, BLOCK
    )
    boxes = inputs.boxes + image * rows * 4
    labels = inputs.labels + image * rows
    hull = _hull(anchor, usable)
    first_object = count
    best_iou = tl.zeros((BLOCK,), tl.float32)
    best_box = tl.zeros((BLOCK,), tl.int32)
    is_best = tl.zeros((BLOCK,), tl.int1)
    in_region = tl.zeros((BLOCK,), tl.int1)
    for start in range(0, count, BOXES):
        tested = start + tl.arange(0, BOXES)
        is_object = tl.load(labels + tested, tested < count, IGNORED) != IGNORED
        first_object = tl.minimum(first_object, tl.min(tl.where(is_object, tested, count)))
        pending = _touching(boxes, tested, count, hull)
        row = tl.min(pending)
        while row < count:
            intersection, iou = _intersection_and_iou(load_box(boxes + row * 4, row < count), anchor, usable)
            if tl.load(labels + row) == IGNORED:
                in_region |= (iou > 0) & ((intersection >= 0.5 * area(anchor)) | (iou >= background_iou))
            else:
                best_box = tl.where(iou > best_iou, row, best_box)
                best_iou = tl.maximum(iou, best_iou)
                if box_best is not None:
                    is_best |= (iou > 0) & (iou.to(tl.int32, bitcast=True) == tl.load(box_best + image * rows + row))
            row = tl.min(tl.where(pending > row, pending, count))

    best_box = tl.where(best_iou > 0, best_box, first_object)  # all objects tie for an anchor that touches none
    best_iou = tl.where(first_object < count, best_iou, -float("inf"))
    unmatched = tl.where((best_iou < background_iou) & ~in_region, BACKGROUND, IGNORED)
    match = tl.where((best_iou >= foreground_iou) | is_best, best_box, unmatched)
    tl.store(matches + image * length + index, tl.where(usable, match, IGNORED), index < length)


def match_boxes(
    out: torch.Tensor,
    anchors: torch.Tensor,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    box_counts: torch.Tensor,
    anchor_counts: torch.Tensor | None,
    image_sizes: torch.Tensor | None,
    *,
    matcher: Any,
) -> None:
    images, length = out.shape
    box_best = out.new_zeros(labels.shape) if matcher.low_quality else None
    tensors = Inputs(anchors, boxes, labels, box_counts), anchor_counts, image_sizes, box_best
    image_stride = length if anchors.dim() == 3 else 0
    sizes = length, image_stride, labels.shape[1]
    thresholds = matcher.foreground_iou, matcher.background_iou

    def grid(config: Config) -> tuple[int]:
        return (images * cdiv(length, config["BLOCK"]),)

    if matcher.low_quality:
        best_iou_kernel[grid](*tensors, *sizes, APPENDED=matcher.boxes_appended)
    match_boxes_kernel[grid](*tensors, out, *sizes, *thresholds, APPENDED=matcher.boxes_appended)
