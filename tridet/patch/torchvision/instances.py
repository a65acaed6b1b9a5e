"""Masks and keypoints at inference, for the whole batch at once, unless torchvision's functions were replaced."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads, transform

from tridet.core.precision import widen
from tridet.fusion.replaced import is_stock
from tridet.ops.instances.keypoints import heatmaps_to_keypoints
from tridet.ops.instances.paste_masks import paste_masks

_PASTING = ("expand_masks", "expand_boxes", "paste_mask_in_image")
_DECODING = ("keypointrcnn_inference", "heatmaps_to_keypoints")


def _are_stock(module: object, names: Sequence[str]) -> bool:
    return all(is_stock(name, getattr(module, name)) for name in names)


def pasted_masks(masks: list[Tensor], boxes: list[Tensor], sizes: Sequence[Sequence[int]]) -> list[Tensor]:
    """`paste_masks_in_image` for each image."""
    if _are_stock(transform, ["paste_masks_in_image"]) and _are_stock(roi_heads, _PASTING):
        return paste_masks([image_masks.detach() for image_masks in masks], boxes, sizes)
    return list(map(transform.paste_masks_in_image, masks, boxes, sizes))


def decoded_keypoints(heatmaps: Tensor, boxes: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """`keypointrcnn_inference`: each image's keypoints, and their scores."""
    if not _are_stock(roi_heads, _DECODING):
        return roi_heads.keypointrcnn_inference(widen(heatmaps), boxes)
    counts = [image_boxes.shape[0] for image_boxes in boxes]
    keypoints, scores = heatmaps_to_keypoints(heatmaps, torch.cat(boxes))
    return keypoints.split(counts), scores.split(counts)
