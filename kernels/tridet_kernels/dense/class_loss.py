"""Corrections to `background.py`, at the locations that are not background: positives and ignored ones.

Each function takes a block of N locations: pointers to their first class's logits, the step from class to class,
and their labels.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tridet_kernels.dense.focal_math import background_focal, binary_cross_entropy, quality_focal
from tridet_kernels.dense.targets import IGNORED

CLASSES = tl.constexpr(8)  # per step, where a location's logits are all read


@triton.jit
def _positive_loss(
    logit: tl.tensor, quality: tl.tensor, focal: tl.tuple, KIND: tl.constexpr, GAMMA: tl.constexpr
) -> tl.tuple:
    """The loss of the logit at a positive's label, and its gradient."""
    if KIND == "focal":
        loss, gradient = background_focal(-logit, focal.gamma, GAMMA)
        loss *= focal.positive_weight
        gradient *= -focal.positive_weight
    elif KIND == "quality_focal":
        loss, gradient = quality_focal(logit, quality)
    elif KIND == "varifocal":
        entropy, entropy_gradient = binary_cross_entropy(logit, quality)
        background, background_gradient = background_focal(logit, focal.gamma, GAMMA)
        loss = tl.where(quality > 0, quality * entropy, focal.background_weight * background)
        gradient = tl.where(quality > 0, quality * entropy_gradient, focal.background_weight * background_gradient)
    else:
        loss, gradient = binary_cross_entropy(logit, quality)
    return loss, gradient


@triton.jit
def _weighted(values: tl.tensor, class_weights: tl.tensor, label: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if class_weights is not None:
        values *= tl.load(class_weights + label, mask, 0.0)
    return values


@triton.jit
def class_corrections(
    logits: tl.tensor,
    step: tl.tensor,
    label: tl.tensor,
    quality: tl.tensor,
    classes: tl.tensor,
    class_weights: tl.tensor,
    focal: tl.tuple,
    KIND: tl.constexpr,
    GAMMA: tl.constexpr,
) -> tl.tensor:
    """What to add to the background sum for this block."""
    labelled = (label >= 0) & (label < classes)
    logit = tl.load(logits + label * step, labelled, 0.0).to(tl.float32)
    loss, _ = _positive_loss(logit, quality, focal, KIND, GAMMA)
    counted, _ = background_focal(logit, focal.gamma, GAMMA)
    correction = _weighted(loss - focal.background_weight * counted, class_weights, label, labelled)
    total = tl.sum(tl.where(labelled, correction, 0.0))

    ignored = label == IGNORED
    if tl.max(ignored.to(tl.int32)) > 0:
        skipped = tl.zeros((label.shape[0], CLASSES), tl.float32)
        for start in range(0, classes, CLASSES):
            column = start + tl.arange(0, CLASSES)[None, :]
            mask = ignored[:, None] & (column < classes)
            row = tl.load(logits[:, None] + column * step, mask, 0.0).to(tl.float32)
            losses = _weighted(background_focal(row, focal.gamma, GAMMA)[0], class_weights, column, column < classes)
            skipped += tl.where(mask, losses, 0.0)
        total -= focal.background_weight * tl.sum(skipped)
    return total


@triton.jit
def correct_class_gradients(
    gradients: tl.tensor,
    scale: tl.tensor,
    logits: tl.tensor,
    step: tl.tensor,
    label: tl.tensor,
    quality: tl.tensor,
    classes: tl.tensor,
    class_weights: tl.tensor,
    focal: tl.tuple,
    KIND: tl.constexpr,
    GAMMA: tl.constexpr,
) -> None:
    """Overwrite the background's gradients: `scale` times the gradient at a positive's label, and zeros if ignored."""
    labelled = (label >= 0) & (label < classes)
    logit = tl.load(logits + label * step, labelled, 0.0).to(tl.float32)
    _, gradient = _positive_loss(logit, quality, focal, KIND, GAMMA)
    tl.store(gradients + label * step, _weighted(gradient * scale, class_weights, label, labelled), labelled)

    ignored = label == IGNORED
    if tl.max(ignored.to(tl.int32)) > 0:
        for start in range(0, classes, CLASSES):
            column = start + tl.arange(0, CLASSES)[None, :]
            tl.store(gradients[:, None] + column * step, 0.0, ignored[:, None] & (column < classes))


@triton.jit
def top_probability(logits: tl.tensor, step: tl.tensor, mask: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """The highest of each location's class probabilities, and 0 where masked."""
    top = tl.full((mask.shape[0], CLASSES), -float("inf"), tl.float32)
    for start in range(0, classes, CLASSES):
        column = start + tl.arange(0, CLASSES)[None, :]
        row = tl.load(logits[:, None] + column * step, mask[:, None] & (column < classes), -float("inf"))
        top = tl.maximum(top, row.to(tl.float32))
    return tl.sigmoid(tl.max(top, 1))
