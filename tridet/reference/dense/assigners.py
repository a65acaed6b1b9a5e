"""The rules of ATSS, task-aligned assignment and dynamic k, for one image with N boxes and L locations.

Each ground-truth box claims some locations. A location with several claims goes to the box of highest priority there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.dense_config import ATSS, Assigner, DynamicK, TaskAligned
from tridet.core.levels import Level
from tridet.core.structures import BACKGROUND
from tridet.reference.boxes.box_math import iou_and_penalty
from tridet.reference.dense.class_loss import quality_focal
from tridet.reference.dense.locations import around_origin, centerness, from_centre, is_inside, side_distances
from tridet.reference.dense.reach import Reach, extent_of, reaches

LEAST_LOG = -100.0  # where PyTorch's binary cross-entropy clamps


class Predictions(NamedTuple):
    """One image's predictions."""

    logits: Tensor  # [L, classes]
    boxes: Tensor  # [L, 4] in pixels, counted from each location
    objectness: Tensor | None  # [L] logits
    points: Tensor  # [L, 2]
    strides: Tensor  # [L]
    levels: Sequence[Level]
    pool: Tensor  # [L]: whether any box admits the location
    reach: Reach | None  # None where the rule takes no account of the bins


class Claims(NamedTuple):
    claimed: Tensor  # [N, L] bool
    priority: Tensor  # [N, L]; -inf where the box cannot win a conflict


def _best(scores: Tensor, top_k: int, counts: Tensor | None = None) -> Tensor:
    """A mask of each row's `top_k` scores, or of the best `counts` [N, 1]. Ties go to the first; -inf never wins."""
    top = scores.topk(min(top_k, scores.shape[1])).values
    if counts is None:
        counts = torch.full_like(top[:, :1], top.shape[1], dtype=torch.int64)
    last = top.gather(1, counts - 1)
    above = scores > last
    tied = (scores == last) & (last > -torch.inf)
    return above | (tied & (tied.cumsum(1) <= counts - above.sum(1, keepdim=True)))


def _is_inside(head: Predictions, boxes: Tensor, margin: float = 0.0, grown: Tensor | None = None) -> Tensor:
    """[N, L]. A slender box counts as holding every location whose cell it overlaps. `grown` stands in for the box."""
    margins: float | Tensor = margin
    if head.reach is not None:
        margins = torch.where(extent_of(boxes, head.levels, head.reach).slender, -0.5 * head.strides, margin)
    return is_inside(boxes if grown is None else grown, head.points, margins)


def _reaches(head: Predictions, boxes: Tensor) -> Tensor | bool:
    """[N, L]: whether the location's bins can describe the box."""
    if head.reach is None:
        return True
    extent = extent_of(boxes, head.levels, head.reach)
    return reaches(side_distances(boxes, head.points), head.strides, extent, head.reach)


def _overlap(head: Predictions, boxes: Tensor, kind: str = "iou") -> Tensor:
    """The IoU or CIoU of each location's predicted box with [N, 1, 4] or [L, 4] boxes; 0 if negative or NaN."""
    iou, penalty = iou_and_penalty(head.boxes, around_origin(side_distances(boxes, head.points)), kind)
    if head.reach is not None and kind == "ciou":  # whose aspect term would leave a slender box no positive overlap
        penalty = torch.where(extent_of(boxes, head.levels, head.reach).slender, 0, penalty)
    return (iou - penalty).nan_to_num(0, 0, 0).clamp(min=0)


def _iou_quality(
    head: Predictions, boxes: Tensor, labels: Tensor, box_index: Tensor, _: Assigner
) -> tuple[Tensor, Tensor]:
    return box_index, _overlap(head, boxes[box_index.clamp(min=0)])


def _atss_claims(head: Predictions, boxes: Tensor, labels: Tensor, atss: ATSS) -> Claims:
    distances = from_centre(boxes, head.points).square().sum(2)
    by_level = distances.split([level.height * level.width for level in head.levels], 1)
    candidates = torch.cat([_best(-level, atss.top_k) for level in by_level], 1)
    half = (0.5 * atss.anchor_side * head.strides)[:, None]
    iou, _ = iou_and_penalty(torch.cat([head.points - half, head.points + half], 1), boxes, "iou", eps=0)
    # Counted from the highest, so that equal IoUs reach their own mean exactly.
    shifted = iou - (iou * candidates).amax(1, keepdim=True)
    count = candidates.sum(1, keepdim=True)
    mean = (shifted * candidates).sum(1, keepdim=True) / count
    variance = ((shifted - mean).square() * candidates).sum(1, keepdim=True) / (count - 1).clamp(min=1)
    eligible = candidates & _is_inside(head, boxes, atss.margin) & _reaches(head, boxes)
    claims = eligible & (shifted >= mean + variance.sqrt())
    if head.reach is not None:  # a long box's best anchors may all be on levels that do not span it
        is_stranded = extent_of(boxes, head.levels, head.reach).long & ~claims.any(1, keepdim=True)
        claims = torch.where(is_stranded, eligible, claims)
    return Claims(claims, torch.where(claims, iou, -torch.inf))


def _atss_quality(
    head: Predictions, boxes: Tensor, labels: Tensor, box_index: Tensor, atss: ATSS
) -> tuple[Tensor, Tensor]:
    if atss.quality == "iou":
        return _iou_quality(head, boxes, labels, box_index, atss)
    return box_index, centerness(side_distances(boxes[box_index.clamp(min=0)], head.points))


def _alignment(logits: Tensor, overlap: Tensor, aligned: TaskAligned) -> Tensor:
    return (torch.exp(aligned.alpha * F.logsigmoid(logits)) * overlap**aligned.beta).nan_to_num(0)


def _grown(boxes: Tensor, below: float, to: float) -> Tensor:
    starts, ends = boxes.split(2, -1)
    small = ends - starts < below
    centres = (starts + ends) * 0.5
    return torch.cat([torch.where(small, centres - to / 2, starts), torch.where(small, centres + to / 2, ends)], -1)


def _aligned_claims(head: Predictions, boxes: Tensor, labels: Tensor, aligned: TaskAligned) -> Claims:
    inside = _is_inside(head, boxes, aligned.margin, _grown(boxes, aligned.grow_below, aligned.grow_to))
    overlap = _overlap(head, boxes, aligned.overlap) * _reaches(head, boxes)
    scores = _alignment(head.logits.T[labels], overlap, aligned)
    ranked = (scores > 0) & (inside | aligned.rank_outside)
    claims = _best(torch.where(ranked, scores, -torch.inf), aligned.top_k) & inside
    rivals = {"claimants": claims, "inside": inside, "all": overlap > 0}[aligned.rivals]
    return Claims(claims, torch.where(rivals, overlap, -torch.inf))


def _aligned_quality(
    head: Predictions, boxes: Tensor, labels: Tensor, box_index: Tensor, aligned: TaskAligned
) -> tuple[Tensor, Tensor]:
    """A box's scores, scaled so that the highest is about equal to its highest overlap."""
    row = box_index.clamp(min=0)

    def best_of_box(values: Tensor, among: Tensor) -> Tensor:
        return values.new_zeros(boxes.shape[0]).scatter_reduce(0, row, values * among, "amax")[row]

    overlap = _overlap(head, boxes[row], aligned.overlap)
    scores = _alignment(head.logits.gather(1, labels[row, None])[:, 0], overlap, aligned)
    positive = box_index >= 0
    best_score = best_of_box(scores, positive)
    if aligned.one_to_one:
        earliness = torch.arange(row.shape[0], 0, -1, device=row.device)
        positive = earliness == best_of_box(earliness, positive & (scores == best_score))
    quality = scores * best_of_box(overlap, positive) / (best_score + aligned.eps)
    return torch.where(positive, box_index, BACKGROUND), quality


def _is_central(head: Predictions, boxes: Tensor, radius: float) -> Tensor:
    return from_centre(boxes, head.points).abs().amax(2) < radius * head.strides


def _dynamic_admits(head: Predictions, boxes: Tensor, dynamic: DynamicK) -> Tensor:
    central = _is_central(head, boxes, dynamic.radius)
    inside = _is_inside(head, boxes)
    return {"central": central, "inside": inside, "either": central | inside}[dynamic.pool]


def _class_cost(head: Predictions, labels: Tensor, iou: Tensor, kind: str) -> Tensor:
    """Summed over classes: every class as background, except the box's class."""
    if kind == "quality_focal":
        as_background = quality_focal(head.logits, torch.zeros_like(head.logits))
        as_label = quality_focal(head.logits.T[labels], iou)
    else:
        objectness = 1.0 if head.objectness is None else head.objectness.sigmoid()[:, None]
        scores = (head.logits.sigmoid() * objectness).sqrt()
        as_background = -(1 - scores).log().clamp(min=LEAST_LOG)
        as_label = -scores.T[labels].log().clamp(min=LEAST_LOG)
    return as_background.sum(1) - as_background.T[labels] + as_label


def _prior(head: Predictions, boxes: Tensor, dynamic: DynamicK) -> Tensor:
    if dynamic.prior == "distance":
        return 10 ** (from_centre(boxes, head.points).square().sum(2).sqrt() / head.strides - dynamic.radius)
    likely = _is_central(head, boxes, dynamic.radius)
    if dynamic.prior == "both":
        likely = likely & is_inside(boxes, head.points)
    return ~likely * dynamic.penalty


def _dynamic_claims(head: Predictions, boxes: Tensor, labels: Tensor, dynamic: DynamicK) -> Claims:
    pool = head.pool & _reaches(head, boxes)
    iou = _overlap(head, boxes) * pool
    cost = _class_cost(head, labels, iou, dynamic.class_cost) - dynamic.iou_weight * (iou + dynamic.eps).log()
    cost = cost + _prior(head, boxes, dynamic)
    priority = torch.where(pool & (cost < torch.inf), -cost, -torch.inf)
    top_k = min(dynamic.top_k, iou.shape[1])
    counts = iou.topk(top_k).values.sum(1, keepdim=True).long().clamp(1, top_k)
    return Claims(_best(priority, top_k, counts), priority)


class Rule(NamedTuple):
    """Each function takes the `Predictions` first and the assigner last."""

    claims: Callable[..., Claims]  # of [N, 1, 4] boxes and their [N] labels
    finish: Callable[..., tuple[Tensor, Tensor]]  # from boxes, labels and [L] winners: the box index and its quality
    admits: Callable[..., Tensor] | None = None  # [N, L] for [N, 1, 4] boxes, where the boxes share a pool


RULES = {
    "atss": Rule(_atss_claims, _atss_quality),
    "task_aligned": Rule(_aligned_claims, _aligned_quality),
    "dynamic_k": Rule(_dynamic_claims, _iou_quality, _dynamic_admits),
}
