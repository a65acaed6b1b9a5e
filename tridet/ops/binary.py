"""Autograd for the drop-ins that are functions of two tensors."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tridet.ops.backend import uses_triton
from tridet.reference.slopes import is_transformed, needs_gradient, plain_gradients


def binary_op(
    forward: Callable[..., Tensor], backward: Callable[..., list[Tensor]], reference: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Join two launchers and their reference as `op(first, second, *options)`, on whichever backend applies.

    `backward(first, second, upstream, wanted, *options)` returns only the wanted gradients. The launchers get
    contiguous tensors. Higher derivatives and `torch.func` go through the reference.
    """

    class Kernels(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, first: Tensor, second: Tensor, options: tuple[Any, ...]) -> Tensor:
            ctx.save_for_backward(first, second)
            ctx.options = options
            return forward(first, second, *options)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                return *plain_gradients(lambda *pair: reference(*pair, *ctx.options), ctx.saved_tensors, upstream), None
            wanted = list(ctx.needs_input_grad[:2])
            found = backward(*ctx.saved_tensors, upstream, wanted, *ctx.options)
            return found[0] if wanted[0] else None, found[-1] if wanted[1] else None, None

    def op(first: Tensor, second: Tensor, *options: Any) -> Tensor:
        if not uses_triton(first) or second.dtype == torch.float64 or is_transformed():
            return reference(first, second, *options)
        first, second = first.contiguous(), second.contiguous()
        if not needs_gradient(first, second):
            return forward(first, second, *options)
        # torch.compile refuses a Function that is given one tensor twice.
        return Kernels.apply(first, second.view_as(second) if second is first else second, options)

    return op


def empty_gradients(first: Tensor, second: Tensor, upstream: Tensor, wanted: list[bool], *_: object) -> list[Tensor]:
    """The fake of a `backward` launcher."""
    return [torch.empty_like(tensor) for tensor, needed in zip((first, second), wanted) if needed]


def check_pair(names: tuple[str, str], first: object, second: object) -> None:
    """Require two tensors of real numbers on one device."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        raise TypeError(
            f"{' and '.join(names)} must be tensors, got {type(first).__name__} and {type(second).__name__}"
        )
    if first.is_complex() or second.is_complex():
        raise TypeError(f"{' and '.join(names)} must be real, got {first.dtype} and {second.dtype}")
    if first.device != second.device:
        raise ValueError(f"{names[0]} is on {first.device} but {names[1]} is on {second.device}")


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def broadcast_boxes(boxes1: Tensor, boxes2: Tensor, own: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    """Check two sets of [..., *own, 4] boxes, and give both the same leading dimensions."""
    check_pair(("boxes1", "boxes2"), boxes1, boxes2)
    kept = len(own) + 1
    for name, boxes in (("boxes1", boxes1), ("boxes2", boxes2)):
        if boxes.dim() < kept or boxes.shape[-1] != 4:
            raise ValueError(f"{name} must be [{', '.join(('...', *own))}, 4], got {list(boxes.shape)}")
    first, second = boxes1.shape[:-kept], boxes2.shape[:-kept]
    if first == second:
        return boxes1, boxes2
    leading: list[int] = []
    for a, b in zip_longest(first[::-1], second[::-1], fillvalue=1):
        if a != b and a != 1 and b != 1:
            raise ValueError(f"boxes1 {list(boxes1.shape)} and boxes2 {list(boxes2.shape)} do not broadcast")
        leading.insert(0, b if a == 1 else a)
    return boxes1.expand(*leading, *boxes1.shape[-kept:]), boxes2.expand(*leading, *boxes2.shape[-kept:])
