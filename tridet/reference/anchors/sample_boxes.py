"""Balanced sampling: the positives with the highest random keys, then the negatives with the highest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.structures import BACKGROUND, IGNORED
from tridet.reference.boxes.box_coding import encode


class Samples(NamedTuple):
    """Each image's positives, then its negatives, then padding."""

    indices: Tensor  # [B, S] into the anchors; 0 for padding
    boxes: Tensor  # [B, S, 4] those anchors; zeros for padding
    matches: Tensor  # [B, S] into that image's boxes; -1 for a negative, -2 for padding
    labels: Tensor  # [B, S] a positive's class, from 0; otherwise -1
    deltas: Tensor  # [B, S, 4] a positive's box, encoded against its anchor; otherwise zeros
    counts: Tensor  # [B] positives and negatives
    positives: Tensor  # [B]


def sample_boxes(
    anchors: Tensor,
    matches: Tensor,
    random: Tensor,
    boxes: Tensor,
    labels: Tensor,
    *,
    samples: int,
    most_positives: int,
    weights: Sequence[float],
    first_label: int,
) -> Samples:
    """`random` has a key from 0 up for each of the [B, A] matches."""
    foreground = (matches >= 0) & (matches < labels.shape[1])
    background = matches == BACKGROUND
    if first_label == 1:
        label = torch.where(foreground, labels.gather(1, (matches * foreground).long()), -1)
        foreground = label > 0
        background = background | (label == 0)
    drawn = torch.where(torch.stack([foreground, background], 1), random[:, None], -1).topk(samples)  # [B, 2, S]
    positives = (drawn.values[:, 0, :most_positives] >= 0).sum(1)
    counts = (positives + (drawn.values[:, 1] >= 0).sum(1)).clamp(max=samples)

    slot = torch.arange(samples, device=matches.device)
    positive = slot < positives[:, None]
    taken = slot < counts[:, None]
    source = torch.where(positive, slot, samples + slot - positives[:, None])
    indices = drawn.indices.flatten(1).gather(1, source) * taken
    sampled = anchors.expand(*matches.shape, 4).gather(1, indices[..., None].expand(-1, -1, 4))
    row = matches.gather(1, indices).long() * positive
    deltas = encode(boxes.take_along_dim(row[..., None], 1), sampled, weights)
    return Samples(
        indices=indices,
        boxes=torch.where(taken[..., None], sampled, 0),
        matches=torch.where(positive, row, torch.where(taken, BACKGROUND, IGNORED)),
        labels=torch.where(positive, labels.gather(1, row) - first_label, -1),
        deltas=torch.where(positive[..., None], deltas, 0),
        counts=counts,
        positives=positives,
    )
