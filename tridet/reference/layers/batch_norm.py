"""Batch norm, a residual and an activation."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
}


class Normalized(NamedTuple):
    output: Tensor
    statistics: Tensor  # [2, C]: the mean and the biased variance that were used


def batch_norm_act(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    inner_residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    *,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
    residual_after: bool,
    **_: object,
) -> Normalized:
    """activation(norm(x) + residual), or activation(norm(x)) + residual, rounded once.

    `inner_residual` is `residual` again if the kernels' backward pass needs its values, and is not used here.
    """
    y = widen(x)
    if training:
        variance, mean = torch.var_mean(y, (0, 2, 3), correction=0)
        y = (y - mean[:, None, None]) * (variance + eps).rsqrt()[:, None, None]
        y = y if weight is None else y * weight[:, None, None]
        y = y if bias is None else y + bias[:, None, None]
        statistics = torch.stack([mean, variance]).detach()
        track(running_mean, running_var, batches, statistics, x.numel() // x.shape[1], momentum)
    else:
        vectors = [
            None if vector is None else vector.to(y.dtype) for vector in (running_mean, running_var, weight, bias)
        ]
        y = F.batch_norm(y, vectors[0], vectors[1], vectors[2], vectors[3], eps=eps)
        statistics = torch.stack([vector for vector in vectors[:2] if vector is not None])
    if residual is not None and not residual_after:
        y = y + residual
    y = ACTIVATIONS[activation](y)
    if residual is not None and residual_after:
        y = y + residual
    return Normalized(y.to(x.dtype), statistics)


def track(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    statistics: Tensor,
    count: int,
    momentum: float | None,
) -> None:
    """Count a batch of `count` values a channel, and move the running statistics toward its own.

    Without a `momentum` they are the plain average of all the batches so far.
    """
    share: Tensor | float = momentum or 0.0
    if batches is not None:
        batches.add_(1)
        share = 1 / batches.to(statistics.dtype) if momentum is None else share
    if running_mean is not None and running_var is not None:
        mean, variance = statistics
        running_mean.copy_((1 - share) * widen(running_mean) + share * mean)
        running_var.copy_((1 - share) * widen(running_var) + share * variance * (count / (count - 1)))
