"""Sigmoid losses and their gradients, in float32, finite for every finite logit."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import triton
import triton.language as tl

LEAST_MISS = tl.constexpr(1e-30)  # keeps the gradient of miss^gamma finite


class Focal(NamedTuple):
    """The numbers of a `ClassLoss`."""

    positive_weight: float
    background_weight: float
    gamma: float


class ClassLoss(Protocol):
    """As in `tridet.core.dense_config`."""

    kind: str
    positive_weight: float
    background_weight: float
    gamma: float


def focal_arguments(loss: ClassLoss, scale: float = 1.0) -> dict[str, Any]:
    """A `ClassLoss` as a kernel's `focal` and `GAMMA`. The latter is None unless gamma has a shorter formula."""
    return {
        "focal": Focal(loss.positive_weight * scale, loss.background_weight * scale, loss.gamma),
        "GAMMA": int(loss.gamma) if loss.gamma in (0, 2) else None,
    }


@triton.jit
def log1p_unit(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x from 0 to 1, to a relative 2.3e-7: x times the Chebyshev interpolant of log(1 + x) / x."""
    series = 0.0051261 * x - 0.02907406
    series = series * x + 0.07751609
    series = series * x - 0.13602248
    series = series * x + 0.19076881
    series = series * x - 0.24835399
    series = series * x + 0.33318122
    series = series * x - 0.49999445
    return (series * x + 0.99999997) * x


@triton.jit
def sigmoids(logit: tl.tensor) -> tl.tuple:
    """p, 1 - p, -log(p) and -log(1 - p) for p = sigmoid(logit), none of them by cancellation."""
    small = tl.exp(-tl.abs(logit))
    larger = 1 / (1 + small)
    smaller = small * larger
    tail = log1p_unit(small)
    up = logit >= 0
    return (
        tl.where(up, larger, smaller),
        tl.where(up, smaller, larger),
        tl.where(up, tail, tail - logit),
        tl.where(up, tail + logit, tail),
    )


@triton.jit
def binary_cross_entropy(logit: tl.tensor, target: tl.tensor) -> tl.tuple:
    """The loss and its gradient."""
    p, not_p, loss_if_one, loss_if_zero = sigmoids(logit)
    return target * loss_if_one + (1 - target) * loss_if_zero, (1 - target) * p - target * not_p


@triton.jit
def background_focal(logit: tl.tensor, gamma: tl.tensor, GAMMA: tl.constexpr) -> tl.tuple:
    """-p^gamma log(1 - p), the loss for target 0, and its gradient. For target 1, negate the logit and the gradient."""
    p, not_p, loss_if_one, loss_if_zero = sigmoids(logit)
    if GAMMA == 0:
        loss = loss_if_zero
        gradient = p
    else:
        modulation = p * p if GAMMA == 2 else tl.exp(-gamma * loss_if_one)
        loss = modulation * loss_if_zero
        gradient = modulation * (p + gamma * not_p * loss_if_zero)
    return loss, gradient


@triton.jit
def quality_focal(logit: tl.tensor, target: tl.tensor) -> tl.tuple:
    """(target - p)^2 times the cross-entropy, and its gradient."""
    p, not_p, _, _ = sigmoids(logit)
    entropy, error = binary_cross_entropy(logit, target)  # the gradient of the cross-entropy is p - target
    return error * error * entropy, error * (error * error + 2 * p * not_p * entropy)


@triton.jit
def soft_focal(logit: tl.tensor, target: tl.tensor, focal: tl.tuple, GAMMA: tl.constexpr) -> tl.tuple:
    """Focal loss for a target from 0 to 1, and its gradients in the logit and in the target."""
    p, not_p, _, _ = sigmoids(logit)
    entropy, entropy_gradient = binary_cross_entropy(logit, target)
    miss = target * not_p + (1 - target) * p  # the probability given to the wrong answer
    if GAMMA == 2:
        modulation = miss * miss
        by_miss = 2 * miss * entropy
    else:
        miss = tl.maximum(miss, LEAST_MISS)
        modulation = tl.exp2(focal.gamma * tl.log2(miss))
        by_miss = focal.gamma * modulation * (entropy / miss)
    weight = target * focal.positive_weight + (1 - target) * focal.background_weight
    weight_gradient = focal.positive_weight - focal.background_weight
    return (
        weight * modulation * entropy,
        weight * (modulation * entropy_gradient + by_miss * (1 - 2 * target) * p * not_p),
        weight * (by_miss * (not_p - p) - modulation * logit) + weight_gradient * modulation * entropy,
    )
