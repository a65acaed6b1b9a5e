"""torchvision's focal loss, in float32 or better, wherever its gradients are finite."""

from __future__ import annotations

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from tridet.core.dense_config import ClassLoss
from tridet.reference.dense import focal_loss as reference
from tridet.reference.reduction import reduce


def focal_loss(logits: Tensor, targets: Tensor, *, loss: ClassLoss, reduction: str, dtype: torch.dtype) -> Tensor:
    if 0 < loss.gamma < 1:
        return reference.focal_loss(logits, targets, loss=loss, reduction=reduction, dtype=dtype)
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    alpha = -1 if loss.positive_weight == loss.background_weight == 1 else loss.positive_weight
    losses = sigmoid_focal_loss(logits, reference.dense_targets(targets, logits), alpha, loss.gamma)
    return reduce(losses, reduction).to(dtype)
