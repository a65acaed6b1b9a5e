"""From a head that has decoded its own boxes and scores, as YOLO's has, to its detections."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.detections import nms


class FlatDetections(NamedTuple):
    """Each image's detections, best first, and then padding."""

    rows: Tensor  # [B, limit, 6 + extras]: a box in xyxy, its score, its class and its extras; zeros for padding
    locations: Tensor  # [B, limit]; -1 for padding
    counts: Tensor  # [B]


def empty_detections(outputs: Tensor, *_: object, classes: int, limit: int, **__: object) -> FlatDetections:
    images, channels, _length = outputs.shape
    return FlatDetections(
        rows=outputs.new_empty(
            (images, limit, channels + 2 - classes), dtype=torch.promote_types(outputs.dtype, torch.float32)
        ),
        locations=outputs.new_empty((images, limit), dtype=torch.int64),
        counts=outputs.new_empty(images, dtype=torch.int64),
    )


def _candidates(scores: Tensor, allowed: Tensor | None, threshold: float, multi_label: bool) -> tuple[Tensor, Tensor]:
    """The locations and classes that pass, of [classes, L] scores, by location and then by class."""
    locations = (scores.amax(0) > threshold).nonzero()[:, 0]  # a NaN fails its whole location
    scores = scores.T[locations]
    if multi_label:
        row, labels = (scores > threshold).nonzero().unbind(1)
        locations = locations[row]
    else:
        labels = scores.argmax(1)
    return (locations, labels) if allowed is None else (locations[allowed[labels]], labels[allowed[labels]])


def flat_nms(
    outputs: Tensor,
    allowed: Tensor | None,
    *,
    classes: int,
    score_threshold: float,
    iou_threshold: float,
    multi_label: bool,
    class_offset: float,
    candidates: int,
    limit: int,
    survivors: nms.Survivors = nms.survivors,
) -> FlatDetections:
    """The score's threshold and the corners are rounded to the dtype of `outputs`. Ties go to the lowest index."""
    out = empty_detections(outputs, classes=classes, limit=limit)
    out.rows.zero_()
    out.locations.fill_(-1)
    for image, channels in enumerate(outputs):
        scores = channels[4 : 4 + classes]
        locations, labels = _candidates(scores, allowed, score_threshold, multi_label)
        ranked, order = widen(scores[labels, locations]).sort(descending=True, stable=True)
        locations = locations[order[:candidates]]
        labels = labels[order[:candidates], None].to(ranked.dtype)
        centres, sizes = channels[:4].T[locations].chunk(2, 1)
        boxes = widen(torch.cat([centres - sizes / 2, centres + sizes / 2], 1))
        kept = survivors(boxes + labels * class_offset, None, iou_threshold, limit)
        extras = widen(channels[4 + classes :].T[locations[kept]])
        out.rows[image, : len(kept)] = torch.cat([boxes[kept], ranked[kept, None], labels[kept], extras], 1)
        out.locations[image, : len(kept)] = locations[kept]
        out.counts[image] = len(kept)
    return out
