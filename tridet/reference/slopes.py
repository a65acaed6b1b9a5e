"""Large losses on the CPU, where mapping a fresh tensor costs more than the arithmetic that fills it.

A loss is computed in chunks that stay in the cache, along with its slopes. The backward pass scales those in place,
so the gradient is the only large tensor made. Everything else differentiates the plain formula.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

CHUNK = 2**16  # elements per thread


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Both need plain PyTorch ops."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether Python loops and data-dependent shapes are free: nothing is traced, and no device is waited for."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_transformed()


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def chunks(rows: int, row_size: int) -> list[slice]:
    """Cache-sized runs of rows; at least one."""
    step = max(1, CHUNK * torch.get_num_threads() // max(1, row_size))
    return [slice(start, start + step) for start in range(0, max(1, rows), step)]


def plain_gradients(plain: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """Gradients that can be differentiated again, for a backward pass under `create_graph=True`."""
    inputs = [tensor.view_as(tensor) for tensor in inputs]  # separates inputs that are computed from each other
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(plain(*inputs), wanted, upstream, create_graph=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


class _KnownSlopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Tensor], fast: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.plain, ctx.fast = plain, fast
        ctx.save_for_backward(*inputs)
        value, ctx.slopes = fast(*inputs, wanted=ctx.needs_input_grad[2:])
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes, ctx.slopes = ctx.slopes, None
        if torch.is_grad_enabled():
            return None, None, *plain_gradients(ctx.plain, ctx.saved_tensors, upstream)
        if slopes is None:  # spent by an earlier pass over a retained graph
            _, slopes = ctx.fast(*ctx.saved_tensors, wanted=ctx.needs_input_grad[2:])
        for slope in slopes:
            if slope is not None:
                slope.mul_(upstream[(..., *[None] * (slope.dim() - upstream.dim()))] if upstream.dim() else upstream)
        return None, None, *slopes


def with_known_slopes(plain: Callable[..., Tensor], fast: Callable[..., Any], *inputs: Tensor) -> Tensor:
    """`plain(*inputs)`, computed by `fast(*inputs, wanted=flags)`, which also returns a slope or None per input.

    The result's dimensions must be the leading ones of each input, so that a gradient is a slope times a factor.
    """
    if needs_gradient(*inputs):
        return _KnownSlopes.apply(plain, fast, *inputs)
    return fast(*inputs, wanted=[False] * len(inputs))[0]
