"""Dense assignment in memory linear in boxes plus locations: an image's boxes are taken a few at a time."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from tridet.core.dense_config import Assigner
from tridet.core.structures import Assignment
from tridet.reference.dense.assigners import Predictions
from tridet.reference.dense.dense_assign import GroundTruth, claims_of, in_regions, pool_of, settle, winners

PAIRS_AT_ONCE = 2**17  # of a box and a location, per thread


def assign_image(head: Predictions, truth: GroundTruth, start: Tensor, end: Tensor, assigner: Assigner) -> Assignment:
    rows = slice(int(start), int(end)) if start < end else slice(1)  # an empty image keeps one row, which is not usable
    truth = GroundTruth(*[field[rows] for field in truth])
    step = max(1, PAIRS_AT_ONCE * torch.get_num_threads() // len(head.points))
    parts = [GroundTruth(*part) for part in zip(*[field.split(step) for field in truth])]
    pools = (pool_of(head, part, assigner) for part in parts)
    head = head._replace(pool=functools.reduce(torch.logical_or, pools))

    claim_counts = torch.zeros_like(head.pool, dtype=torch.int64)
    only_claimant = torch.zeros_like(claim_counts)  # the sum of the claimants, which is read only where there is one
    top_rival = torch.zeros_like(claim_counts)
    top_priority = torch.full_like(head.strides, -torch.inf)
    ignored = torch.zeros_like(head.pool)
    for number, part in enumerate(parts):
        claims = claims_of(head, part, assigner)
        row, location = claims.claimed.nonzero(as_tuple=True)
        claim_counts += location.bincount(minlength=len(claim_counts))
        only_claimant.index_add_(0, location, number * step + row)
        priority, row = claims.priority.max(0)
        top_rival = torch.where(priority > top_priority, number * step + row, top_rival)
        top_priority = torch.maximum(top_priority, priority)
        if part.regions.any():
            ignored |= in_regions(head, part)
    return settle(head, truth, winners(claim_counts, only_claimant, top_rival), ignored, assigner)
