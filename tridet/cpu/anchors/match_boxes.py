"""Matching a few boxes at a time, without their padding. The reference's IoU matrix can take gigabytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tridet.core.structures import IGNORED, Targets
from tridet.reference.anchors import match_boxes as reference
from tridet.reference.anchors.match_boxes import Matcher, Overlaps

PAIRS_AT_ONCE = 2**18  # keeps the intermediates in a CPU's cache


def _overlaps(anchors: Tensor, boxes: Tensor, labels: Tensor, matcher: Matcher) -> Overlaps:
    """For one image's [A, 4] anchors and [N, 4] boxes."""
    best = torch.full_like(anchors[:, 0], -torch.inf)
    box_index = torch.zeros_like(best, dtype=torch.int64)
    is_best = torch.zeros_like(best, dtype=torch.bool)
    in_region = torch.zeros_like(is_best)
    step = max(1, PAIRS_AT_ONCE // len(anchors))
    objects = (labels != IGNORED).nonzero()[:, 0]
    for first in range(0, len(objects), step):
        rows = objects[first : first + step]
        _, iou = reference.intersection_and_iou(anchors, boxes[rows])
        value, row = iou.max(0) if len(rows) > 1 else (iou[0], 0)
        box_index = torch.where(value > best, rows[row], box_index)
        best = torch.maximum(best, value)
        if matcher.low_quality:
            box_best = iou.amax(1, keepdim=True)
            is_best |= (iou == box_best.masked_fill(box_best <= 0, torch.inf)).any(0)
    for region in boxes[labels == IGNORED]:
        intersection, iou = reference.intersection_and_iou(anchors, region[None])
        in_region |= reference.lies_in(anchors, intersection, iou, matcher.background_iou)[0]
    return Overlaps(best, box_index, is_best, in_region)


def match_boxes(anchors: Tensor, *inputs: Any, matcher: Matcher) -> Tensor:
    boxes, labels, box_counts, anchor_counts, image_sizes = inputs
    targets = Targets(boxes, labels, box_counts)
    usable = reference.usable_anchors(anchors, targets, anchor_counts, image_sizes, matcher.boxes_appended)
    matches = torch.empty_like(usable, dtype=torch.int32)
    if matches.numel() == 0:
        return matches
    edges = anchors.mT.contiguous().expand(len(boxes), 4, -1)  # each coordinate in a row of its own is faster
    for image, count in enumerate(box_counts.clamp(min=0).tolist()):
        usable_anchors = edges[image].where(usable[image], torch.nan).T
        overlaps = _overlaps(usable_anchors, boxes[image, :count], labels[image, :count], matcher)
        matches[image] = reference.label_anchors(overlaps, usable[image], matcher)
    return matches
