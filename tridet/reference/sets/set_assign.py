"""Hungarian matching of queries to boxes. Image b has the true boxes from `starts[b]` to `ends[b]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.reference.boxes.box_math import iou_and_penalty
from tridet.reference.sets.boxes import (
    as_fractions,
    corners,
    labels_at,
    pair_iou,
    stack_boxes,
    stack_sets,
    true_boxes_at,
)
from tridet.reference.sets.linear_assignment import solve

LOG_EPS = 1e-8


class Costs(NamedTuple):
    class_weight: float
    l1_weight: float
    giou_weight: float
    alpha: float
    gamma: float
    iou_eps: float


class PairTargets(NamedTuple):
    labels: Tensor  # [S, B, Q]
    quality: Tensor  # [S, B, Q]


def pair_costs(logits: Tensor, boxes: Tensor, true_boxes: Tensor, labels: Tensor, costs: Costs, kind: str) -> Tensor:
    """[S, Q, N] for one image's [S, Q, classes] logits and [S, Q, 4] boxes. NaN for a label that has no class."""
    known = (labels >= 0) & (labels < logits.shape[2])
    if kind == "softmax":
        class_cost = -logits.softmax(2)[..., labels * known]
    else:
        own = logits[..., labels * known]
        p = own.sigmoid()
        not_p = (-own).sigmoid()
        as_background = -(1 - costs.alpha) * p**costs.gamma * (not_p + LOG_EPS).log()
        as_object = -costs.alpha * not_p**costs.gamma * (p + LOG_EPS).log()
        class_cost = as_object - as_background
    l1 = sum((boxes[..., side, None] - true_boxes[:, side]).abs() for side in range(4))
    iou, penalty = iou_and_penalty(corners(boxes)[:, :, None], corners(true_boxes), "giou", costs.iou_eps)
    total = costs.class_weight * class_cost + costs.l1_weight * l1 - costs.giou_weight * (iou - penalty)
    return torch.where(known, total, torch.nan)


def set_assign(
    logits: Sequence[Tensor],
    boxes: Sequence[Tensor],
    true_boxes: Tensor,
    labels: Tensor,
    starts: Tensor,
    ends: Tensor,
    image_sizes: Tensor | None,
    *,
    queries: int,
    groups: int,
    class_cost: str,
    costs: Costs,
    non_finite_cost: str,
    clamp: bool,
) -> Tensor:
    """[S, B, queries]: the box of each of the last `queries` queries, or -1."""
    all_logits = stack_sets(logits, queries).detach()
    all_boxes = stack_boxes(boxes, queries, clamp).detach()
    sets = all_logits.shape[0]
    box_index = []
    for image, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        truth = true_boxes[start:end]
        if image_sizes is not None:
            truth = as_fractions(truth, image_sizes[image])
        cost = pair_costs(all_logits[:, image], all_boxes[:, image], truth, labels[start:end], costs, class_cost)
        if non_finite_cost == "zero":
            cost = cost.nan_to_num(0, 0, 0)
        box_index.append(solve(cost.reshape(sets * groups, queries // groups, end - start)).view(sets, queries))
    return torch.stack(box_index, 1)


def pair_targets(
    boxes: Sequence[Tensor],
    box_index: Tensor,
    true_boxes: Tensor,
    labels: Tensor,
    starts: Tensor,
    image_sizes: Tensor | None,
    *,
    iou_eps: float,
    clamp: bool,
) -> PairTargets:
    """The class of each query's box, and their IoU."""
    truth = true_boxes_at(box_index, true_boxes, starts, image_sizes)
    quality = pair_iou(stack_boxes(boxes, box_index.shape[2], clamp), truth, box_index, iou_eps)
    return PairTargets(labels_at(box_index, labels, starts), quality)
