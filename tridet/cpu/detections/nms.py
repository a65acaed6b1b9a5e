"""Greedy NMS through torchvision's op, on the tensors' own device."""

from __future__ import annotations

from functools import partial

import torch
import torchvision  # noqa: F401 (registers the op)
from torch import Tensor

from tridet.reference.boxes.box_math import edge_overlap
from tridet.reference.detections import nms as reference

MAX_PAIRS_AT_ONCE = 20_000  # up to this many pairs within groups, one test of all is faster than a call per group


def _by_pairs(boxes: Tensor, group_ranks: Tensor, threshold: float) -> Tensor:
    """Which boxes survive. They are sorted by group and then by score, and each has its rank within its group."""
    later = torch.repeat_interleave(group_ranks)
    better = later - (group_ranks.cumsum(0)[later] - torch.arange(len(later), device=later.device))
    intersection, union = edge_overlap(boxes.index_select(0, better).unbind(1), boxes.index_select(0, later).unbind(1))
    conflicts = (intersection / union > threshold).nonzero()[:, 0]
    better = better[conflicts]
    later = later[conflicts]
    alive = torch.ones_like(group_ranks, dtype=torch.bool)
    while True:  # the greedy result is the only fixed point
        updated = torch.ones_like(alive).index_fill_(0, later[alive[better]], False)
        if torch.equal(updated, alive):
            return alive
        alive = updated


def _within_groups(boxes: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    """The boxes are sorted, and torchvision's sort is stable, so equal scores keep them so."""
    suppress = torch.ops.torchvision.nms.default
    scores = boxes.new_zeros(len(boxes))
    if groups is None:
        return suppress(boxes, scores, threshold)
    groups, by_group = groups.sort(stable=True)
    boxes = boxes.index_select(0, by_group)
    group_ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
    if group_ranks.sum() <= MAX_PAIRS_AT_ONCE:
        return by_group[_by_pairs(boxes, group_ranks, threshold)].sort().values
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
    parts = zip(by_group.split(sizes), boxes.split(sizes), scores.split(sizes))
    kept = [indices[suppress(group_boxes, zeros, threshold)] for indices, group_boxes, zeros in parts]
    return torch.cat(kept).sort().values


def survivors(boxes: Tensor, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    """Later boxes cannot change the first `limit` survivors, so try without them."""
    threshold = torch.tensor(threshold, dtype=boxes.dtype, device="cpu").item()  # torchvision compares in float64
    tried = 3 * limit
    while True:
        kept = _within_groups(boxes[:tried], None if groups is None else groups[:tried], threshold)
        if len(kept) >= limit or tried >= len(boxes):
            return kept[:limit]
        tried *= max(3, 2 * limit // len(kept))


greedy_nms = partial(reference.greedy_nms, survivors=survivors)
level_nms = partial(reference.level_nms, survivors=survivors)
