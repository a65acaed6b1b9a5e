"""Losses on class logits, for targets from 0 to 1. They and their gradients are finite for every finite logit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.core.structures import IGNORED
from tridet.reference.dense.locations import as_rows

LEAST_MISS = 1e-30  # keeps the gradient of miss^gamma finite

ClassSums = Callable[..., Tensor]  # `sum_class_losses`, or a faster form of it


def softplus(logits: Tensor) -> Tensor:
    """-log(1 - p), exact in float64 too."""
    return F.softplus(logits, threshold=40)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """-t log(p) - (1 - t) log(1 - p). Unlike PyTorch's own, it keeps its precision where it is small."""
    return torch.lerp(softplus(logits), softplus(-logits), targets)


def focal(logits: Tensor, targets: Tensor, loss: ClassLoss) -> Tensor:
    """Lin et al., 2017."""
    miss = torch.lerp(logits.sigmoid(), (-logits).sigmoid(), targets)  # the probability given to the wrong answer
    weight = loss.background_weight + (loss.positive_weight - loss.background_weight) * targets
    return weight * miss.clamp(min=LEAST_MISS) ** loss.gamma * cross_entropy(logits, targets)


def quality_focal(logits: Tensor, targets: Tensor) -> Tensor:
    """Li et al., 2020."""
    return (targets - logits.sigmoid()).square() * cross_entropy(logits, targets)


def class_losses(logits: Tensor, is_label: Tensor, quality: Tensor, loss: ClassLoss) -> Tensor:
    """Each logit's loss. Its target is 0 unless it `is_label`: then 1 for focal loss, and `quality` for the others."""
    if loss.kind == "focal":
        return focal(logits, is_label.to(logits.dtype), loss)
    targets = torch.where(is_label, quality, 0).to(logits.dtype)
    if loss.kind == "quality_focal":
        return quality_focal(logits, targets)
    if loss.kind == "varifocal":  # Zhang et al., 2021
        weight = torch.where(targets > 0, targets, loss.background_weight * logits.sigmoid() ** loss.gamma)
        return weight * cross_entropy(logits, targets)
    return cross_entropy(logits, targets)


def sum_class_losses(
    logits: Sequence[Tensor],
    labels: Tensor,
    quality: Tensor,
    classes: int,
    loss: ClassLoss,
    class_weights: Tensor | None = None,
) -> Tensor:
    """[B] sums over the classes and over the locations that are not `IGNORED`, for [B, L] labels and quality."""
    is_label = labels[..., None] == torch.arange(classes, device=labels.device)
    losses = class_losses(as_rows(logits, classes), is_label, quality[..., None], loss)
    if class_weights is not None:
        losses = losses * class_weights
    return (losses.sum(2) * (labels != IGNORED)).sum(1)
