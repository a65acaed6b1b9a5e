"""Matching anchors to ground-truth boxes by IoU (Ren et al., 2015, section 3.1.2)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.structures import BACKGROUND, IGNORED, Targets, real_rows
from tridet.reference.boxes.box_math import edge_overlap


class Matcher(NamedTuple):
    foreground_iou: float  # an anchor is matched from this IoU up
    background_iou: float  # and background under this one
    low_quality: bool  # each box's best anchors are matched at any IoU
    boxes_appended: bool  # the last anchors are the padded boxes themselves


class Overlaps(NamedTuple):
    """How each anchor overlaps one image's ground truth."""

    iou: Tensor  # with the object that it overlaps most; -inf if there are none
    box_index: Tensor  # of that object
    is_best: Tensor  # whether no anchor overlaps some object more than this one does
    in_region: Tensor  # whether it lies in a region to ignore


def usable_anchors(
    anchors: Tensor, targets: Targets, counts: Tensor | None, image_sizes: Tensor | None, boxes_appended: bool
) -> Tensor:
    """[B, A]: which anchors may be trained on at all."""
    images, rows = targets.labels.shape
    length = anchors.shape[-2]
    usable = torch.ones((images, length), dtype=torch.bool, device=anchors.device)
    if counts is not None:
        usable = torch.arange(length, device=anchors.device) < counts[:, None]
    if boxes_appended:
        usable = torch.cat([usable[:, : length - rows], real_rows(targets) & (targets.labels != IGNORED)], 1)
    if image_sizes is not None:
        x1, y1, x2, y2 = anchors.unbind(-1)
        usable = usable & (x1 >= 0) & (y1 >= 0) & (x2 <= image_sizes[:, 1:]) & (y2 <= image_sizes[:, :1])
    return usable


def intersection_and_iou(anchors: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """[..., N, A] each, for [..., A, 4] anchors and [..., N, 4] boxes. The IoU is 0 if a coordinate is NaN."""
    intersection, union = edge_overlap(boxes[..., None, :].unbind(-1), anchors[..., None, :, :].unbind(-1))
    return intersection, (intersection / union).nan_to_num(0)


def lies_in(anchors: Tensor, intersection: Tensor, iou: Tensor, background_iou: float) -> Tensor:
    """[..., N, A]: whether half of the anchor is inside the box, or their IoU is too high for background."""
    area = (anchors[..., 2] - anchors[..., 0]) * (anchors[..., 3] - anchors[..., 1])
    return (iou > 0) & ((intersection >= 0.5 * area[..., None, :]) | (iou >= background_iou))


def label_anchors(overlaps: Overlaps, usable: Tensor, matcher: Matcher) -> Tensor:
    foreground = overlaps.iou >= matcher.foreground_iou
    if matcher.low_quality:
        foreground = foreground | overlaps.is_best
    background = (overlaps.iou < matcher.background_iou) & ~overlaps.in_region
    matches = torch.where(foreground, overlaps.box_index, torch.where(background, BACKGROUND, IGNORED))
    return torch.where(usable, matches, IGNORED).int()


def match_boxes(
    anchors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    box_counts: Tensor,
    anchor_counts: Tensor | None,
    image_sizes: Tensor | None,
    *,
    matcher: Matcher,
) -> Tensor:
    """[B, A] indices into [B, N, 4] boxes, or `BACKGROUND` or `IGNORED`, for [A, 4] or [B, A, 4] anchors."""
    targets = Targets(boxes, labels, box_counts)
    usable = usable_anchors(anchors, targets, anchor_counts, image_sizes, matcher.boxes_appended)
    if usable.shape[1] == 0:
        return usable.int()
    is_object = (real_rows(targets) & (labels != IGNORED))[..., None]
    is_region = (real_rows(targets) & (labels == IGNORED))[..., None]
    intersection, iou = intersection_and_iou(anchors, boxes)
    in_region = (is_region & lies_in(anchors, intersection, iou, matcher.background_iou)).any(1)
    iou = torch.where(is_object & usable[:, None], iou, -torch.inf)
    best, box_index = iou.max(1)
    is_best = ((iou > 0) & (iou == iou.amax(2, keepdim=True))).any(1)
    return label_anchors(Overlaps(best, box_index, is_best, in_region), usable, matcher)
