"""Dense assignment in memory linear in boxes plus locations: an image's own boxes bid a few at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tridet.core.levels import Level
from tridet.core.structures import Assignment
from tridet.reference.dense import dense_assign as reference
from tridet.reference.dense.assigners import Head, Settings
from tridet.reference.dense.dense_assign import Objects
from tridet.reference.dense.reach import Reach

PAIRS_AT_ONCE = 2**17  # of a box and a location, per thread


def _assign_image(head: Head, objects: Objects, settings: Settings) -> Assignment:
    step = max(1, PAIRS_AT_ONCE * torch.get_num_threads() // len(head.points))
    parts = [Objects(*part) for part in zip(*[field.split(step) for field in objects])]
    pools = (reference.pool_of(head, part, settings) for part in parts)
    head = head._replace(pool=functools.reduce(torch.logical_or, pools))

    claims = torch.zeros_like(head.pool, dtype=torch.int64)
    claimant = torch.zeros_like(claims)
    bidder = torch.zeros_like(claims)
    highest = torch.full_like(head.strides, -torch.inf)
    ignored = torch.zeros_like(head.pool)
    for number, part in enumerate(parts):
        bids = reference.bids_of(head, part, settings)
        row, location = bids.claims.nonzero(as_tuple=True)
        claims += location.bincount(minlength=len(claims))
        claimant.index_add_(0, location, number * step + row)  # read only where there is one claim
        amount, row = bids.amounts.max(0)
        bidder = torch.where(amount > highest, number * step + row, bidder)
        highest = torch.maximum(highest, amount)
        if part.regions.any():
            ignored |= reference.in_regions(head, part)
    return reference.settle(head, objects, claims, claimant, bidder, ignored, settings)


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
    images = []
    for image, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        rows = slice(start, end) if start < end else slice(1)  # an empty image borrows a row that is not its own
        objects = reference.objects_of(boxes[rows], labels[rows], start < end, logits[0].shape[1])
        head = reference.head_of(image, logits, distances, objectness, levels, reach)
        images.append(_assign_image(head, objects, settings))
    return reference.stacked(images)
