"""The memory layout in which a convolution runs fastest."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.ops.backend import uses_triton


def outweighs(weight: Tensor, levels: Sequence[Tensor]) -> bool:
    """Whether a pass over `weight` costs more than one over these inputs. Only the CPU finds either dear."""
    if not weight.is_cpu or torch.compiler.is_compiling() or uses_triton(weight):
        return False
    return weight.numel() > sum(level.numel() for level in levels)


def fastest_layout(weight: Tensor, levels: Sequence[Tensor]) -> torch.memory_format:
    """Channels-last, unless the device gains nothing by it or transposing `weight` would cost more than it saves."""
    needs_transposing = not weight.is_contiguous(memory_format=torch.channels_last)
    if weight.is_mps or (needs_transposing and outweighs(weight, levels)):
        return torch.contiguous_format
    return torch.channels_last


def is_batch(x: object) -> bool:
    """Whether `x` is what fused layers take: a [B, C, H, W] tensor, and not for instance a symbol of `torch.fx`."""
    return isinstance(x, Tensor) and x.dim() == 4


def laid_out_like(source: Tensor, result: Tensor) -> Tensor:
    """A fused module answers NCHW with NCHW, as the stock one does, since its caller may depend on that."""
    return result.contiguous() if is_batch(source) and is_batch(result) and source.is_contiguous() else result
