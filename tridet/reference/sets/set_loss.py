"""The losses of all sets, given their pairs. The D denoising queries come before the Q matched ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.boxes.box_math import iou_loss
from tridet.reference.sets.bin_losses import BinOptions, distillation_losses, distillation_weights, distribution_losses
from tridet.reference.sets.boxes import corners, labels_at, pair_iou, stack_boxes, stack_sets, true_boxes_at
from tridet.reference.sets.class_loss import ClassOptions, class_losses, predicts_object
from tridet.reference.sets.count_pairs import checked_index


def set_loss(
    logits: Sequence[Tensor],
    boxes: Sequence[Tensor],
    bin_logits: Tensor | None,
    bin_targets: Sequence[Tensor],
    true_boxes: Tensor,
    labels: Tensor,
    starts: Tensor,
    ends: Tensor,
    image_sizes: Tensor | None,
    box_index: Tensor,
    shared_index: Tensor,
    counts: Tensor,
    *,
    class_loss: ClassOptions,
    bin_options: BinOptions | None,
    union: bool,
    iou_eps: float,
    clamp: bool,
    ranks: float,
    cardinality: bool,
) -> Tensor:
    """[K, S] losses of the matched queries, and below them K more rows if there are denoising queries.

    The rows are class, L1 and GIoU; with bins, distribution and distillation; and with `cardinality`, the mean error
    in an image's number of objects. `shared_index` and `counts` are from `count_pairs`, the latter summed over `ranks`.
    `bin_targets` is empty without bins, and else the references, teacher and teacher's class logits of a `SetBins`.
    """
    sets, _, queries = box_index.shape
    length = shared_index.shape[1]
    leading = length - queries
    all_logits = stack_sets(logits, length)
    all_boxes = stack_boxes(boxes, length, clamp)
    present = stack_sets([torch.ones_like(part[..., :1]) for part in boxes], length)[..., 0] > 0
    shared = shared_index.expand(sets, -1, -1)
    class_index = torch.cat([shared[..., :leading], checked_index(box_index, starts, ends)], 2)
    index = shared if union else class_index
    paired = index >= 0
    is_denoising = torch.arange(length, device=index.device) < leading
    class_count, box_count, pairs, total = counts[is_denoising.long()].permute(2, 1, 0)[
        :, :, None
    ]  # each [S, 1, D + Q]
    class_scale = ranks / class_count.masked_fill(class_count == 0, 1)
    box_scale = ranks / box_count.masked_fill(box_count == 0, 1)

    iou = pair_iou(all_boxes, true_boxes_at(class_index, true_boxes, starts, image_sizes), class_index, iou_eps)
    losses = [class_scale * class_losses(all_logits, labels_at(class_index, labels, starts), iou, class_loss)]

    truth = true_boxes_at(index, true_boxes, starts, image_sizes)
    predicted = torch.where(paired[..., None], all_boxes, truth)
    diverged = torch.where(all_boxes.isfinite().all(3), 0, torch.nan)  # reaches the loss, paired or not
    for loss in ((predicted - truth).abs().sum(3), iou_loss(corners(predicted), corners(truth), "giou", iou_eps)):
        losses.append(box_scale * torch.where(paired, loss, 0) + diverged)

    if bin_logits is not None and bin_options is not None:
        references, teacher, teacher_class_logits = map(widen, bin_targets)
        layers = bin_logits.shape[0]
        sides = widen(bin_logits).unflatten(3, (4, -1))
        iou = pair_iou(all_boxes, truth, index, iou_eps)[:layers]
        paired = paired[:layers]
        origins = torch.where(paired[..., None], references, 0.5)
        entropy = distribution_losses(sides, origins, truth[:layers], bin_options)
        distribution = box_scale[:layers] * torch.where(paired, iou * entropy, 0)
        weight = torch.where(paired, iou, teacher_class_logits.amax(2).sigmoid())
        weight = weight * ranks * distillation_weights(paired, pairs[:layers], total[:layers])
        divergence = distillation_losses(sides, teacher.unflatten(2, (4, -1)), bin_options.temperature)
        losses += [F.pad(loss, (0, 0, 0, 0, 0, sets - layers)) for loss in (distribution, weight * divergence)]

    by_query = torch.where(present, torch.stack(losses), 0)
    rows = []
    for section in [slice(leading, None), slice(leading)] if leading else [slice(None)]:
        rows.append(by_query[..., section].sum((2, 3)))
        if cardinality:
            objects = (predicts_object(all_logits, class_loss.kind) & present)[..., section].sum(2)
            rows.append((objects - (ends - starts)).abs().to(by_query.dtype).mean(1)[None])
    return torch.cat(rows)
