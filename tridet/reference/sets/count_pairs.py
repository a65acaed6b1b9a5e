"""What the losses need besides the matching: the pairs that all sets share, and the counts that divide the losses."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tridet.reference.sets.boxes import labels_at


class Pairs(NamedTuple):
    # [B, D + Q]: the box of each denoising query, then each other query's in the union of the sets; or -1
    shared_index: Tensor
    # [2, S, 4], for the matched and then the denoising queries: the class loss's divisor, the box losses' divisor,
    # the pairs that have box losses, and the queries. Sums over ranks are the joint batch's.
    counts: Tensor


def checked_index(box_index: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """-1 in place of each index that is not among its image's boxes."""
    return torch.where((box_index >= 0) & (box_index < (ends - starts)[:, None]), box_index, -1)


def _union(box_index: Tensor) -> Tensor:
    """[B, Q]: the box that a query has in most of the sets, and the lowest of those."""
    votes = ((box_index[:, None] == box_index) & (box_index >= 0)).sum(0)
    return torch.where(votes == votes.amax(0), box_index, box_index.amax(0)).amin(0)


def count_pairs(
    box_index: Tensor,
    labels: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    classes: int,
    groups: int,
    denoising_groups: int,
    denoising_size: int,
    union: bool,
    abstaining_set: int,
    divisor: str,
    no_object_weight: float | None,
    no_object_label: bool,
    dtype: torch.dtype,
) -> Pairs:
    """A label without a class, or an index without a box, makes the class loss's divisor NaN.

    Args:
        abstaining_set: Has no vote in the union; -1 for none.
        no_object_weight: For softmax, whose divisor is the sum of the queries' weights.
        no_object_label: The label `classes` is allowed, and a query that is matched to it has that weight.
    """
    sets, images, _ = box_index.shape
    slot = torch.arange(2 * denoising_size, device=starts.device).repeat(images, denoising_groups)
    denoised = checked_index(torch.where(slot < denoising_size, slot, -1), starts, ends)
    matched = checked_index(box_index, starts, ends)
    shared = torch.full_like(matched[0], -1)
    if union:
        abstains = torch.arange(sets, device=starts.device)[:, None, None] == abstaining_set
        shared = _union(matched.masked_fill(abstains, -1))

    unknown = (labels < 0) | (labels >= classes + no_object_label)
    unknown_before = torch.cat([labels.new_zeros(1), unknown.cumsum(0)])
    malformed = (unknown_before[ends] > unknown_before[starts]).any() | (box_index != matched).flatten(1).any(1)
    boxes = (ends - starts).sum().to(dtype)

    def section(index: Tensor, copies: int, union_pairs: Tensor | None) -> Tensor:
        pairs = (index >= 0).sum((1, 2)).to(dtype)
        total = torch.full_like(pairs, images * index.shape[2])
        count = pairs if divisor == "pairs" else (boxes * copies).expand(sets)
        class_count = count
        if no_object_weight is not None:
            objects = pairs - (labels_at(index, labels, starts) == classes).sum((1, 2))
            class_count = objects + no_object_weight * (total - objects)
        class_count = torch.where(malformed, torch.nan, class_count)
        if union_pairs is not None:
            count = pairs = union_pairs.to(dtype).expand(sets)
        return torch.stack([class_count, count, pairs, total], 1)

    counts = [
        section(matched, groups, (shared >= 0).sum() if union else None),
        section(denoised.expand(sets, -1, -1), denoising_groups, None),
    ]
    return Pairs(torch.cat([denoised, shared], 1), torch.stack(counts))
