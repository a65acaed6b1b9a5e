"""The steps that the NMS kernels share. They handle 32 boxes of consecutive ranks at once, as the bits of a word.

A segment is a list of boxes that is suppressed on its own: an image's, or those of one level of an image.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_rows, load_rows, overlap
from tridet_kernels.primitives.selection import NOTHING, rank_index

WORD = tl.constexpr(32)
PADDING = tl.constexpr(1024)  # rows written per step


class Inputs(NamedTuple):
    boxes: torch.Tensor  # [segments, length, 4]
    scores: torch.Tensor  # [segments, length]
    groups: torch.Tensor | None  # [segments, length]
    counts: torch.Tensor | None  # [segments]
    order: torch.Tensor | None  # [segments, length]: the ranks, as `select` sorts them; None if the boxes are sorted


class Kept(NamedTuple):
    boxes: torch.Tensor  # [segments, limit, 4]
    scores: torch.Tensor  # [segments, limit]
    groups: torch.Tensor | None  # [segments, limit]
    indices: torch.Tensor | None  # [segments, limit]
    counts: torch.Tensor  # [segments]


class Ranked(NamedTuple):
    """Some boxes of a segment, in registers."""

    valid: tl.tensor  # false for padding
    index: tl.tensor
    box: tl.tuple
    score: tl.tensor
    group: tl.tensor


@triton.jit
def load_ranked(
    inputs: tl.tuple, segment: tl.tensor, rank: tl.tensor, mask: tl.tensor, length: tl.tensor, PADDED: tl.constexpr
) -> tl.tuple:
    """The boxes of these ranks. If PADDED, a score of -inf marks padding."""
    mask &= rank < length
    valid = mask
    if inputs.order is None:
        index = rank.to(tl.int64)
    else:
        entry = tl.load(inputs.order + segment * length + rank, mask, NOTHING)
        valid = entry != NOTHING  # Triton 3.6 fails to compile this as the mask of the loads below
        index = tl.where(valid, rank_index(entry), 0).to(tl.int64)
    row = segment * length + index
    score = tl.load(inputs.scores + row, mask, -float("inf"))
    group = tl.zeros_like(index) if inputs.groups is None else tl.load(inputs.groups + row, mask, 0)
    if inputs.counts is not None:
        valid &= index < tl.load(inputs.counts + segment)
    if PADDED:
        valid &= score > -float("inf")
    return Ranked(valid, index, load_rows(inputs.boxes, row, mask), score, group)


@triton.jit
def as_word(flags: tl.tensor) -> tl.tensor:
    return tl.reduce_or(flags.to(tl.int32) << tl.arange(0, WORD), 0)


@triton.jit
def conflict_words(ranked: tl.tuple, box: tl.tuple, group: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """For each of the [N] boxes, a word: which of the 32 `ranked` are in its group, with an IoU above the threshold.

    A rounded quotient exceeds the threshold only if the true one lies beyond the midpoint to the next float. The fused
    remainder, shared - threshold * union, is exact where that is close. So this agrees with a division to the bit.
    """
    half_step = 0.5 * ((threshold.to(tl.int32, bitcast=True) + 1).to(tl.float32, bitcast=True) - threshold)
    rows = ranked.box[0][:, None], ranked.box[1][:, None], ranked.box[2][:, None], ranked.box[3][:, None]
    columns = box[0][None, :], box[1][None, :], box[2][None, :], box[3][None, :]
    width, height, union = overlap(rows, columns)
    union = tl.abs(union)  # it is negative only beside an inverted box, which shares nothing
    above = tl.fma(-threshold, union, width * height) > half_step * union
    bit = 1 << tl.arange(0, WORD)[:, None]
    return tl.reduce_or(tl.where(above & (ranked.group[:, None] == group[None, :]), bit, 0), 0)


@triton.jit
def conflicts_with_kept(
    ranked: tl.tuple,
    kept: tl.tuple,
    base: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    threshold: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A word: which of `ranked` conflict with a kept box. It reads BLOCK in every `step`, from `first` to `count`."""
    removed = tl.zeros((BLOCK,), tl.int32)
    for start in range(first, count, step):
        slot = start + tl.arange(0, BLOCK)
        inside = slot < count
        group = tl.zeros((BLOCK,), tl.int64) if kept.groups is None else tl.load(kept.groups + base + slot, inside, 0)
        removed |= tl.where(
            inside, conflict_words(ranked, load_rows(kept.boxes, base + slot, inside), group, threshold), 0
        )
    return tl.reduce_or(removed, 0)


@triton.jit
def suppress_within_word(candidates: tl.tensor, conflicts: tl.tensor) -> tl.tensor:
    """Greedy NMS within a word. `candidates` are the boxes that no earlier word removed; `conflicts` has their words.

    Every round decides at least one more box, and the greedy result is the only fixed point.
    """
    lane = tl.arange(0, WORD)
    suppressed_by_each = conflicts & (-2 << lane)  # a box removes only later ones
    alive = candidates
    previous = tl.zeros_like(candidates)
    while alive != previous:
        previous = alive
        alive = candidates & ~tl.reduce_or(tl.where((alive >> lane) & 1 != 0, suppressed_by_each, 0), 0)
    return alive


@triton.jit
def _store_rows(kept: tl.tuple, row: tl.tensor, mask: tl.tensor, boxes: tl.tensor, values: tl.tuple) -> None:
    score, group, index = values
    tl.store(kept.boxes + row[:, None] * 4 + tl.arange(0, 4)[None, :], boxes, mask[:, None])
    tl.store(kept.scores + row, score, mask)
    if kept.groups is not None:
        tl.store(kept.groups + row, group, mask)
    if kept.indices is not None:
        tl.store(kept.indices + row, index, mask)


@triton.jit
def append(
    kept: tl.tuple, base: tl.tensor, count: tl.tensor, limit: tl.tensor, ranked: tl.tuple, alive: tl.tensor
) -> tl.tensor:
    """Store those of `ranked` that are alive after the `count` kept so far, up to `limit`. Returns the new count."""
    slot = count + tl.cumsum(alive.to(tl.int32), 0) - 1
    values = ranked.score, ranked.group, ranked.index
    _store_rows(kept, base + slot, alive & (slot < limit), as_rows(ranked.box), values)
    return tl.minimum(count + tl.sum(alive.to(tl.int32)), limit)


@triton.jit
def pad(kept: tl.tuple, base: tl.tensor, count: tl.tensor, limit: tl.tensor) -> None:
    for start in range(count, limit, PADDING):
        slot = start + tl.arange(0, PADDING)
        _store_rows(kept, base + slot, slot < limit, 0.0, (0.0, -1, -1))
