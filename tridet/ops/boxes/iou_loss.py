"""The IoU losses of `torchvision.ops`."""

from __future__ import annotations

import torch
import torchvision.ops
from torch import Tensor

from tridet.ops.checks import broadcast_boxes, check_reduction
from tridet.ops.drop_in import drop_in
from tridet.ops.op import Op
from tridet.reference.boxes import iou_loss as reference


def _losses(first: Tensor, second: Tensor, *, reduction: str, **_: object) -> Tensor:
    return first.new_empty(first.shape[:-1] if reduction == "none" else (), dtype=torch.float32)


_iou_loss = Op("boxes.iou_loss.iou_loss", reference.iou_loss, _losses, differentiable=("first", "second"))


def _loss(boxes1: Tensor, boxes2: Tensor, kind: str, reduction: str, eps: float) -> Tensor:
    check_reduction(reduction)
    first, second = broadcast_boxes(boxes1, boxes2, ())
    return _iou_loss(first.contiguous(), second.contiguous(), kind=kind, eps=float(eps), reduction=reduction)


@drop_in(torchvision.ops.generalized_box_iou_loss)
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


@drop_in(torchvision.ops.distance_box_iou_loss)
def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 - IoU, plus the squared distance between the centres over the enclosing box's squared diagonal.

    From Zheng et al., 2020. The arguments are those of `generalized_box_iou_loss`.
    """
    return _loss(boxes1, boxes2, "diou", reduction, eps)


@drop_in(torchvision.ops.complete_box_iou_loss)
def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """`distance_box_iou_loss` plus a penalty for unequal aspect ratios. Finite for boxes without width or height."""
    return _loss(boxes1, boxes2, "ciou", reduction, eps)
