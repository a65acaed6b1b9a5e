"""The IoU losses between matching boxes. The backward pass recomputes, and writes each gradient once."""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.boxes import box_math
from tridet_kernels.boxes.box_math import as_rows, load_rows
from tridet_kernels.primitives.sums import compact_upstream, reduction_scale
from tridet_kernels.runtime.launch import Gradients, cdiv, kernel, warps

BLOCK = tl.constexpr(256)  # boxes per program


@kernel(*warps(4, 8))
def iou_loss_kernel(
    first: tl.tensor,  # [N, 4]
    second: tl.tensor,  # [N, 4]
    losses: tl.tensor,  # [N], or [programs] if REDUCED
    count: tl.int64,
    eps: tl.tensor,
    scale: tl.tensor,
    REDUCED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """losses[n] = loss(first[n], second[n]). If REDUCED, each program stores `scale` times the sum of its losses."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    loss, _ = box_math.iou_loss(load_rows(first, row, inside), load_rows(second, row, inside), eps, KIND)
    if REDUCED:
        tl.store(losses + tl.program_id(0), tl.sum(tl.where(inside, loss, 0.0)) * scale)
    else:
        tl.store(losses + row, loss, inside)


@kernel(*warps(4, 8))
def iou_loss_backward_kernel(
    first: tl.tensor,  # [N, 4]
    second: tl.tensor,  # [N, 4]
    upstream: tl.tensor,  # [N], or one number if UNIFORM
    first_gradient: tl.tensor,  # [N, 4], or None
    second_gradient: tl.tensor,  # [N, 4], or None
    count: tl.int64,
    eps: tl.tensor,
    scale: tl.tensor,
    UNIFORM: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """first_gradient[n] = scale * upstream[n] * d loss / d first[n]. The loss is symmetric, so likewise for second."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = row < count
    a = load_rows(first, row, inside)
    b = load_rows(second, row, inside)
    weight = scale * (tl.load(upstream) if UNIFORM else tl.load(upstream + row, inside)[:, None])
    sides = row[:, None] * 4 + tl.arange(0, 4)[None, :]
    if first_gradient is not None:
        _, gradient = box_math.iou_loss(a, b, eps, KIND)
        tl.store(first_gradient + sides, as_rows(gradient) * weight, inside[:, None])
    if second_gradient is not None:
        _, gradient = box_math.iou_loss(b, a, eps, KIND)
        tl.store(second_gradient + sides, as_rows(gradient) * weight, inside[:, None])


def iou_loss(
    out: torch.Tensor, first: torch.Tensor, second: torch.Tensor, *, kind: str, eps: float, reduction: str
) -> None:
    count = first.numel() // 4
    programs = cdiv(count, BLOCK.value)
    reduced = reduction != "none"
    losses = out.new_empty(programs) if reduced and programs != 1 else out
    iou_loss_kernel[(programs,)](
        first, second, losses, count, eps, scale=reduction_scale(reduction, count), REDUCED=reduced, KIND=kind
    )
    if losses is not out:
        torch.sum(losses, 0, out=out)


def iou_loss_backward(
    gradients: Gradients,
    upstream: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    *,
    kind: str,
    eps: float,
    reduction: str,
) -> None:
    count = first.numel() // 4
    upstream, uniform = compact_upstream(upstream)
    scale = reduction_scale(reduction, count)
    iou_loss_backward_kernel[(cdiv(count, BLOCK.value),)](
        first, second, upstream, *gradients, count, eps, scale, UNIFORM=uniform, KIND=kind
    )
