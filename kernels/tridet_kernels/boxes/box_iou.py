"""Pairwise IoU. The forward pass treats the matrices as one flat array, so that thin ones waste no lanes."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_rows, hull_sides, iou_loss, load_rows, overlap
from tridet_kernels.runtime.launch import Gradients, cdiv, kernel, warps

TILE = tl.constexpr(32)  # boxes of each set per step, backward
PROGRAMS = 1024  # that the backward pass aims for, by splitting its sums


@triton.jit
def _load_corners(boxes: tl.tensor, row: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    box = load_rows(boxes, row, mask)
    x, y, width, height = box
    if FORMAT == "xywh":
        box = x, y, x + width, y + height
    if FORMAT == "cxcywh":
        box = x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5
    return box


@triton.jit
def _in_format(grad: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    """A gradient in the corners as one in the format's four numbers."""
    if FORMAT == "xywh":
        grad = grad[0] + grad[2], grad[1] + grad[3], grad[2], grad[3]
    if FORMAT == "cxcywh":
        grad = grad[0] + grad[2], grad[1] + grad[3], (grad[2] - grad[0]) * 0.5, (grad[3] - grad[1]) * 0.5
    return grad


@triton.jit
def _fraction(part: tl.tensor, area: tl.tensor) -> tl.tensor:
    """Rounded as PyTorch rounds it, since callers compare IoU with thresholds. Zero where there is no area."""
    return tl.where(area <= 0, 0.0, tl.div_rn(part, area))


@kernel(
    triton.Config({"PAIRS": 512}, num_warps=4),
    triton.Config({"PAIRS": 512}, num_warps=8),
    triton.Config({"PAIRS": 1024}, num_warps=4),
    exact=True,
)
def box_iou_kernel(
    first: tl.tensor,  # [matrices, rows, 4]
    second: tl.tensor,  # [matrices, columns, 4]
    result: tl.tensor,  # [matrices, rows, columns]
    count: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    FORMAT: tl.constexpr,
    GENERALIZED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """result[m, r, c] = intersection / union of first[m, r] and second[m, c], less (hull - union) / hull for GIoU."""
    start = tl.program_id(0).to(tl.int64) * PAIRS
    index = start + tl.arange(0, PAIRS)
    inside = index < count
    # Counted from the program's first row and first matrix, since dividing in 64 bits is slow.
    top = start // columns
    place = (start % columns).to(tl.int32) + tl.arange(0, PAIRS)
    row = place // columns
    matrix = top // rows + ((top % rows).to(tl.int32) + row) // rows
    a = _load_corners(first, top + row, inside, FORMAT)
    b = _load_corners(second, matrix * columns + (place - row * columns), inside, FORMAT)
    width, height, union = overlap(a, b)
    iou = _fraction(width * height, union)
    if GENERALIZED:
        hull_width, hull_height = hull_sides(a, b)
        hull = hull_width * hull_height
        iou -= _fraction(hull - union, hull)
    tl.store(result + index, iou, inside)


@kernel(*warps(8, 4))
def box_iou_backward_kernel(
    boxes: tl.tensor,  # [matrices, box_count, 4]
    others: tl.tensor,  # [matrices, other_count, 4]
    upstream: tl.tensor,  # [matrices, box_count, other_count], or its transpose if TRANSPOSED
    partials: tl.tensor,  # [spans, matrices, box_count, 4]
    matrices: tl.int32,
    box_count: tl.int32,
    other_count: tl.int32,
    span: tl.int32,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """partials[s, m, r] = the sum, over span s of the others, of upstream[m, r, c] * d IoU / d boxes[m, r]."""
    tiles = tl.cdiv(box_count, TILE)
    part = tl.program_id(1)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    row = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = row < box_count
    a = _load_corners(boxes, matrix * box_count + row, inside, FORMAT)
    a = a[0][:, None], a[1][:, None], a[2][:, None], a[3][:, None]
    upstream += matrix * box_count * other_count
    left = tl.zeros((TILE, TILE), tl.float32)
    top = tl.zeros_like(left)
    right = tl.zeros_like(left)
    bottom = tl.zeros_like(left)
    for start in range(part * span, tl.minimum((part + 1) * span, other_count), TILE):
        column = start + tl.arange(0, TILE)
        b = _load_corners(others, matrix * other_count + column, column < other_count, FORMAT)
        if TRANSPOSED:
            pair = column[None, :].to(tl.int64) * box_count + row[:, None]
        else:
            pair = row[:, None].to(tl.int64) * other_count + column[None, :]
        weight = tl.load(upstream + pair, inside[:, None] & (column < other_count)[None, :], 0.0)
        _, grad = iou_loss(a, (b[0][None, :], b[1][None, :], b[2][None, :], b[3][None, :]), 0.0, KIND)  # of 1 - IoU
        left -= weight * grad[0]
        top -= weight * grad[1]
        right -= weight * grad[2]
        bottom -= weight * grad[3]
    gradient = _in_format((tl.sum(left, 1), tl.sum(top, 1), tl.sum(right, 1), tl.sum(bottom, 1)), FORMAT)
    box = (part.to(tl.int64) * matrices + matrix) * box_count + row
    tl.store(partials + box[:, None] * 4 + tl.arange(0, 4)[None, :], as_rows(gradient), inside[:, None])


def box_iou(out: torch.Tensor, first: torch.Tensor, second: torch.Tensor, *, fmt: str, generalized: bool) -> None:
    count = out.numel()
    box_iou_kernel[lambda config: (cdiv(count, config["PAIRS"]),)](
        first, second, out, count, rows=out.shape[-2], columns=out.shape[-1], FORMAT=fmt, GENERALIZED=generalized
    )


def _fill_gradient(
    gradient: torch.Tensor, boxes: torch.Tensor, others: torch.Tensor, upstream: torch.Tensor, **constants: object
) -> None:
    if upstream.numel() == 0:
        gradient.zero_()
        return
    matrices = math.prod(boxes.shape[:-2])
    box_count = boxes.shape[-2]
    other_count = others.shape[-2]
    tiles = matrices * cdiv(box_count, TILE.value)
    span = max(4, cdiv(other_count, cdiv(PROGRAMS, tiles) * TILE.value)) * TILE.value
    spans = cdiv(other_count, span)
    partials = gradient if spans == 1 else boxes.new_empty((spans, *boxes.shape), dtype=torch.float32)
    box_iou_backward_kernel[(tiles, spans)](
        boxes, others, upstream, partials, matrices, box_count, other_count, span, **constants
    )
    if spans > 1:
        gradient.copy_(partials.sum(0))


def box_iou_backward(
    gradients: Gradients,
    upstream: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    *,
    fmt: str,
    generalized: bool,
) -> None:
    upstream = upstream.contiguous()
    kind = "giou" if generalized else "iou"
    if gradients.first is not None:
        _fill_gradient(gradients.first, first, second, upstream, FORMAT=fmt, KIND=kind, TRANSPOSED=False)
    if gradients.second is not None:
        _fill_gradient(gradients.second, second, first, upstream, FORMAT=fmt, KIND=kind, TRANSPOSED=True)
