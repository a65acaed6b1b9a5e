"""Greedy non-maximum suppression."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.structures import Proposals
from tridet.reference.boxes.box_math import edge_overlap
from tridet.reference.detections.exported_nms import exported_survivors

Survivors = Callable[[Tensor, Tensor | None, float, int], Tensor]


class Kept(NamedTuple):
    """The boxes that NMS keeps, best first, and then padding."""

    boxes: Tensor  # [..., limit, 4]; zeros for padding
    scores: Tensor  # [..., limit]; 0 for padding
    groups: Tensor | None  # [..., limit]; -1 for padding
    indices: Tensor  # [..., limit]; -1 for padding
    counts: Tensor  # [...]


def survivors(boxes: Tensor, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    """Keep the first of the sorted [N, 4] boxes, drop those of its group that overlap it too much, and repeat."""
    if torch.compiler.is_exporting():
        return exported_survivors(boxes, groups, threshold, limit)
    remaining = torch.arange(len(boxes), device=boxes.device)
    kept: list[Tensor] = []
    while len(remaining) > 0 and len(kept) < limit:
        best = remaining[:1]
        remaining = remaining[1:]
        intersection, union = edge_overlap(boxes[best].unbind(-1), boxes[remaining].unbind(-1))
        suppressed = intersection / union > threshold
        if groups is not None:
            suppressed &= groups[remaining] == groups[best]
        remaining = remaining[~suppressed]
        kept.append(best)
    return torch.cat(kept) if kept else remaining


def greedy_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    counts: Tensor | None,
    *,
    threshold: float,
    limit: int,
    padded: bool,
    survivors: Survivors = survivors,
) -> Kept:
    """For [N, 4] boxes, or [B, N, 4] of which `counts` take part. Ties go to the lowest index, and NaN ranks last.

    Args:
        padded: No score is NaN or -0, and -inf marks padding.
    """
    shape = (*scores.shape[:-1], limit)
    indices = torch.full(shape, -1, device=scores.device)
    kept_boxes = boxes.new_zeros((*shape, 4))
    kept_scores = scores.new_zeros(shape)
    kept_groups = torch.full_like(indices, -1)
    for image in itertools.product(*map(range, scores.shape[:-1])):  # the empty index, if there is no batch
        image_scores = scores[image] if counts is None else scores[image][: max(0, int(counts[image]))]
        is_ranked = image_scores > -torch.inf if padded else ~image_scores.isnan()
        order = is_ranked.nonzero()[:, 0]
        order = order[image_scores[order].argsort(descending=True, stable=True)]
        if not padded:
            order = torch.cat([order, image_scores.isnan().nonzero()[:, 0]])
        sorted_groups = None if groups is None else groups[image][order]
        chosen = order[survivors(boxes[image][order], sorted_groups, threshold, limit)]
        slots = torch.arange(chosen.shape[0], device=chosen.device)
        indices[image][slots] = chosen
        kept_boxes[image][slots] = boxes[image][chosen]
        kept_scores[image][slots] = image_scores[chosen]
        if groups is not None:
            kept_groups[image][slots] = groups[image][chosen]
    return Kept(kept_boxes, kept_scores, None if groups is None else kept_groups, indices, (indices >= 0).sum(-1))


def level_nms(
    boxes: Tensor, logits: Tensor, *, levels: int, threshold: float, limit: int, survivors: Survivors = survivors
) -> Proposals:
    """NMS within each level of [B, levels * N] candidates, and the `limit` best of all that are kept."""
    level = torch.arange(levels, device=boxes.device).repeat_interleave(logits.shape[1] // levels).expand_as(logits)
    kept = greedy_nms(boxes, logits, level, None, threshold=threshold, limit=limit, padded=True, survivors=survivors)
    return Proposals(kept.boxes, torch.where(kept.indices >= 0, kept.scores.sigmoid(), 0), kept.counts)
