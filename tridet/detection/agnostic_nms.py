"""NMS across classes, which leaves each object one label."""

from __future__ import annotations

import torch

from tridet.core.structures import Detections
from tridet.ops.detections.candidates import Candidates
from tridet.ops.detections.nms import padded_nms


def keep_across_classes(candidates: Candidates, iou_threshold: float, max_output: int) -> Detections:
    """`keep_detections`, in which a box also suppresses those of other classes."""
    boxes, scores, labels = candidates
    indices, _ = padded_nms(boxes, scores, iou_threshold, min(max_output, max(1, scores.shape[1])))
    rows = indices.clamp(min=0)
    scores = scores.gather(1, rows)
    is_real = (indices >= 0) & (scores > -torch.inf)  # the candidates' padding ranks last, and so suppresses nothing
    boxes = boxes.gather(1, rows[..., None].expand(-1, -1, 4))
    return Detections(
        boxes.where(is_real[..., None], 0),
        scores.where(is_real, 0),
        labels.gather(1, rows).where(is_real, -1),
        is_real.sum(1),
    )
