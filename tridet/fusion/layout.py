"""Fused layers work in channels-last order, which their callers need not know."""

from __future__ import annotations

from torch import Tensor


def is_batch(x: object) -> bool:
    """Whether `x` is what fused layers take: a [B, C, H, W] tensor, and not for instance a symbol of `torch.fx`."""
    return isinstance(x, Tensor) and x.dim() == 4


def laid_out_like(source: Tensor, result: Tensor) -> Tensor:
    """A fused module answers NCHW with NCHW, as the stock one does, since its caller may depend on that."""
    return result.contiguous() if source.is_contiguous() and is_batch(result) else result
