"""Focal loss for hard targets, from log-sigmoids, so that it stays finite when a logit saturates."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def class_weights(alpha: float) -> tuple[float, float]:
    """The weights of a positive and of background."""
    return (1.0, 1.0) if alpha < 0 else (alpha, 1 - alpha)


def background_focal(logits: Tensor, gamma: float) -> Tensor:
    """-p^gamma log(1 - p), the unweighted loss for target 0. For target 1, negate the logits."""
    if gamma == 2:
        p = logits.sigmoid()
        return p * p * F.softplus(logits, threshold=40)
    return torch.exp(gamma * F.logsigmoid(logits)) * F.softplus(logits, threshold=40)
