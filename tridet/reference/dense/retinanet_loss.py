"""RetinaNet's two losses (Lin et al., 2017): each image's sums over its positives, averaged over the images."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.core.structures import BACKGROUND, Targets, unknown_label
from tridet.reference.boxes.box_coding import decode, encode
from tridet.reference.boxes.box_math import iou_loss
from tridet.reference.dense.class_loss import ClassSums, sum_class_losses
from tridet.reference.dense.fcos_assign import labels_of
from tridet.reference.dense.locations import as_rows
from tridet.reference.reduction import Losses, divide


def retinanet_loss(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Tensor,
    matches: Tensor,
    boxes: Tensor,
    labels: Tensor,
    counts: Tensor,
    *,
    class_loss: ClassLoss,
    box_loss: str,
    weights: Sequence[float],
    sum_class_losses: ClassSums = sum_class_losses,
) -> Losses:
    """`tridet.cpu` passes a faster form of the last argument."""
    box_index = torch.where(matches < labels.shape[1], matches, BACKGROUND).long()
    anchor_labels = labels_of(box_index, labels)
    positive = anchor_labels >= 0
    positives = positive.sum(1).clamp(min=1)

    classes = 4 * logits[0].shape[1] // deltas[0].shape[1]
    class_sums = sum_class_losses(logits, anchor_labels, positive, classes, class_loss)
    class_sums = class_sums + torch.where(unknown_label(Targets(boxes, labels, counts), classes), torch.nan, 0)

    predicted = torch.where(positive[..., None], as_rows(deltas, 4), 0)
    matched = boxes.gather(1, box_index.clamp(min=0)[..., None].expand(-1, -1, 4))
    matched = torch.where(positive[..., None], matched, anchors)
    if box_loss in ("l1", "smooth_l1"):
        true_deltas = torch.where(positive[..., None], encode(matched, anchors, weights), 0).to(predicted.dtype)
        box_losses = F.smooth_l1_loss(predicted, true_deltas, reduction="none", beta=float(box_loss != "l1")).sum(2)
    else:
        box_losses = iou_loss(decode(predicted, anchors, weights), matched, box_loss)
    box_sums = torch.where(positive, box_losses, 0).sum(1)

    images = torch.ones_like(positives).sum()
    return divide([(class_sums / positives).sum(), (box_sums / positives).sum()], [images, images])
