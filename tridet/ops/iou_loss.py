"""The IoU losses of `torchvision.ops`."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet.ops.binary import binary_op, broadcast_boxes, check_reduction, empty_gradients
from tridet.ops.registry import launcher
from tridet.reference import iou_loss as reference

_OPTIONS = "str kind, float eps, str reduction"


@launcher("iou_loss", f"iou_loss_forward(Tensor first, Tensor second, {_OPTIONS}) -> Tensor")
def _forward(first: Tensor, second: Tensor, kind: str, eps: float, reduction: str) -> Tensor:
    return first.new_empty(first.shape[:-1] if reduction == "none" else (), dtype=torch.float32)


_backward = launcher(
    "iou_loss",
    f"iou_loss_backward(Tensor first, Tensor second, Tensor upstream, bool[] wanted, {_OPTIONS}) -> Tensor[]",
)(empty_gradients)
_iou_loss = binary_op(_forward, _backward, reference.iou_loss)


def _loss(boxes1: Tensor, boxes2: Tensor, kind: str, reduction: str, eps: float) -> Tensor:
    check_reduction(reduction)
    return _iou_loss(*broadcast_boxes(boxes1, boxes2, ()), kind, float(eps), reduction)


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 - IoU, plus the share of the smallest box around both that neither covers (Rezatofighi et al., 2019).

    Args:
        boxes1: [..., 4] in xyxy.
        boxes2: [..., 4] in xyxy. The leading dimensions broadcast.
        reduction: "none", "mean" or "sum". The mean of nothing is 0.
        eps: Added to each divisor.

    Returns:
        [...] or a scalar, in float32, or in float64 if either input is.
    """
    return _loss(boxes1, boxes2, "giou", reduction, eps)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 - IoU, plus the squared distance between the centres over the enclosing box's squared diagonal.

    From Zheng et al., 2020. The arguments are those of `generalized_box_iou_loss`.
    """
    return _loss(boxes1, boxes2, "diou", reduction, eps)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """`distance_box_iou_loss` plus a penalty for unequal aspect ratios. Finite for boxes without width or height."""
    return _loss(boxes1, boxes2, "ciou", reduction, eps)
