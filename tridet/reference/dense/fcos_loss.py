"""FCOS's three losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.core.levels import Level
from tridet.core.structures import Targets, unknown_label
from tridet.reference.boxes.box_math import iou_loss
from tridet.reference.dense.class_loss import ClassSums, cross_entropy, sum_class_losses
from tridet.reference.dense.fcos_assign import choose_boxes, distances_of, labels_of
from tridet.reference.dense.locations import around_origin, as_rows, centerness, per_location
from tridet.reference.reduction import Losses, divide


def fcos_loss(
    logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    centerness_logits: Sequence[Tensor],
    boxes: Tensor,
    labels: Tensor,
    counts: Tensor,
    *,
    levels: Sequence[Level],
    closed: bool,
    class_loss: ClassLoss,
    box_loss: str,
    weighted: bool,
    choose_boxes: Callable[..., Tensor] = choose_boxes,
    sum_class_losses: ClassSums = sum_class_losses,
) -> Losses:
    """Class, box and, given its logits, center-ness. `tridet.cpu` passes faster forms of the last two arguments."""
    targets = Targets(boxes, labels, counts)
    box_index = choose_boxes(targets, levels, closed)
    positive = box_index >= 0
    true_sides = distances_of(box_index, boxes, levels)
    quality = centerness(true_sides)

    classes = logits[0].shape[1]
    class_sum = sum_class_losses(logits, labels_of(box_index, labels), quality, classes, class_loss).sum()
    class_sum = class_sum + torch.where(unknown_label(targets, classes), torch.nan, 0)

    predicted = as_rows(distances, 4) * per_location(levels, "unit", boxes)[:, None]
    predicted = torch.where(positive[..., None], predicted, 1)
    weight = positive * quality if weighted else positive
    box_sum = (weight * iou_loss(around_origin(predicted), around_origin(true_sides), box_loss)).sum()
    if not centerness_logits:
        return divide([class_sum, box_sum], [positive.sum(), weight.sum()])

    logit = torch.where(positive, as_rows(centerness_logits, 1)[..., 0], 0)
    centerness_sum = (positive * cross_entropy(logit, quality.to(logit.dtype))).sum()
    return divide([class_sum, box_sum, centerness_sum], [positive.sum(), weight.sum(), positive.sum()])
