"""Focal loss over whole pyramids, with no one-hot tensor: all logits as background, then the positives corrected."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.reference.focal_math import background_focal, class_weights
from tridet.reference.precision import widen


def by_anchor(level: Tensor, channels: int) -> Tensor:
    """A [B, A * channels, H, W] map viewed as [B, H * W, A, channels]."""
    return level.flatten(2).unflatten(1, (-1, channels)).permute(0, 3, 1, 2)


def selected(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Image and position of at least the true entries of a [B, L] mask, for work that is masked again later.

    Exactly those where finding them is free; all entries where it would mean reading a device.
    """
    if mask.is_cpu and not torch.compiler.is_compiling():
        image, position = mask.nonzero().unbind(1)
        return image, position
    every = torch.arange(mask.numel(), device=mask.device)
    return every // mask.shape[1], every % mask.shape[1]


def dense_focal_loss(
    logits: Sequence[Tensor], labels: Tensor, classes: int, alpha: float, gamma: float, ignored: Tensor | None = None
) -> Tensor:
    """[B] sums, for per-level [B, A * classes, H, W] logits and [B, L] labels in which -1 is background."""
    positive_weight, background_weight = class_weights(alpha)
    background, at_label, start = [], [], 0
    for level in logits:
        level = by_anchor(widen(level), classes)
        anchors = slice(start, start := start + level.shape[1] * level.shape[2])
        losses = background_focal(level, gamma)
        if ignored is not None:
            losses = torch.where(ignored[:, anchors].view(level.shape[:3]), 0, losses.sum(3))
        background.append(losses.sum(list(range(1, losses.dim()))))
        at_label.append(level.gather(3, labels[:, anchors].clamp(0, classes - 1).view(*level.shape[:3], 1)).flatten(1))
    logit = torch.cat(at_label, 1)
    correction = positive_weight * background_focal(-logit, gamma) - background_weight * background_focal(logit, gamma)
    return background_weight * torch.stack(background).sum(0) + torch.where(labels >= 0, correction, 0).sum(1)
