"""The `reduction` argument of the drop-in losses."""

from __future__ import annotations

from torch import Tensor


def reduce(losses: Tensor, reduction: str) -> Tensor:
    """The mean of nothing is 0."""
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" and losses.numel() else losses.sum()
