"""The pairs that all sets share, and the counts that divide the losses. A program counts for one set."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.runtime.launch import Results, kernel, power_of_two, warps

IMAGES = tl.constexpr(8)  # per step
LABELS = tl.constexpr(128)
NO_BOX = tl.constexpr(2**31 - 1)


@triton.jit
def _count_boxes(
    labels: tl.tensor, starts: tl.tensor, ends: tl.tensor, images: tl.tensor, classes: tl.tensor, most: tl.tensor
) -> tl.tuple:
    """The batch's boxes; the same with at `most` so many of each image; and the labels without a class."""
    boxes = tl.zeros((IMAGES,), tl.int32)
    limited = tl.zeros((IMAGES,), tl.int32)
    unknown = tl.zeros((IMAGES, LABELS), tl.int32)
    for first in range(0, images, IMAGES):
        image = first + tl.arange(0, IMAGES)
        start = tl.load(starts + image, image < images, 0)
        count = (tl.load(ends + image, image < images, 0) - start).to(tl.int32)
        boxes += count
        limited += tl.minimum(count, most)
        for begin in range(0, tl.max(count), LABELS):
            row = begin + tl.arange(0, LABELS)[None, :]
            label = tl.load(labels + start[:, None] + row, row < count[:, None], 0)
            unknown += ((label < 0) | (label >= classes)).to(tl.int32)
    return tl.sum(boxes), tl.sum(limited), tl.sum(unknown)


@triton.jit
def _union(
    indices: tl.tensor,
    mask: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    sets: tl.tensor,
    abstaining_set: tl.tensor,
    SETS: tl.constexpr,
) -> tl.tensor:
    """The box that each query has in most sets, and the lowest of those; or -1."""
    each = tl.arange(0, SETS)[:, None]
    choices = tl.load(indices[None, :] + each * step, mask[None, :] & (each < sets) & (each != abstaining_set), -1)
    choices = tl.where((choices >= 0) & (choices < count[None, :]), choices, NO_BOX).to(tl.int32)
    votes = tl.zeros(choices.shape, tl.int32)
    for voter in tl.static_range(SETS):
        vote = tl.min(tl.where(each == voter, choices, NO_BOX), 0)[None, :]
        votes += ((choices == vote) & (vote != NO_BOX)).to(tl.int32)
    chosen = tl.min(tl.where(votes == tl.max(votes, 0)[None, :], choices, NO_BOX), 0)
    return tl.where(chosen == NO_BOX, -1, chosen)


@triton.jit
def _store_counts(
    counts: tl.tensor,
    count: tl.tensor,
    pairs: tl.tensor,
    objects: tl.tensor,  # the pairs whose label is not "no object"
    union_pairs: tl.tensor,
    total: tl.tensor,
    malformed: tl.tensor,
    no_object_weight: tl.tensor,
) -> None:
    class_count = count.to(tl.float32)
    if no_object_weight is not None:
        class_count = objects + no_object_weight * (total - objects)
    if union_pairs is not None:
        count = union_pairs
        pairs = union_pairs
    tl.store(counts, tl.where(malformed, float("nan"), class_count))
    tl.store(counts + 1, count)
    tl.store(counts + 2, pairs)
    tl.store(counts + 3, total)


@kernel(*warps(8))
def count_pairs_kernel(
    box_index: tl.tensor,  # [S, B, queries]
    labels: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tuple,  # shared_index [B, leading + queries], counts [2, S, 4]
    sets: tl.int32,
    images: tl.int32,
    queries: tl.int32,
    classes: tl.int32,
    groups: tl.int32,
    denoising_groups: tl.int32,
    denoising_size: tl.int32,
    abstaining_set: tl.int32,
    by_pairs: tl.int32,
    no_object_weight: tl.tensor,  # or None
    no_object_label: tl.int32,  # 1 if the label `classes` is allowed
    UNION_SETS: tl.constexpr,  # a power of two that is at least S; None without the union
    BLOCK: tl.constexpr,
) -> None:
    set_index = tl.program_id(0)
    leading = 2 * denoising_groups * denoising_size
    total = images * queries
    pairs = tl.zeros((BLOCK,), tl.int32)
    no_objects = tl.zeros((BLOCK,), tl.int32)  # pairs with that label
    union_pairs = tl.zeros((BLOCK,), tl.int32)
    strays = tl.zeros((BLOCK,), tl.int32)  # indices without a box
    for begin in range(0, total, BLOCK):
        place = begin + tl.arange(0, BLOCK)
        inside = place < total
        image = place // queries
        start = tl.load(starts + image, inside, 0)
        count = tl.load(ends + image, inside, 0) - start
        index = tl.load(box_index + set_index.to(tl.int64) * total + place, inside, -1)
        paired = (index >= 0) & (index < count)
        pairs += paired.to(tl.int32)
        if no_object_weight is not None:
            no_objects += (tl.load(labels + start + index, paired, -1) == classes).to(tl.int32)
        strays += ((index < -1) | (index >= count)).to(tl.int32)
        shared = tl.full((BLOCK,), -1, tl.int32)
        if UNION_SETS is not None:
            shared = _union(box_index + place, inside, count, total.to(tl.int64), sets, abstaining_set, UNION_SETS)
            union_pairs += (shared >= 0).to(tl.int32)
        tl.store(out.shared_index + place + (image + 1) * leading, shared, inside & (set_index == 0))
    for begin in range(set_index * BLOCK, images * leading, sets * BLOCK):
        place = begin + tl.arange(0, BLOCK)
        inside = place < images * leading
        image = place // leading
        count = tl.load(ends + image, inside, 0) - tl.load(starts + image, inside, 0)
        slot = place % (2 * denoising_size)
        shared = tl.where(slot < tl.minimum(count, denoising_size), slot, -1)
        tl.store(out.shared_index + place + image * queries, shared, inside)

    boxes, denoised, unknown = _count_boxes(labels, starts, ends, images, classes + no_object_label, denoising_size)
    malformed = unknown + tl.sum(strays) > 0
    matched = tl.sum(pairs)
    objects = matched - tl.sum(no_objects)
    divisor = tl.where(by_pairs != 0, matched, boxes * groups)
    counts = out.counts + set_index * 4
    if UNION_SETS is None:
        _store_counts(counts, divisor, matched, objects, None, total, malformed, no_object_weight)
    else:
        _store_counts(counts, divisor, matched, objects, tl.sum(union_pairs), total, malformed, no_object_weight)
    divisor = tl.where(by_pairs != 0, denoised, boxes) * denoising_groups
    denoised *= denoising_groups
    _store_counts(counts + sets * 4, divisor, denoised, denoised, None, images * leading, malformed, no_object_weight)


def count_pairs(
    out: Results,
    box_index: torch.Tensor,
    *truth: torch.Tensor,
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
) -> None:
    sets = box_index.shape[0]
    count_pairs_kernel[(sets,)](
        box_index,
        *truth,
        out,
        *box_index.shape,
        classes,
        groups,
        denoising_groups,
        denoising_size,
        abstaining_set,
        int(divisor == "pairs"),
        no_object_weight,
        int(no_object_label),
        power_of_two(sets) if union else None,
        512 if union else 2048,
    )
