"""Decoding the keypoints of any number of boxes, in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet.core.precision import widen
from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.op import Op
from tridet.reference.instances import keypoints as reference
from tridet.reference.instances.keypoints import Keypoints


def _keypoints(heatmaps: Tensor, boxes: Tensor) -> Keypoints:
    shape = heatmaps.shape[:2]
    return Keypoints(boxes.new_empty((*shape, 3), dtype=torch.float32), boxes.new_empty(shape, dtype=torch.float32))


_heatmaps_to_keypoints = Op(
    "instances.keypoints.heatmaps_to_keypoints", reference.heatmaps_to_keypoints, _keypoints, reads_values=True
)


def heatmaps_to_keypoints(heatmaps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Keypoints [N, K, 3] (x, y and 1) and their scores [N, K], as torchvision's function of this name gives them.

    Args:
        heatmaps: [N, K, H, W] logits. The results carry no gradient.
        boxes: [N, 4], xyxy in pixels, from any number of images. One that is not finite, or has a side of more than
            16,384 pixels, gets NaN.
    """
    check_tensor("heatmaps", heatmaps, ("N", "K", "H", "W"))
    check_floating("heatmaps", heatmaps)
    check_tensor("boxes", boxes, (heatmaps.shape[0], 4), heatmaps)
    if 0 in heatmaps.shape[1:]:
        raise ShapeError(f"heatmaps need at least one keypoint and one cell, got {list(heatmaps.shape)}")
    return _heatmaps_to_keypoints(heatmaps.detach().contiguous(), widen(boxes.detach()).contiguous())
