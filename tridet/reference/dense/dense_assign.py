"""Assignment by one of the rules in `assigners.py`. Image b has the boxes from `starts[b]` to `ends[b]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.core.dense_config import Assigner, make_assigner
from tridet.core.levels import Level
from tridet.core.structures import BACKGROUND, IGNORED, Assignment
from tridet.reference.dense.assigners import RULES, Claims, Predictions
from tridet.reference.dense.expected_distances import expected_distances
from tridet.reference.dense.locations import around_origin, as_rows, is_inside, per_location, points
from tridet.reference.dense.reach import Reach


class GroundTruth(NamedTuple):
    """Rows of the batch's targets, as one image sees them."""

    boxes: Tensor  # [N, 4]
    labels: Tensor  # [N], clamped to the classes
    usable: Tensor  # [N]: it is in this image, has a class, and has a finite area
    regions: Tensor  # [N]: it is in this image, and is labelled `IGNORED`


def pool_of(head: Predictions, truth: GroundTruth, assigner: Assigner) -> Tensor:
    admits = RULES[assigner.rule].admits
    if admits is None:
        return head.pool
    return (admits(head, truth.boxes[:, None], assigner) & truth.usable[:, None]).any(0)


def claims_of(head: Predictions, truth: GroundTruth, assigner: Assigner) -> Claims:
    usable = truth.usable[:, None]
    claimed, priority = RULES[assigner.rule].claims(head, truth.boxes[:, None], truth.labels, assigner)
    return Claims(claimed & usable, torch.where(usable, priority, -torch.inf))


def in_regions(head: Predictions, truth: GroundTruth) -> Tensor:
    return (is_inside(truth.boxes[:, None], head.points) & truth.regions[:, None]).any(0)


def settle(head: Predictions, truth: GroundTruth, winner: Tensor, ignored: Tensor, assigner: Assigner) -> Assignment:
    """One image's assignment, from each location's winning box or `BACKGROUND`."""
    box_index, quality = RULES[assigner.rule].finish(head, truth.boxes, truth.labels, winner, assigner)
    positive = box_index >= 0
    box_index = box_index.masked_fill(ignored & ~positive, IGNORED)
    labels = torch.where(positive, truth.labels[box_index.clamp(min=0)], box_index)
    quality = torch.where(head.boxes.isfinite().all(1), torch.where(positive, quality, 0), torch.nan)
    return Assignment(box_index, labels, quality)


def winners(claim_counts: Tensor, only_claimant: Tensor, top_rival: Tensor) -> Tensor:
    return torch.where(claim_counts > 1, top_rival, torch.where(claim_counts == 1, only_claimant, BACKGROUND))


def assign_image(head: Predictions, truth: GroundTruth, start: Tensor, end: Tensor, assigner: Assigner) -> Assignment:
    """The assignment of the image whose rows run from `start` to `end`. Its box indices count from `start`."""
    head = head._replace(pool=pool_of(head, truth, assigner))
    claimed, priority = claims_of(head, truth, assigner)
    winner = winners(claimed.sum(0), claimed.byte().argmax(0), priority.argmax(0))
    box_index, labels, quality = settle(head, truth, winner, in_regions(head, truth), assigner)
    return Assignment(torch.where(box_index >= 0, box_index - start, box_index), labels, quality)


def dense_assign(
    logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    objectness: Sequence[Tensor],
    boxes: Tensor,
    labels: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    levels: Sequence[Level],
    reach: Reach | None,
    assign_image: Callable[..., Assignment] = assign_image,
    **fields: Any,
) -> Assignment:
    """`fields` are the assigner's. `tridet.cpu` passes a form of `assign_image` that needs less memory."""
    assigner = make_assigner(**fields)
    classes = logits[0].shape[1]
    sides = boxes[:, 2:] - boxes[:, :2]
    usable = (labels >= 0) & (labels < classes) & (sides > 0).all(1) & sides.prod(1).isfinite()
    row = torch.arange(labels.shape[0], device=labels.device)
    strides = per_location(levels, "unit", boxes)
    locations = points(levels, boxes)
    first_bin = reach.first_bin if reach else 0.0
    images = []
    for image, (start, end) in enumerate(zip(starts, ends)):
        in_image = (row >= start) & (row < end)
        truth = GroundTruth(boxes, labels.clamp(0, classes - 1), usable & in_image, (labels == IGNORED) & in_image)
        predicted = as_rows(expected_distances(_of_image(distances, image), first_bin=first_bin), 4)[0]
        head = Predictions(
            logits=as_rows(_of_image(logits, image), classes)[0].to(predicted.dtype),
            boxes=around_origin(predicted * strides[:, None]),
            objectness=as_rows(_of_image(objectness, image), 1)[0, :, 0] if objectness else None,
            points=locations,
            strides=strides,
            levels=levels,
            pool=torch.ones_like(strides, dtype=torch.bool),
            reach=reach,
        )
        images.append(assign_image(head, truth, start, end, assigner))
    return Assignment(*[torch.stack(field) for field in zip(*images)])


def _of_image(maps: Sequence[Tensor], image: int) -> list[Tensor]:
    return [level[image : image + 1] for level in maps]
