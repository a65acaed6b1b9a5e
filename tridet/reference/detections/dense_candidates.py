"""The top-k (anchor, class) pairs of each level, decoded and clipped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.boxes.box_coding import clip, decode


class Candidates(NamedTuple):
    """The boxes that enter NMS. A score of -inf marks padding, whose box and label may be anything."""

    boxes: Tensor  # [B, N, 4]
    scores: Tensor  # [B, N]
    labels: Tensor  # [B, N]


class Scoring(NamedTuple):
    """A score is the class's probability, times any center-ness. For "objectness" it is the logit itself."""

    threshold: float
    # What the threshold applies to. A class's probability or a score must exceed it, and objectness must reach it.
    threshold_on: Literal["class", "score", "objectness"]
    square_root: bool = False  # of the product with center-ness


def score(logits: Tensor, centerness_logits: Tensor | None, scoring: Scoring) -> Tensor:
    """The scores of these logits, with -inf for those that fail the threshold or are NaN."""
    logits = widen(logits)
    probability = logits.sigmoid()
    if scoring.threshold_on == "objectness":
        return torch.where(probability >= scoring.threshold, logits, -torch.inf)
    scores = probability
    if centerness_logits is not None:
        scores = probability * widen(centerness_logits).sigmoid()
        if scoring.square_root:
            scores = scores.sqrt()
    passes = (scores if scoring.threshold_on == "score" else probability) > scoring.threshold
    return torch.where(passes & (scores >= 0), scores, -torch.inf)


def top_k_pairs(
    logits: Tensor, centerness_logits: Tensor | None, scoring: Scoring, limit: int
) -> tuple[Tensor, Tensor]:
    """The top `limit` scores of [B, anchors per cell, classes, cells] logits, padded with -inf, and their pairs.

    Pairs are numbered by cell, then anchor, then class.
    """
    scores = score(logits, centerness_logits, scoring).permute(0, 3, 1, 2).flatten(1)
    if torch.onnx.is_in_onnx_export():  # its top-k gives ties to the lowest index, as PyTorch's does not
        top_scores, pairs = F.pad(scores, (0, limit), value=-torch.inf).topk(limit)
        return top_scores, pairs.where(top_scores > -torch.inf, 0)
    scores, pairs = scores.sort(dim=1, descending=True, stable=True)
    return F.pad(scores, (0, limit), value=-torch.inf)[:, :limit], F.pad(pairs, (0, limit))[:, :limit]


def dense_candidates(
    anchors: Tensor,
    image_sizes: Tensor,
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    centerness_logits: Sequence[Tensor] | None,
    *,
    scoring: Scoring,
    limit: int,
    min_size: float,
    weights: Sequence[float] | None,
    top_k_pairs: Callable[..., tuple[Tensor, Tensor]] = top_k_pairs,
    **layouts: bool,
) -> Candidates:
    """`limit` slots for each level."""
    per_cell = deltas[0].shape[1] // 4
    classes = logits[0].shape[1] // per_cell
    image = torch.arange(len(image_sizes), device=anchors.device)[:, None]
    anchors_by_level = anchors.split([level.shape[2] * level.shape[3] * per_cell for level in logits])
    per_level = []
    for level, level_anchors in enumerate(anchors_by_level):
        level_logits = logits[level].flatten(2).unflatten(1, (per_cell, classes))
        level_deltas = deltas[level].flatten(2).unflatten(1, (per_cell, 4))
        centerness = None if centerness_logits is None else centerness_logits[level].flatten(2)[:, None]
        scores, pairs = top_k_pairs(level_logits, centerness, scoring, limit)
        anchor = pairs // classes
        delta = level_deltas[image, anchor % per_cell, :, anchor // per_cell]
        per_level.append((scores, pairs % classes, level_anchors[anchor], delta))
    scores, labels, top_anchors, delta = [torch.cat(field, 1) for field in zip(*per_level)]

    if weights is None:
        centre = 0.5 * (top_anchors[..., :2] + top_anchors[..., 2:])
        distances = delta * (top_anchors[..., 2:3] - top_anchors[..., :1])
        boxes = torch.cat([centre - distances[..., :2], centre + distances[..., 2:]], -1)
    else:
        boxes = decode(delta, top_anchors, weights)
    boxes, large_enough = clip(boxes, image_sizes[:, None], min_size)
    return Candidates(boxes, torch.where(large_enough, scores.to(boxes.dtype), -torch.inf), labels)
