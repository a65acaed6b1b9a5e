"""The box head's (proposal, class) pairs that pass the threshold, decoded and clipped."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.reference.boxes.box_coding import clip, decode
from tridet.reference.detections.dense_candidates import Candidates


def roi_candidates(
    proposals: Tensor,
    image_sizes: Tensor,
    counts: Tensor,
    logits: Tensor,
    deltas: Tensor,
    *,
    slots: int,
    threshold: float,
    min_size: float,
    weights: Sequence[float],
    first_label: int,
) -> Candidates:
    """Each of the [B, R] proposals has `slots` for its classes that pass, in order of class."""
    shape = proposals.shape[:2]
    scores = logits.to(proposals.dtype).softmax(1)[:, 1:].unflatten(0, shape)  # [B, R, classes]
    valid = torch.arange(shape[1], device=counts.device) < counts[:, None]
    passes = (scores > threshold) & valid[..., None]
    label = passes.int().argsort(dim=2, descending=True, stable=True)[..., :slots]
    class_deltas = deltas.view(*shape, logits.shape[1], 4).gather(2, (label + 1)[..., None].expand(-1, -1, -1, 4))
    boxes = decode(class_deltas, proposals[:, :, None], weights)
    boxes, large_enough = clip(boxes, image_sizes[:, None, None], min_size)
    scores = torch.where(passes.gather(2, label) & large_enough, scores.gather(2, label), -torch.inf)
    return Candidates(boxes.flatten(1, 2), scores.flatten(1), label.flatten(1) + first_label)
