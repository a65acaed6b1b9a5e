"""The class losses of a block of queries, given pointers to their rows of logits."""

from __future__ import annotations

import triton
import triton.language as tl

from tridet_kernels.dense.focal_math import background_focal, binary_cross_entropy, sigmoids

COLUMNS = tl.constexpr(32)  # classes per step
LEAST_TARGET = tl.constexpr(0.01)  # of "iou_aware"


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(base == 0, exponent == 0, tl.exp2(exponent * tl.log2(tl.where(base == 0, 1.0, base))))


@triton.jit
def _load_columns(rows: tl.tensor, mask: tl.tensor, begin: tl.tensor, CLASSES: tl.constexpr) -> tl.tuple:
    """The columns' numbers, and their logits; 0 where masked."""
    column = begin + tl.arange(0, COLUMNS)[None, :]
    return column, tl.load(rows[:, None] + column, mask[:, None] & (column < CLASSES), 0.0).to(tl.float32)


@triton.jit
def top_logit(rows: tl.tensor, mask: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    top = tl.full((mask.shape[0], COLUMNS), -float("inf"), tl.float32)
    for begin in range(0, CLASSES, COLUMNS):
        column, logit = _load_columns(rows, mask, begin, CLASSES)
        top = tl.where(column < CLASSES, tl.maximum(top, logit), top)
    return tl.max(top, 1)


@triton.jit
def softmax_terms(rows: tl.tensor, mask: tl.tensor, CLASSES: tl.constexpr) -> tl.tuple:
    """The top logit, and the sum of exp(logit - top)."""
    top = top_logit(rows, mask, CLASSES)
    total = tl.zeros((mask.shape[0], COLUMNS), tl.float32)
    for begin in range(0, CLASSES, COLUMNS):
        column, logit = _load_columns(rows, mask, begin, CLASSES)
        total += tl.exp(tl.where(column < CLASSES, logit - top[:, None], -float("inf")))
    return top, tl.sum(total, 1)


@triton.jit
def predicts_object(rows: tl.tensor, mask: tl.tensor, CLASSES: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "softmax":
        is_object = top_logit(rows, mask, CLASSES - 1) >= tl.load(rows + (CLASSES - 1), mask, 0.0).to(tl.float32)
    else:
        is_object = top_logit(rows, mask, CLASSES) > 0
    return mask & is_object


@triton.jit
def _own_loss(
    logit: tl.tensor, iou: tl.tensor, alpha: tl.tensor, gamma: tl.tensor, KIND: tl.constexpr, GAMMA: tl.constexpr
) -> tl.tuple:
    """The loss of the logit of a pair's class, and its gradient."""
    weight = 1.0
    if KIND == "focal":
        loss, gradient = background_focal(-logit, gamma, GAMMA)
        gradient = -gradient
        weight = alpha
    elif KIND == "varifocal":
        loss, gradient = binary_cross_entropy(logit, iou)
        weight = iou
    elif KIND == "matchability":
        loss, gradient = binary_cross_entropy(logit, power(iou, gamma))
    else:
        target = power(sigmoids(logit)[0], alpha) * power(iou, 1 - alpha)
        loss, gradient = binary_cross_entropy(logit, tl.where(target < LEAST_TARGET, LEAST_TARGET, target))
    return weight * loss, weight * gradient


@triton.jit
def _background_weight(alpha: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    weight = alpha
    if KIND == "focal":
        weight = 1 - alpha
    if KIND == "iou_aware":
        weight = 1.0
    return weight


@triton.jit
def class_losses(
    rows: tl.tensor,
    mask: tl.tensor,
    label: tl.tensor,  # a class, or -1
    iou: tl.tensor,
    alpha: tl.tensor,
    gamma: tl.tensor,
    CLASSES: tl.constexpr,
    KIND: tl.constexpr,
    GAMMA: tl.constexpr,
) -> tl.tensor:
    """Each query's loss, and 0 where masked."""
    own = tl.load(rows + tl.where(label >= 0, label, CLASSES - 1), mask, 0.0).to(tl.float32)
    if KIND == "softmax":
        top, total = softmax_terms(rows, mask, CLASSES)
        loss = tl.where(label >= 0, 1.0, alpha) * ((top - own) + tl.log(total))
    else:
        others = tl.zeros((mask.shape[0], COLUMNS), tl.float32)
        for begin in range(0, CLASSES, COLUMNS):
            column, logit = _load_columns(rows, mask, begin, CLASSES)
            is_other = (column < CLASSES) & (column != label[:, None])
            others += tl.where(is_other, background_focal(logit, gamma, GAMMA)[0], 0.0)
        loss = _background_weight(alpha, KIND) * tl.sum(others, 1)
        loss += tl.where(label >= 0, _own_loss(own, iou, alpha, gamma, KIND, GAMMA)[0], 0.0)
    return tl.where(mask, loss, 0.0)


@triton.jit
def store_class_gradients(
    gradients: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    label: tl.tensor,
    iou: tl.tensor,
    alpha: tl.tensor,
    gamma: tl.tensor,
    CLASSES: tl.constexpr,
    KIND: tl.constexpr,
    GAMMA: tl.constexpr,
    DETACH: tl.constexpr,
) -> None:
    """`scale` times the gradients of `class_losses`."""
    if KIND == "softmax":
        top, total = softmax_terms(rows, mask, CLASSES)
        weight = scale * tl.where(label >= 0, 1.0, alpha)
        label = tl.where(label >= 0, label, CLASSES - 1)
    else:
        own = tl.load(rows + label, mask & (label >= 0), 0.0).to(tl.float32)
        own_gradient = scale * _own_loss(own, iou, alpha, gamma, KIND, GAMMA)[1]
        weight = scale * _background_weight(alpha, KIND)
    for begin in range(0, CLASSES, COLUMNS):
        column, logit = _load_columns(rows, mask, begin, CLASSES)
        is_label = column == label[:, None]
        if KIND == "softmax":
            p = tl.exp(tl.where(column < CLASSES, logit - top[:, None], 0.0)) / total[:, None]
            gradient = weight[:, None] * tl.where(is_label, p - 1, p)
        else:
            if DETACH:  # p^gamma times the cross-entropy's gradient, which is p
                p = sigmoids(logit)[0]
                gradient = p * p * p if GAMMA == 2 else power(p, gamma + 1)
            else:
                gradient = background_focal(logit, gamma, GAMMA)[1]
            gradient = tl.where(is_label, own_gradient[:, None], weight * gradient)
        tl.store(gradients[:, None] + column, gradient, mask[:, None] & (column < CLASSES))
