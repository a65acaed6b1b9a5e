"""Pairwise IoU, as in `torchvision.ops`."""

from __future__ import annotations

import torch
from torch import Tensor
from torchvision.ops import box_iou as torchvision_box_iou
from torchvision.ops import generalized_box_iou as torchvision_generalized_box_iou

from tridet.ops.checks import broadcast_boxes
from tridet.ops.drop_in import drop_in
from tridet.ops.op import Op
from tridet.reference.boxes import box_iou as reference

FORMATS = ("xyxy", "xywh", "cxcywh")
ROTATED_FORMATS = ("cxcywhr", "xywhr", "xyxyxyxy")


def _matrices(first: Tensor, second: Tensor, **_: object) -> Tensor:
    return first.new_empty((*first.shape[:-1], second.shape[-2]), dtype=torch.float32)


_box_iou = Op("boxes.box_iou.box_iou", reference.box_iou, _matrices, differentiable=("first", "second"))


def _pairwise(boxes1: Tensor, boxes2: Tensor, fmt: str, generalized: bool) -> Tensor:
    first, second = broadcast_boxes(boxes1, boxes2, ("N",))
    return _box_iou(first.contiguous(), second.contiguous(), fmt=fmt, generalized=generalized)


@drop_in(torchvision_box_iou)
def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """Intersection over union of every pair of boxes. Two boxes without area give 0.

    Args:
        boxes1: [..., N, 4].
        boxes2: [..., M, 4]. The leading dimensions broadcast.
        fmt: "xyxy", "xywh" or "cxcywh". Rotated formats are passed on to torchvision.

    Returns:
        [..., N, M] in float32, or in float64 if either input is.
    """
    if fmt in FORMATS:
        return _pairwise(boxes1, boxes2, fmt, generalized=False)
    if fmt not in ROTATED_FORMATS:
        raise ValueError(f"Unsupported box format {fmt!r}: fmt must be one of {FORMATS + ROTATED_FORMATS}")
    return torchvision_box_iou(boxes1, boxes2, fmt)


@drop_in(torchvision_generalized_box_iou)
def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """As `box_iou` for xyxy boxes, less the share of the smallest box around each pair that neither covers."""
    return _pairwise(boxes1, boxes2, "xyxy", generalized=True)
