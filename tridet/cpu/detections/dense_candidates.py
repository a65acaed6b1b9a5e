"""The top-k pairs without a full sort. As in the kernels, only the top-k anchors' classes are all scored."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from tridet.reference.detections import dense_candidates as reference
from tridet.reference.detections.dense_candidates import Scoring, score


def _top_k_with_ties(scores: Tensor, limit: int) -> Tensor:
    """The ascending indices of the scores above -inf that are in the top `limit`, or tie with the last of those."""
    indices = (scores > -torch.inf).nonzero()[:, 0]
    if len(indices) <= limit:
        return indices
    passing = scores[indices]
    return indices[passing >= passing.topk(limit, sorted=False).values.min()]


def _top_k_pairs(
    logits: Tensor, centerness_logits: Tensor | None, scoring: Scoring, limit: int
) -> tuple[Tensor, Tensor]:
    images, per_cell, classes, _ = logits.shape
    max_logits = logits.amax(2, keepdim=True)
    if max_logits.isnan().any():
        max_logits = logits.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(2, keepdim=True)
    anchor_scores = score(max_logits, centerness_logits, scoring).permute(0, 3, 1, 2).flatten(1)
    scores = anchor_scores.new_full((images, limit), -torch.inf)
    pairs = torch.zeros_like(scores, dtype=torch.int64)
    for image in range(images):
        anchor = _top_k_with_ties(anchor_scores[image], limit)
        cell = anchor // per_cell
        centerness = None if centerness_logits is None else centerness_logits[image, 0, 0, cell, None]
        pair_scores = score(logits[image, anchor % per_cell, :, cell], centerness, scoring).flatten()
        top = _top_k_with_ties(pair_scores, limit)
        top = top[pair_scores[top].argsort(descending=True, stable=True)[:limit]]
        scores[image, : len(top)] = pair_scores[top]
        pairs[image, : len(top)] = anchor[top // classes] * classes + top % classes
    return scores, pairs


dense_candidates = partial(reference.dense_candidates, top_k_pairs=_top_k_pairs)
