"""Assignment by one of the rules in `assigners.py`. Image b owns the boxes from `starts[b]` to `ends[b]`."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.core.levels import Level
from tridet.core.structures import BACKGROUND, IGNORED, Assignment
from tridet.reference.dense.assigners import RULES, Bids, Head, Settings
from tridet.reference.dense.expected_distances import expected_distances
from tridet.reference.dense.locations import around_origin, as_rows, is_inside, per_location, points
from tridet.reference.dense.reach import Reach


class Objects(NamedTuple):
    """Rows of an image's targets."""

    boxes: Tensor  # [N, 4]
    labels: Tensor  # [N], held within the classes
    usable: Tensor  # [N]: it is the image's, has a class, and has a finite area
    regions: Tensor  # [N]: it is the image's, and is labelled `IGNORED`


def objects_of(boxes: Tensor, labels: Tensor, own: Tensor | bool, classes: int) -> Objects:
    sides = boxes[:, 2:] - boxes[:, :2]
    usable = (labels >= 0) & (labels < classes) & (sides > 0).all(1) & sides.prod(1).isfinite()
    return Objects(boxes, labels.clamp(0, classes - 1), usable & own, (labels == IGNORED) & own)


def head_of(
    image: int,
    logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    objectness: Sequence[Tensor],
    levels: Sequence[Level],
    reach: Reach | None,
) -> Head:
    def own(maps: Sequence[Tensor]) -> list[Tensor]:
        return [level[image : image + 1] for level in maps]

    predicted = as_rows(expected_distances(own(distances), first_bin=reach[0] if reach else 0.0), 4)[0]
    strides = per_location(levels, "unit", predicted)
    return Head(
        logits=as_rows(own(logits), logits[0].shape[1])[0].to(predicted.dtype),
        boxes=around_origin(predicted * strides[:, None]),
        objectness=as_rows(own(objectness), 1)[0, :, 0] if objectness else None,
        points=points(levels, predicted),
        strides=strides,
        levels=levels,
        pool=torch.ones_like(strides, dtype=torch.bool),
        reach=reach,
    )


def pool_of(head: Head, objects: Objects, settings: Settings) -> Tensor:
    admits = RULES[settings.rule].admits
    if admits is None:
        return head.pool
    return (admits(head, objects.boxes[:, None], settings) & objects.usable[:, None]).any(0)


def bids_of(head: Head, objects: Objects, settings: Settings) -> Bids:
    usable = objects.usable[:, None]
    claims, amounts = RULES[settings.rule].bids(head, objects.boxes[:, None], objects.labels, settings)
    return Bids(claims & usable, torch.where(usable, amounts, -torch.inf))


def in_regions(head: Head, objects: Objects) -> Tensor:
    return (is_inside(objects.boxes[:, None], head.points) & objects.regions[:, None]).any(0)


def settle(
    head: Head, objects: Objects, claims: Tensor, claimant: Tensor, bidder: Tensor, ignored: Tensor, settings: Settings
) -> Assignment:
    """One image's assignment, from each location's number of claims, its only claimant, and its highest bidder."""
    winner = torch.where(claims > 1, bidder, torch.where(claims == 1, claimant, BACKGROUND))
    box_index, quality = RULES[settings.rule].finish(head, objects.boxes, objects.labels, winner, settings)
    positive = box_index >= 0
    box_index = box_index.masked_fill(ignored & ~positive, IGNORED)
    labels = torch.where(positive, objects.labels[box_index.clamp(min=0)], box_index)
    quality = torch.where(head.boxes.isfinite().all(1), torch.where(positive, quality, 0), torch.nan)
    return Assignment(box_index, labels, quality)


def stacked(images: Sequence[Assignment]) -> Assignment:
    return Assignment(*[torch.stack(field) for field in zip(*images)])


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
    **fields: Any,
) -> Assignment:
    settings = SimpleNamespace(**fields)
    row = torch.arange(labels.shape[0], device=labels.device)
    images = []
    for image in range(starts.shape[0]):
        objects = objects_of(boxes, labels, (row >= starts[image]) & (row < ends[image]), logits[0].shape[1])
        head = head_of(image, logits, distances, objectness, levels, reach)
        head = head._replace(pool=pool_of(head, objects, settings))
        claims, amounts = bids_of(head, objects, settings)
        claimant = claims.byte().argmax(0)
        found = settle(head, objects, claims.sum(0), claimant, amounts.argmax(0), in_regions(head, objects), settings)
        images.append(found._replace(box_index=found.box_index - (found.box_index >= 0) * starts[image]))
    return stacked(images)
