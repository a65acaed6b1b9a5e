"""The IoU losses between matching boxes."""

from __future__ import annotations

from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.boxes import box_math
from tridet.reference.reduction import reduce


def iou_loss(first: Tensor, second: Tensor, *, kind: str, eps: float, reduction: str) -> Tensor:
    return reduce(box_math.iou_loss(widen(first), widen(second), kind, eps), reduction)
