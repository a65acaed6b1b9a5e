"""Sigmoid focal loss, for targets of the logits' shape or for one class label per row."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.core.structures import BACKGROUND
from tridet.reference.dense.class_loss import focal
from tridet.reference.reduction import reduce


def dense_targets(targets: Tensor, logits: Tensor) -> Tensor:
    """The targets in the logits' shape and dtype. A label that is neither a class nor background gives NaN."""
    if targets.dim() == logits.dim():
        return targets.to(logits.dtype)
    labels = targets.long()[..., None]
    classes = logits.shape[-1]
    if classes == 0:
        return torch.zeros_like(logits)
    elsewhere = torch.where((labels >= BACKGROUND) & (labels < classes), 0, torch.nan).to(logits.dtype)
    return elsewhere.expand_as(logits).scatter(-1, labels.clamp(0, classes - 1), elsewhere + (labels >= 0))


def focal_loss(logits: Tensor, targets: Tensor, *, loss: ClassLoss, reduction: str, dtype: torch.dtype) -> Tensor:
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    return reduce(focal(logits, dense_targets(targets, logits), loss), reduction).to(dtype)
