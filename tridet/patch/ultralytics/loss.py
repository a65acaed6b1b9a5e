"""tridet's losses with the arguments and results of the `loss` of an Ultralytics criterion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet import ops
from tridet.ops.dense.dense_assign import assign
from tridet.ops.dense.group_rows import group_rows
from tridet.ops.dense.inputs import checked_inputs
from tridet.ops.instances.keypoint_loss import keypoint_loss
from tridet.ops.instances.mask_loss import MOST_PROTOTYPES, mask_loss
from tridet.patch.ultralytics.targets import Batch, Criterion, constant, padded_targets

# `scores` [B, classes, L], `boxes` [B, 4 * bins, L], and the maps `feats`, for their shapes. For masks,
# `mask_coefficient` [B, C, L] and `proto` [B, C, H, W]. For poses, `kpts` [B, K * 2 or K * 3, L].
Predictions = Mapping[str, Any]
# For training, and for the log. Early 8.4 releases log a tensor.
Losses = tuple[Tensor, dict[str, Tensor] | Tensor]

DETECTION, MASKS, POSES = "v8DetectionLoss", "v8SegmentationLoss", "v8PoseLoss"
# By the criterion's class, the setting that holds each loss's gain. The last of the masks' losses is always 0.
GAINS = {
    DETECTION: ("box", "cls", "dfl"),
    MASKS: ("box", "box", "cls", "dfl", "box"),
    POSES: ("box", "pose", "kobj", "cls", "dfl"),
}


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


def why_unfit(preds: Predictions) -> str | None:
    """What stands against tridet's loss in a head's outputs, which the criterion itself does not show."""
    prototypes = preds.get("proto")
    if isinstance(prototypes, tuple):
        return "the head also predicts semantic masks"
    if prototypes is not None and prototypes.shape[1] > MOST_PROTOTYPES:
        return f"the head has more than {MOST_PROTOTYPES} prototypes"
    return None


def gains_of(criterion: Criterion, images: int, device: torch.device) -> Tensor:
    """Each loss's gain, times the batch size."""
    gains = [images * getattr(criterion.hyp, name) for name in GAINS[type(criterion).__name__]]
    return constant(tuple(gains), torch.float32, device)


def fused_loss(criterion: Criterion, rule: Rule, preds: Predictions, batch: Batch) -> Losses:
    """The losses times their gains and the batch size, and then without that last factor or a gradient."""
    scores = preds["scores"]
    images = scores.shape[0]
    shapes = [level.shape[2:] for level in preds["feats"]]
    size = shapes[0][0] * rule.strides[0], shapes[0][1] * rule.strides[0]
    targets = padded_targets(criterion, batch, images, scores.device, padding=int(batch["batch_idx"].numel() == 0))
    rows = group_rows(targets["bboxes"], targets["cls"], targets["batch_idx"], scores, size[::-1])
    dense = scores, preds["boxes"], rows, rule.strides, rule.config
    kind = type(criterion).__name__
    assignment = None
    after_box: list[Tensor] = []
    last: list[Tensor] = []
    if kind != DETECTION:
        inputs = checked_inputs(*dense, shapes)
        assignment = assign(inputs, rule.config)
        assigned = assignment.box_index, rows
        if kind == MASKS:
            masks, prototypes = targets["masks"], preds["proto"]
            if prototypes.shape[2:] != masks.shape[1:]:
                prototypes = F.interpolate(prototypes, masks.shape[1:], mode="bilinear")
            indexed = bool(criterion.overlap)
            after_box = [mask_loss(preds["mask_coefficient"], prototypes, masks, *assigned, size, indexed=indexed)]
            last = [torch.zeros_like(after_box[0])]
        else:
            sigmas = criterion.keypoint_loss.sigmas
            after_box = [*keypoint_loss(preds["kpts"], targets["keypoints"], sigmas, *assigned, inputs.levels, size)]
    class_loss, box_loss, distance_loss = ops.dense_loss(*dense, assignment=assignment, level_shapes=shapes).values()
    losses = torch.stack([box_loss, *after_box, class_loss, distance_loss, *last])
    trained = losses * gains_of(criterion, images, scores.device)
    logged = trained.detach() / images
    names = getattr(criterion, "loss_names", None)
    return trained, logged if names is None else dict(zip(names, logged.unbind()))
