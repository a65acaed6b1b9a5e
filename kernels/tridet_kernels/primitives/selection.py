"""Sorted top-k of many rows, in three launches for all levels and images.

The values are ranks. A rank is an int64 that holds an int32 key and then the reversed index, so all in a row differ,
and ties between keys go to the lowest index.

1. Each row is split into interleaved parts. Each part finds a bound that at least k / parts of its ranks reach.
2. The ranks that reach the lowest bound survive. They include the top k, and are about twice as many.
3. A few survivors are pivots that split the others into buckets. Each bucket is sorted by counting.

The choice of parts and pivots, and the order of the survivors, change only the time that this takes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import pick
from tridet_kernels.runtime.launch import INTERPRETING, LaunchCache, cdiv, kernel

NOTHING = tl.constexpr(-(2**63))  # below every rank, and never selected
HIGHEST = tl.constexpr(2**63 - 1)
# Triton compiles anew when an integer in a tuple becomes 1, a multiple of 16 or an int64. MARK + 2 * n keeps its kind.
MARK = tl.constexpr(2**62 + 1)

SHORT = 5  # times k: a row up to this long is sorted as it is
PART = 8192  # ranks in a part, at most
RUN = tl.constexpr(4)  # neighbours that go to one part, and fill a sector of memory
STEPS = tl.constexpr(8)  # stretches loaded at once
RANKS = tl.constexpr(2048)  # loaded at once
MOST_BUCKETS = tl.constexpr(256)
# The interpreter pays for each program and operation, and hardly for their size.
LANES = tl.constexpr(512 if INTERPRETING else 128)  # maxima in a part
BUCKET = tl.constexpr(256 if INTERPRETING else 64)  # ranks, on average


@triton.jit
def make_rank(key: tl.tensor, index: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(real, (key.to(tl.int64) << 32) | (0x7FFFFFFF - index).to(tl.int64), NOTHING)


@triton.jit
def rank_key(rank: tl.tensor) -> tl.tensor:
    return (rank >> 32).to(tl.int32)


@triton.jit
def rank_index(rank: tl.tensor) -> tl.tensor:
    return (0x7FFFFFFF - (rank & 0x7FFFFFFF)).to(tl.int32)


@triton.jit
def _locate_row(row: tl.tensor, offsets: tl.tuple, per_level: tl.tensor) -> tl.tuple:
    """Where a row starts, and its length."""
    level = row // per_level
    before = (pick(offsets, level) - MARK) >> 1
    length = ((pick(offsets, level + 1) - MARK) >> 1) - before
    return before * per_level + row % per_level * length, length


@triton.jit
def _scramble(seed: tl.tensor, end: tl.tensor) -> tl.tensor:
    """A number from 0 to below `end` that keeps in step with no pattern of anchors, classes or image rows."""
    bits = (seed + 1).to(tl.uint32) * 0x61C88647
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return ((bits.to(tl.int64) * end) >> 32).to(tl.int32)


@kernel()
def select_bounds_kernel(
    ranks: tl.tensor,  # per level [per_level, length]
    tallies: tl.tensor,  # [rows, 1 + parts]: the count of survivors, and the bounds
    offsets: tl.tuple,  # MARK + 2 * the sum of the lengths before each level, and of all
    per_level: tl.int32,
    parts: tl.int32,
    quota: tl.int32,
) -> None:
    """bound[part] = the `quota`-th highest of the maxima of the part's lanes, or NOTHING if too few have one.

    Each stretch of parts * LANES ranks is rotated, and then gives one rank to every lane of every part.
    """
    row = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    start, length = _locate_row(row, offsets, per_level)
    stretch = parts * LANES
    lane = tl.arange(0, LANES)[None, :]
    slot = (lane // RUN * parts + part) * RUN + lane % RUN
    highest = tl.full((STEPS, LANES), NOTHING, tl.int64)
    for first in range(0, (length + stretch - 1) // stretch, STEPS):
        step = first + tl.arange(0, STEPS)[:, None]
        place = slot + _scramble(step, stretch)
        index = step.to(tl.int64) * stretch + tl.where(place < stretch, place, place - stretch)
        highest = tl.maximum(highest, tl.load(ranks + start + index, index < length, NOTHING))
    maxima = tl.max(highest, 0)
    reaching = tl.sum((maxima[:, None] >= maxima[None, :]).to(tl.int32), 0)
    tally = tallies + row.to(tl.int64) * (1 + parts)
    tl.store(tally + 1 + part, tl.max(tl.where(reaching >= quota, maxima, NOTHING)))
    tl.store(tally, 0, part == 0)


@kernel()
def select_survivors_kernel(
    ranks: tl.tensor,
    survivors: tl.tensor,  # laid out as `ranks`
    tallies: tl.tensor,
    offsets: tl.tuple,
    per_level: tl.int32,
    parts: tl.int32,
    blocks: tl.int32,  # per row
) -> None:
    """survivors[:count] = the ranks that reach the lowest of the row's bounds, in any order."""
    row = tl.program_id(0) // blocks
    start, length = _locate_row(row, offsets, per_level)
    first = tl.program_id(0) % blocks * RANKS
    if first < length:
        index = first + tl.arange(0, RANKS)
        rank = tl.load(ranks + start + index, index < length, NOTHING)
        tally = tallies + row.to(tl.int64) * (1 + parts)
        bounds = tl.full((LANES,), HIGHEST, tl.int64)
        for first_part in range(0, parts, LANES):
            part = first_part + tl.arange(0, LANES)
            bounds = tl.minimum(bounds, tl.load(tally + 1 + part, part < parts, HIGHEST))
        survives = (rank >= tl.min(bounds)) & (rank != NOTHING)
        survivor_count = tl.sum(survives.to(tl.int32))
        if survivor_count > 0:
            before = tl.atomic_add(tally, survivor_count.to(tl.int64), sem="relaxed")
            tl.store(survivors + start + before + tl.cumsum(survives.to(tl.int32), 0) - 1, rank, survives)


@kernel(triton.Config({}, num_warps=8))
def select_sort_kernel(
    ranks: tl.tensor,
    grouped: tl.tensor,  # laid out as `ranks`: room for them, bucket after bucket
    tallies: tl.tensor,  # None if whole rows are sorted
    best: tl.tensor,  # [rows, limit]
    offsets: tl.tuple,
    per_level: tl.int32,
    parts: tl.int32,
    buckets: tl.int32,  # per row, at most
    limit: tl.int32,
) -> None:
    """best[the number of ranks above a rank] = that rank, and NOTHING after the last.

    A program takes the ranks from its pivot down to just above the next. The first program's pivot is HIGHEST.
    """
    row = (tl.program_id(0) // buckets).to(tl.int64)
    bucket = tl.program_id(0) % buckets
    start, length = _locate_row(row, offsets, per_level)
    if tallies is not None:
        length = tl.load(tallies + row * (1 + parts))
    count = length.to(tl.int32)
    pivots = tl.minimum(count // BUCKET, buckets - 1)
    if bucket <= pivots:
        ranks += start
        best += row * limit
        spacing = count // tl.maximum(pivots, 1)
        which = tl.arange(0, MOST_BUCKETS)
        pivot = tl.load(ranks + which * spacing + _scramble(which, spacing), which < pivots, NOTHING)
        upper = tl.min(tl.where(which == bucket - 1, pivot, HIGHEST))
        lower = tl.max(tl.where(pivot < upper, pivot, NOTHING))

        above = tl.zeros((RANKS,), tl.int32)
        for first in range(0, tl.where(upper == NOTHING, 0, count), RANKS):
            index = first + tl.arange(0, RANKS)
            above += (tl.load(ranks + index, index < count, NOTHING) > upper).to(tl.int32)
        before = tl.sum(above)

        if (before < limit) & (upper != NOTHING):
            grouped += start + before
            size = _copy_between(ranks, count, lower, upper, grouped)
            tl.debug_barrier()  # other threads read the copies
            _sort_by_counting(grouped, size, best + before, limit - before)
            if lower == NOTHING:
                for first in range(before + size, limit, RANKS):
                    slot = first + tl.arange(0, RANKS)
                    tl.store(best + slot, NOTHING, slot < limit)


@triton.jit
def _copy_between(ranks: tl.tensor, count: tl.tensor, lower: tl.tensor, upper: tl.tensor, out: tl.tensor) -> tl.tensor:
    """out[:size] = the ranks with lower < rank <= upper. Returns the size."""
    size = tl.zeros((), tl.int32)
    for first in range(0, count, RANKS):
        index = first + tl.arange(0, RANKS)
        rank = tl.load(ranks + index, index < count, NOTHING)
        between = (lower < rank) & (rank <= upper)
        tl.store(out + size + tl.cumsum(between.to(tl.int32), 0) - 1, rank, between)
        size += tl.sum(between.to(tl.int32))
    return size


@triton.jit
def _sort_by_counting(ranks: tl.tensor, size: tl.tensor, out: tl.tensor, limit: tl.tensor) -> None:
    """out[:limit] = the highest of ranks[:size], sorted."""
    for first in range(0, size, BUCKET):
        index = first + tl.arange(0, BUCKET)
        rank = tl.load(ranks + index, index < size, NOTHING)
        above = tl.zeros((BUCKET, BUCKET), tl.int32)
        for first_other in range(0, size, BUCKET):
            other_index = first_other + tl.arange(0, BUCKET)
            other = tl.load(ranks + other_index, other_index < size, NOTHING)
            above += (other[:, None] > rank[None, :]).to(tl.int32)
        place = tl.sum(above, 0)
        tl.store(out + place, rank, (index < size) & (place < limit))


@functools.cache
def _launch_cache(device: torch.device, levels: int, short: bool) -> LaunchCache:
    """Launches that agree in these agree in all that Triton compiles for."""
    return {}


def select(ranks: torch.Tensor, per_level: int, lengths: Sequence[int], limit: int) -> torch.Tensor:
    """[levels * per_level, limit]: each row's top-k ranks for k = `limit`, from the highest down, and then NOTHING.

    Args:
        ranks: A new int64 tensor, which this overwrites. It holds level after level, each as [per_level, its length].
    """
    rows = len(lengths) * per_level
    longest = max(lengths)
    short = longest <= SHORT * limit
    cache = _launch_cache(ranks.device, len(lengths), short)
    mark = MARK.value
    offsets = tuple([mark + 2 * before for before in accumulate(lengths, initial=0)])
    spare = torch.empty_like(ranks)
    tallies = None
    parts = 0
    to_sort = longest
    if not short:
        parts = max(cdiv(4 * limit, LANES.value), cdiv(longest, PART))  # four lanes or more for each of the top k
        quota = cdiv(limit, parts)
        blocks = cdiv(longest, RANKS.value)
        tallies = ranks.new_empty((rows, 1 + parts))
        select_bounds_kernel.launch_at(cache, (rows * parts, 1), ranks, tallies, offsets, per_level, parts, quota)
        select_survivors_kernel.launch_at(
            cache, (rows * blocks, 1), ranks, spare, tallies, offsets, per_level, parts, blocks
        )
        ranks, spare = spare, ranks
        to_sort = parts * (2 * quota + 6)  # as a rule: a small quota makes the bounds differ more
    buckets = min(1 + to_sort // BUCKET.value, MOST_BUCKETS.value)
    best = ranks.new_empty((rows, limit))
    select_sort_kernel.launch_at(
        cache, (rows * buckets, 1), ranks, spare, tallies, best, offsets, per_level, parts, buckets, limit
    )
    return best
