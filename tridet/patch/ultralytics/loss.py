"""`ops.dense_loss` with the arguments and results of an Ultralytics detection criterion's `loss`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet import ops
from tridet.core.structures import upload
from tridet.ops.dense.group_rows import group_rows

Criterion = Any  # a `v8DetectionLoss`
Predictions = Mapping[str, Any]  # see `fused_loss`
# Box, class, and distribution or L1: for training, and for the log. Early 8.4 releases log a tensor.
Losses = tuple[Tensor, dict[str, Tensor] | Tensor]


class Rule(NamedTuple):
    strides: tuple[int, ...]
    config: ops.DenseConfig


def candidate_rules(criterion: Criterion) -> list[Rule]:
    """The criterion's settings with each treatment of small boxes that a release has had, the newest first."""
    strides = tuple(int(stride) for stride in criterion.stride.tolist())
    second_stride = strides[min(1, len(strides) - 1)]
    theirs = criterion.assigner
    rules = []
    for grow_below in (second_stride, strides[0], 0):
        assigner = ops.TaskAligned(
            top_k=theirs.topk,
            alpha=float(theirs.alpha),
            beta=float(theirs.beta),
            eps=float(theirs.eps),
            grow_below=float(grow_below),
            grow_to=float(second_stride),
            one_to_one=theirs.topk2 == 1 and theirs.topk > 1,
        )
        rules.append(Rule(strides, ops.DenseConfig(assigner, l1_loss=criterion.reg_max == 1)))
    return rules


@functools.lru_cache(maxsize=256)
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # training may use what validation cached
        return upload(values, torch.float32, device)


def fused_loss(criterion: Criterion, rule: Rule, preds: Predictions, batch: Mapping[str, Tensor]) -> Losses:
    """The three losses times their gains and the batch size, and then without that last factor or a gradient.

    Args:
        preds: `scores` [B, classes, L], `boxes` [B, 4 * bins, L], and the maps `feats`, for their shapes.
        batch: `bboxes` [T, 4], centres and sizes as fractions of the image; `cls` [T, 1] and `batch_idx` [T].
    """
    scores = preds["scores"]
    shapes = [level.shape[2:] for level in preds["feats"]]
    height, width = (cells * rule.strides[0] for cells in shapes[0])
    boxes, labels, image_index = (batch[name].to(scores.device) for name in ("bboxes", "cls", "batch_idx"))
    targets = group_rows(boxes if boxes.numel() else boxes.reshape(0, 4), labels, image_index, scores, (width, height))
    losses = ops.dense_loss(scores, preds["boxes"], targets, rule.strides, rule.config, level_shapes=shapes)
    class_loss, box_loss, distance_loss = losses.values()
    images = scores.shape[0]
    gains = (images * criterion.hyp.box, images * criterion.hyp.cls, images * criterion.hyp.dfl)
    trained = torch.stack([box_loss, class_loss, distance_loss]) * _constant(gains, scores.device)
    logged = trained.detach() / images
    names = getattr(criterion, "loss_names", None)
    return trained, logged if names is None else dict(zip(names, logged.unbind()))
