"""The class losses of set prediction. `SetClassLoss` tabulates them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tridet.reference.dense.class_loss import cross_entropy, softplus

LEAST_TARGET = 0.01  # of "iou_aware"


class ClassOptions(NamedTuple):
    """A `SetClassLoss`, as ops take it."""

    kind: str
    alpha: float
    gamma: float
    detach: bool


def _background(logits: Tensor, gamma: float, detach: bool = False) -> Tensor:
    """p^gamma BCE(0). For target 1, negate the logits."""
    least = torch.finfo(logits.dtype).tiny  # keeps the gradient of p^gamma finite
    return (logits.detach() if detach else logits).sigmoid().clamp(min=least) ** gamma * softplus(logits)


def _own_loss(logits: Tensor, iou: Tensor, loss: ClassOptions) -> Tensor:
    if loss.kind == "focal":
        return loss.alpha * _background(-logits, loss.gamma)
    if loss.kind == "varifocal":
        return iou * cross_entropy(logits, iou)
    if loss.kind == "matchability":
        return cross_entropy(logits, iou**loss.gamma)
    target = logits.detach().sigmoid() ** loss.alpha * iou ** (1 - loss.alpha)
    return cross_entropy(logits, target.clamp(min=LEAST_TARGET))


def class_losses(logits: Tensor, labels: Tensor, iou: Tensor, loss: ClassOptions) -> Tensor:
    """Each query's loss, for [..., classes] logits. A label that has no class counts as background."""
    classes = logits.shape[-1]
    paired = (labels >= 0) & (labels < (classes - 1 if loss.kind == "softmax" else classes))
    column = torch.where(paired, labels, classes - 1)[..., None]
    if loss.kind == "softmax":
        entropy = -logits.log_softmax(-1).gather(-1, column)[..., 0]
        return torch.where(paired, entropy, loss.alpha * entropy)
    weight = {"focal": 1 - loss.alpha, "iou_aware": 1.0}.get(loss.kind, loss.alpha)
    is_label = labels[..., None] == torch.arange(classes, device=labels.device)
    others = _background(logits, loss.gamma, loss.detach).masked_fill(is_label, 0).sum(-1)
    own = torch.where(paired, logits.gather(-1, column)[..., 0], 0)
    return weight * others + torch.where(paired, _own_loss(own, iou.to(own.dtype), loss), 0)


def predicts_object(logits: Tensor, kind: str) -> Tensor:
    """Whether a query's likeliest answer is an object."""
    return logits.argmax(-1) != logits.shape[-1] - 1 if kind == "softmax" else logits.amax(-1) > 0
