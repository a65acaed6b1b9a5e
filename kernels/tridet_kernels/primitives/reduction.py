"""The host's side of a loss kernel that either stores its losses or sums them."""

from __future__ import annotations

import torch


def reduction_scale(reduction: str, count: int) -> float:
    return 1 / max(1, count) if reduction == "mean" else 1.0


def compact_upstream(upstream: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The gradient of the result, and whether it is one number, as it also is after the caller's own `.sum()`."""
    return (upstream.contiguous(), False) if any(upstream.stride()) else (upstream, True)
