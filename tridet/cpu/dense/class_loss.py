"""The class loss of a pyramid with no one-hot tensor: all logits as background, then the positives corrected.

On a CPU, mapping a fresh tensor costs more than the arithmetic that fills it. So the losses are computed in chunks
that stay in the cache, along with their gradients, so only one large tensor is made.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.core.precision import widen
from tridet.core.structures import IGNORED
from tridet.reference.dense import class_loss as reference

CHUNK = 2**16  # logits per thread


def _softplus(logits: Tensor) -> Tensor:
    """-log(1 - p), without `log1p`, which takes ten times as long as `log`."""
    small = torch.exp(-logits.abs())
    rounded = 1 + small
    lost = small - (rounded - 1)  # in rounding that sum
    return torch.maximum(logits, logits.new_zeros(())) + torch.addcdiv(rounded.log(), lost, rounded)


def _loss_and_gradient(logits: Tensor, gamma: float, class_weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """-p^gamma log(1 - p), and its gradient gamma (1 - p) loss + p^gamma p, for [..., classes, cells] logits."""
    p = logits.sigmoid()
    modulation = p.pow(gamma) if class_weights is None else p.pow(gamma) * class_weights[:, None]
    loss = _softplus(logits) * modulation
    return loss, torch.lerp(loss * gamma, modulation, p)


class _Background(torch.autograd.Function):
    """From [B, A, classes, cells] logits to two [B, A, 1, cells]: the summed losses, and the logits at `labels`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, gamma: float, class_weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, labels, class_weights)
        ctx.gamma = gamma
        ctx.gradients = torch.empty_like(logits)
        sums = logits.new_empty(labels.shape)
        images, anchors, classes, cells = logits.shape
        cell_step = max(1, CHUNK * torch.get_num_threads() // (anchors * classes))
        image_step = max(1, cell_step // cells)
        for image in range(0, images, image_step):
            for cell in range(0, cells, cell_step):
                chunk = (slice(image, image + image_step), ..., slice(cell, cell + cell_step))
                losses, ctx.gradients[chunk] = _loss_and_gradient(logits[chunk], gamma, class_weights)
                sums[chunk] = losses.sum(2, keepdim=True)
        return sums, logits.gather(2, labels)

    @staticmethod
    def backward(ctx: Any, sum_gradients: Tensor, label_gradients: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, class_weights = ctx.saved_tensors
        if ctx.gradients is None or torch.is_grad_enabled():  # a retained graph's second pass, or a second derivative
            gradient = _loss_and_gradient(logits, ctx.gamma, class_weights)[1] * sum_gradients
        else:
            gradient = ctx.gradients.mul_(sum_gradients)
        ctx.gradients = None
        return gradient.scatter_add_(2, labels, label_gradients), None, None, None


def sum_class_losses(
    logits: Sequence[Tensor],
    labels: Tensor,
    quality: Tensor,
    classes: int,
    loss: ClassLoss,
    class_weights: Tensor | None = None,
) -> Tensor:
    if not labels.is_cpu or torch.compiler.is_compiling():
        return reference.sum_class_losses(logits, labels, quality, classes, loss, class_weights)
    maps = [widen(level).flatten(2).unflatten(1, (-1, classes)) for level in logits]
    anchors = maps[0].shape[1]
    columns = labels.clamp(0, classes - 1)
    sums = []
    label_logits = []
    for level, level_labels in zip(maps, columns.split([anchors * level.shape[3] for level in maps], 1)):
        by_anchor = level_labels.unflatten(1, (-1, 1, anchors)).transpose(1, 3)
        level_sums, level_logits = _Background.apply(level, by_anchor, loss.gamma, class_weights)
        sums.append(level_sums.transpose(1, 3).flatten(1))
        label_logits.append(level_logits.transpose(1, 3).flatten(1))
    background = loss.background_weight * (torch.cat(sums, 1) * (labels != IGNORED)).sum(1)

    positive = (labels >= 0).nonzero(as_tuple=True)
    logit = torch.cat(label_logits, 1)[positive]
    is_label = torch.tensor([[True], [False]], device=labels.device)
    as_positive, as_background = reference.class_losses(logit.expand(2, -1), is_label, quality[positive], loss)
    correction = as_positive - as_background
    if class_weights is not None:
        correction = correction * class_weights[columns[positive]]
    return background.index_add(0, positive[0], correction)
