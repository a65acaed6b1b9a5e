"""The IoU losses between matching boxes. The backward pass recomputes, and writes each gradient once."""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.box_math import as_rows, iou_loss, load_rows
from tridet_kernels.launch import cdiv, kernel, warps
from tridet_kernels.reduction import compact_upstream, new_gradients, reduction_scale
from tridet_kernels.sums import new_partials, store_partials

BOXES = tl.constexpr(256)  # per program


@kernel(*warps(4, 8))
def iou_loss_kernel(
    first: tl.tensor,
    second: tl.tensor,
    result: tl.tensor,  # forward: the losses or their partial sums; backward: the gradient of the loss
    by_first: tl.tensor,  # backward only, and None unless wanted, like `by_second`
    by_second: tl.tensor,
    count: tl.int64,
    eps: tl.tensor,
    scale: tl.tensor,
    BACKWARD: tl.constexpr,
    REDUCED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BOXES + tl.arange(0, BOXES)
    inside = row < count
    a, b = load_rows(first, row, inside), load_rows(second, row, inside)
    loss, by_a = iou_loss(a, b, eps, KIND)
    if BACKWARD:
        upstream = scale * (tl.load(result) if REDUCED else tl.load(result + row, inside)[:, None])
        sides = row[:, None] * 4 + tl.arange(0, 4)[None, :]
        if by_first is not None:
            tl.store(by_first + sides, as_rows(by_a) * upstream, inside[:, None])
        if by_second is not None:
            _, by_b = iou_loss(b, a, eps, KIND)
            tl.store(by_second + sides, as_rows(by_b) * upstream, inside[:, None])
    elif REDUCED:
        store_partials(result, tl.program_id(0), (tl.sum(tl.where(inside, loss, 0.0)) * scale,))
    else:
        tl.store(result + row, loss, inside)


def iou_loss_forward(first: torch.Tensor, second: torch.Tensor, kind: str, eps: float, reduction: str) -> torch.Tensor:
    count, reduced = first.numel() // 4, reduction != "none"
    programs, scale = cdiv(count, BOXES.value), reduction_scale(reduction, count)
    result = new_partials(programs, first) if reduced else first.new_empty(first.shape[:-1], dtype=torch.float32)
    iou_loss_kernel[(programs,)](
        first, second, result, None, None, count, eps, scale, BACKWARD=False, REDUCED=reduced, KIND=kind
    )
    return result.sum() if reduced else result


def iou_loss_backward(
    first: torch.Tensor,
    second: torch.Tensor,
    upstream: torch.Tensor,
    wanted: list[bool],
    kind: str,
    eps: float,
    reduction: str,
) -> list[torch.Tensor]:
    count, (upstream, uniform) = first.numel() // 4, compact_upstream(upstream)
    gradients, scale = new_gradients((first, second), wanted), reduction_scale(reduction, count)
    iou_loss_kernel[(cdiv(count, BOXES.value),)](
        first, second, upstream, *gradients, count, eps, scale, BACKWARD=True, REDUCED=uniform, KIND=kind
    )
    return [gradient for gradient in gradients if gradient is not None]
