"""`torchvision.ops.sigmoid_focal_loss`, which here also takes class labels."""

from __future__ import annotations

import math

import torch
import torchvision.ops
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.cpu.dense import focal_loss as cpu
from tridet.ops.checks import ShapeError, check_floating, check_pair, check_reduction
from tridet.ops.drop_in import drop_in
from tridet.ops.op import Op
from tridet.reference.dense import focal_loss as reference


def _losses(logits: Tensor, targets: Tensor, *, reduction: str, dtype: torch.dtype, **_: object) -> Tensor:
    return logits.new_empty(logits.shape if reduction == "none" else (), dtype=dtype)


_focal_loss = Op(
    "dense.focal_loss.focal_loss",
    reference.focal_loss,
    _losses,
    differentiable=("logits", "targets"),
    cpu=cpu.focal_loss,
)


def _check(inputs: Tensor, targets: Tensor, alpha: float, gamma: float) -> None:
    check_pair(("inputs", "targets"), inputs, targets)
    check_floating("inputs", inputs)
    if targets.shape != inputs.shape and (
        targets.shape != inputs.shape[:-1] or targets.is_floating_point() or targets.dtype == torch.bool
    ):
        raise ShapeError(
            f"targets must have the shape of inputs, {list(inputs.shape)}, or be integer labels of shape "
            f"{list(inputs.shape[:-1])}, got {targets.dtype} {list(targets.shape)}"
        )
    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"alpha must be from 0 to 1, or -1, got {alpha}")
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and not negative, got {gamma}")
    for number in (alpha, gamma):
        if isinstance(number, Tensor) and number.requires_grad:
            raise TypeError("alpha and gamma are constants, and cannot be tensors that require grad")


@drop_in(torchvision.ops.sigmoid_focal_loss)
def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """Binary cross-entropy times (1 - p_t)^gamma, where p_t is the right answer's probability (Lin et al., 2017).

    Args:
        inputs: Logits of any shape.
        targets: Values from 0 to 1, of the same shape. Or, for inputs [..., classes], integer labels [...], in which
            -1 is background and any other label without a class makes its row NaN.
        alpha: The weight of positives, with 1 - alpha for background; -1 weighs both by 1.
        reduction: "none", "mean" or "sum". The mean is over all logits, and 0 if there are none.

    Returns:
        A reduced loss, or any under autocast, in float32 or better. Otherwise the arguments' common dtype.
    """
    _check(inputs, targets, alpha, gamma)
    check_reduction(reduction)
    dtype = inputs.dtype if inputs.dtype == targets.dtype else torch.promote_types(inputs.dtype, targets.dtype)
    if dtype.itemsize < 4 and (reduction != "none" or torch.is_autocast_enabled(inputs.device.type)):
        dtype = torch.float32
    loss = ClassLoss.focal(alpha, gamma)
    return _focal_loss(inputs.contiguous(), targets.contiguous(), loss=loss, reduction=reduction, dtype=dtype)
