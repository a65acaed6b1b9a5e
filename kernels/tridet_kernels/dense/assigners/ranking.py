"""Keeping the k best of a stream of scores. A key is an int64 that orders by score, and then by lowest index."""

from __future__ import annotations

import triton
import triton.language as tl

from tridet_kernels.primitives.ordering import mirror_negatives, sort_key
from tridet_kernels.runtime.launch import power_of_two

LAST_INDEX = tl.constexpr(2**31 - 1)
UNUSED = tl.constexpr(2**63 - 1)  # a slot beyond the k wanted, which is never the worst


def slots_for(k: int) -> int:
    """At least 16, so that the usual values of k share their compiled kernels."""
    return max(16, power_of_two(k))


@triton.jit
def rank_key(score: tl.tensor, index: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Above `LAST_INDEX` for a score that is a number, and 0 where it is not `present`."""
    key = ((sort_key(score).to(tl.int64) + LAST_INDEX + 1) << 31) | (index ^ LAST_INDEX).to(tl.int64)
    return tl.where(present, key, 0)


@triton.jit
def key_index(key: tl.tensor) -> tl.tensor:
    return (key & LAST_INDEX).to(tl.int32) ^ LAST_INDEX


@triton.jit
def key_score(key: tl.tensor) -> tl.tensor:
    return mirror_negatives(((key >> 31) - LAST_INDEX - 1).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def empty_slots(k: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """Room for k keys. The empty slots differ, so that one is replaced at a time."""
    slot = tl.arange(0, SLOTS).to(tl.int64)
    return tl.where(slot < k, slot, UNUSED)


@triton.jit
def is_filled(slots: tl.tensor) -> tl.tensor:
    return (slots > LAST_INDEX) & (slots != UNUSED)


@triton.jit
def keep_best(slots: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Replace the worst slot for as long as the best of the remaining keys beats it."""
    best = tl.max(keys)
    worst = tl.min(slots)
    while best > worst:
        slots = tl.where(slots == worst, best, slots)
        keys = tl.where(keys == best, 0, keys)
        best = tl.max(keys)
        worst = tl.min(slots)
    return slots
