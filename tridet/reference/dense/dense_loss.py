"""The losses of a dense head, given its assignment. Image b has the boxes from `starts[b]` to `ends[b]`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.core.levels import Level
from tridet.core.structures import IGNORED
from tridet.reference.boxes.box_math import iou_loss
from tridet.reference.dense.class_loss import ClassSums, sum_class_losses
from tridet.reference.dense.expected_distances import expected_distances
from tridet.reference.dense.locations import around_origin, as_rows, per_location, points, side_distances
from tridet.reference.reduction import Losses, divide

LEAST_DIVISOR = 1.0


def _any_unknown(labels: Tensor, starts: Tensor, ends: Tensor, classes: int) -> Tensor:
    """Whether an image has a box whose label is neither a class nor `IGNORED`."""
    unknown = (labels != IGNORED) & ((labels < 0) | (labels >= classes))
    before = torch.cat([labels.new_zeros(1), unknown.cumsum(0)])
    return (before[ends] > before[starts]).any()


def _distribution_loss(logits: Tensor, true_sides: Tensor, gap: float) -> Tensor:
    """Distribution focal loss (Li et al., 2020) of [..., 4, bins] logits, for [..., 4] distances in bins."""
    below_last = true_sides.clamp(0, logits.shape[-1] - 1 - gap)[..., None]
    lower = below_last.long()
    log_p = logits.log_softmax(-1)
    return -torch.lerp(log_p.gather(-1, lower), log_p.gather(-1, lower + 1), below_last - lower).mean((-2, -1))


def _l1_loss(predicted: Tensor, true_sides: Tensor, first: Level) -> Tensor:
    left, top, right, bottom = (predicted - true_sides).abs().unbind(-1)
    return ((left + right) / (first.width * first.step_x) + (top + bottom) / (first.height * first.step_y)) / 4


def dense_loss(
    logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    boxes: Tensor,
    labels: Tensor,
    starts: Tensor,
    ends: Tensor,
    box_index: Tensor,
    location_labels: Tensor,
    quality: Tensor,
    class_weights: Tensor | None,
    *,
    levels: Sequence[Level],
    class_loss: ClassLoss,
    class_divisor: str,
    box_loss: str,
    box_weight: str,
    distribution_gap: float,
    first_bin: float,
    l1_loss: bool,
    sum_class_losses: ClassSums = sum_class_losses,
) -> Losses:
    """Class, box, and distribution or L1. `tridet.cpu` passes a faster form of the last argument."""
    classes = logits[0].shape[1]
    row = starts[:, None] + box_index
    positive = (location_labels >= 0) & (location_labels < classes) & (box_index >= 0) & (row < ends[:, None])
    malformed = (location_labels < IGNORED) | ((location_labels >= 0) & ~positive)
    diverged = torch.where(quality.isnan().any(), torch.nan, 0)
    quality = torch.where(positive, quality, 0)

    class_sum = sum_class_losses(logits, location_labels, quality, classes, class_loss, class_weights).sum()
    class_sum = class_sum + torch.where(malformed.any() | _any_unknown(labels, starts, ends, classes), torch.nan, 0)
    class_count = {
        "quality": quality.sum(),
        "positives": positive.sum(),
        "positives_per_image": positive.sum(1).clamp(min=1).sum(),
    }[class_divisor]

    weight = quality if box_weight == "quality" else positive
    if box_weight == "top_probability":
        weight = torch.where(positive, as_rows(logits, classes).detach().amax(2).sigmoid(), 0)
    # Locations that are not positives get harmless numbers, so that they put no NaN into the gradients.
    outputs = torch.where(positive[..., None], as_rows(distances, distances[0].shape[1]), 1)
    strides = per_location(levels, "unit", boxes)[:, None]
    predicted = expected_distances([outputs.mT], first_bin=first_bin)[0].mT * strides
    at = points(levels, boxes)
    assigned = torch.where(positive[..., None], boxes[row * positive], 1)
    true_sides = side_distances(assigned, at)
    losses = [iou_loss(at.repeat(1, 2) + around_origin(predicted), assigned, box_loss) + diverged]
    if outputs.shape[2] > 4:
        in_bins = true_sides / strides - first_bin
        losses.append(_distribution_loss(outputs.unflatten(2, (4, -1)), in_bins, distribution_gap))
    elif l1_loss:
        losses.append(_l1_loss(predicted, true_sides, levels[0]))

    sums = [class_sum] + [(weight * loss).sum() for loss in losses]
    return divide(sums, [class_count] + [weight.sum()] * len(losses), LEAST_DIVISOR)
