"""Choosing the anchors or proposals that a step trains on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tridet.core.structures import TargetsLike
from tridet.ops.anchors.match_boxes import checked_anchors
from tridet.ops.checks import check_tensor
from tridet.ops.op import Op
from tridet.reference.anchors import sample_boxes as reference
from tridet.reference.anchors.sample_boxes import Samples


def _samples(
    anchors: Tensor, matches: Tensor, random: Tensor, boxes: Tensor, labels: Tensor, **options: Any
) -> Samples:
    images = matches.shape[0]
    each = (images, options["samples"])
    return Samples(
        indices=labels.new_empty(each),
        boxes=boxes.new_empty((*each, 4)),
        matches=labels.new_empty(each),
        labels=labels.new_empty(each),
        deltas=boxes.new_empty((*each, 4)),
        counts=labels.new_empty(images),
        positives=labels.new_empty(images),
    )


_sample_boxes = Op("anchors.sample_boxes.sample_boxes", reference.sample_boxes, _samples)


def sample_boxes(
    anchors: Tensor,
    matches: Tensor,
    targets: TargetsLike,
    samples: int,
    positive_fraction: float,
    weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    *,
    first_label: int = 0,
) -> Samples:
    """Draw positives and negatives uniformly from torch's generator, without replacement.

    Args:
        anchors: [A, 4] for all images, or [B, A, 4].
        matches: [B, A] from `match_boxes`.
        samples: The most to draw per image. S is this or A, whichever is less.
        positive_fraction: The largest share of `samples` that may be positives. Negatives fill the rest.
        weights: Of the encoded x, y, width and height.
        first_label: 1 for torchvision's numbering, in which label 0 is background and a negative one is ignored.
    """
    anchors, (boxes, labels, _) = checked_anchors(anchors, targets)
    check_tensor("matches", matches, (boxes.shape[0], anchors.shape[-2]), anchors)
    if samples < 1 or not 0 <= positive_fraction <= 1:
        raise ValueError(f"samples must be positive and positive_fraction from 0 to 1: {samples}, {positive_fraction}")
    if len(weights) != 4 or first_label not in (0, 1):
        raise ValueError(f"weights must be four numbers and first_label 0 or 1: {weights}, {first_label}")
    random = torch.randint(2**31 - 1, matches.shape, dtype=torch.int32, device=matches.device)
    return _sample_boxes(
        anchors,
        matches.int().contiguous(),
        random,
        boxes,
        labels,
        samples=min(samples, matches.shape[1]),
        most_positives=min(int(samples * positive_fraction), matches.shape[1]),
        weights=tuple([float(weight) for weight in weights]),
        first_label=first_label,
    )
