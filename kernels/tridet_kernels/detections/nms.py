"""Exact greedy NMS for a whole batch, in memory linear in the boxes.

Two boxes conflict if they are in one group and their IoU exceeds the threshold. The boxes are taken best first, a chunk
at a time. Many programs find a chunk's conflicts, as bit masks: those among its boxes, and those with the boxes that
earlier chunks kept. Then one program per segment sweeps over those bits, a word at a time, and appends the
survivors. If few boxes are wanted, a single launch finds each word's conflicts when it reaches it, and stops early.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.detections.suppression import (
    WORD,
    Inputs,
    append,
    as_word,
    conflict_words,
    conflicts_with_kept,
    load_ranked,
    pad,
    suppress_within_word,
)
from tridet_kernels.primitives.ordering import sort_key
from tridet_kernels.primitives.selection import make_rank, select
from tridet_kernels.runtime.launch import Results, cdiv, kernel

CHUNK = 2048  # ranks
SMALL_LIMIT = 128  # up to this many kept boxes, `nms_few_kernel` is faster than the two launches of one chunk
SMALL_LIMIT_OF_MANY = 320  # up to this many, it is faster than the launches of four chunks or more
PROGRAMS = 1024  # enough to fill a GPU
MAX_SELECT_WORK = 2**30  # beyond this segments * length^2, PyTorch's radix sort is used in place of `select`
KEYS = tl.constexpr(1024)  # per program


@kernel()
def nms_ranks_kernel(
    scores: tl.tensor,  # [segments, length]
    ranks: tl.tensor,  # [segments, length]
    length: tl.int32,
    PADDED: tl.constexpr,
) -> None:
    """ranks[n] = rank(scores[n], n), with NaN last. Padding gets NOTHING."""
    blocks = tl.cdiv(length, KEYS)
    start = (tl.program_id(0) // blocks).to(tl.int64) * length
    index = tl.program_id(0) % blocks * KEYS + tl.arange(0, KEYS)
    valid = index < length
    score = tl.load(scores + start + index, valid)
    if PADDED:
        valid &= score > -float("inf")
    tl.store(ranks + start + index, make_rank(sort_key(score), index, valid), index < length)


@kernel(
    triton.Config({"BLOCK": 64}, num_warps=4),
    triton.Config({"BLOCK": 128}, num_warps=8),
    triton.Config({"BLOCK": 32}, num_warps=2),
    exact=True,
)
def nms_conflicts_kernel(
    inputs: tl.tuple,
    kept: tl.tuple,
    conflicts: tl.tensor,  # [segments, words, 32 + 32 * words]
    threshold: tl.tensor,
    length: tl.int32,
    limit: tl.int32,
    first: tl.int32,  # the chunk's first rank
    words: tl.int32,  # in the chunk
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """conflicts[word, 32 + place] = which of that word's boxes conflict with the box at that place in the chunk.

    Up to 32 programs, along axis 1, share a word's work. conflicts[word, part] = which of its boxes are padding, or
    conflict with that program's share of the kept boxes.
    """
    segment = (tl.program_id(0) // words).to(tl.int64)
    word = tl.program_id(0) % words
    part = tl.program_id(1)
    step = tl.num_programs(1) * BLOCK
    row = conflicts + tl.program_id(0).to(tl.int64) * (words + 1) * WORD
    count = tl.load(kept.counts + segment, first > 0, 0).to(tl.int32)
    rank = first + word * WORD + tl.arange(0, WORD)
    ranked = load_ranked(inputs, segment, rank, count < limit, length, PADDED)
    removed = as_word(~ranked.valid)
    if removed != -1:
        end = (word + 1) * WORD
        for start in range(part * BLOCK, end, step):
            place = start + tl.arange(0, BLOCK)
            other = load_ranked(inputs, segment, first + place, place < end, length, PADDED)
            tl.store(row + WORD + place, conflict_words(ranked, other.box, other.group, threshold), place < end)
        removed |= conflicts_with_kept(ranked, kept, segment * limit, part * BLOCK, count, step, threshold, BLOCK)
    tl.store(row + part, removed)


@triton.jit
def _load_conflicts(
    rows: tl.tensor, word: tl.tensor, end: tl.tensor, words: tl.tensor, parts: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """A word's conflicts with the boxes of earlier chunks, with those of earlier words, and among its own."""
    row = rows + word * (words + 1) * WORD
    lane = tl.arange(0, WORD)
    place = tl.arange(0, CHUNK)
    return (
        tl.load(row + lane, (word < end) & (lane < parts), 0),
        tl.load(row + WORD + place, (word < end) & (place < word * WORD), 0),
        tl.load(row + WORD + word * WORD + lane, word < end, 0),
    )


@kernel(triton.Config({}, num_warps=8))
def nms_sweep_kernel(
    inputs: tl.tuple,
    kept: tl.tuple,
    conflicts: tl.tensor,  # from `nms_conflicts_kernel`
    length: tl.int32,
    limit: tl.int32,
    first: tl.int32,
    words: tl.int32,
    parts: tl.int32,
    PADDED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Append to `kept` each box of the chunk that conflicts with no kept box before it."""
    segment = tl.program_id(0).to(tl.int64)
    rows = conflicts + segment * words * (words + 1) * WORD
    place = tl.arange(0, CHUNK)
    count = tl.load(kept.counts + segment, first > 0, 0).to(tl.int32)
    valid = load_ranked(inputs, segment, first + place, count < limit, length, PADDED).valid
    end = tl.max(tl.where(valid, place // WORD + 1, 0))
    alive = tl.zeros((CHUNK,), tl.int1)
    prefetched = _load_conflicts(rows, 0, end, words, parts, CHUNK)
    for word in range(end):
        with_chunks, with_words, within = prefetched
        prefetched = _load_conflicts(rows, word + 1, end, words, parts, CHUNK)  # loads while this word is resolved
        removed = tl.reduce_or(with_chunks, 0) | tl.reduce_or(tl.where(alive, with_words, 0), 0)
        survivors = suppress_within_word(~removed, within)
        alive |= (place // WORD == word) & ((survivors >> (place % WORD)) & 1 != 0)
    ranked = load_ranked(inputs, segment, first + place, alive, length, PADDED)
    count = append(kept, segment * limit, count, limit, ranked, alive)
    tl.store(kept.counts + segment, count)
    if first + CHUNK >= length:
        pad(kept, segment * limit, count, limit)


@kernel(triton.Config({}, num_warps=8), exact=True)
def nms_few_kernel(
    inputs: tl.tuple,
    kept: tl.tuple,
    threshold: tl.tensor,
    length: tl.int32,
    limit: tl.int32,
    PADDED: tl.constexpr,
) -> None:
    """kept = the first `limit` boxes that conflict with no kept box before them."""
    segment = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, WORD)
    count = tl.zeros((), tl.int32)
    start = tl.zeros((), tl.int32)
    prefetched = load_ranked(inputs, segment, lane, lane < length, length, PADDED)
    while (start < length) & (count < limit):
        ranked = prefetched
        start += WORD
        prefetched = load_ranked(inputs, segment, start + lane, start < length, length, PADDED)
        valid = as_word(ranked.valid)
        if PADDED and inputs.order is not None:
            start = tl.where(valid == -1, start, length)  # padding ranks last
        candidates = valid & ~conflicts_with_kept(ranked, kept, segment * limit, 0, count, WORD, threshold, BLOCK=WORD)
        if candidates != 0:
            survivors = suppress_within_word(candidates, conflict_words(ranked, ranked.box, ranked.group, threshold))
            count = append(kept, segment * limit, count, limit, ranked, (survivors >> lane) & 1 != 0)
            tl.debug_barrier()  # other threads read these for the next word
    tl.store(kept.counts + segment, count)
    pad(kept, segment * limit, count, limit)


def suppress(kept: Results, inputs: Inputs, length: int, limit: int, threshold: float, padded: bool) -> None:
    segments = kept.counts.numel()
    if limit <= (SMALL_LIMIT_OF_MANY if length > 3 * CHUNK else SMALL_LIMIT) or segments * length == 0:
        nms_few_kernel[(segments,)](inputs, kept, threshold, length, limit, PADDED=padded)
        return
    most_words = cdiv(min(length, CHUNK), WORD.value)
    conflicts = kept.counts.new_empty((segments, most_words, most_words + 1, WORD.value), dtype=torch.int32)
    for first in range(0, length, CHUNK):
        words = min(cdiv(length - first, WORD.value), most_words)
        parts = min(cdiv(PROGRAMS, segments * words), cdiv(length, 128), WORD.value)
        nms_conflicts_kernel[segments * words, parts](
            inputs, kept, conflicts, threshold, length, limit, first, words, PADDED=padded
        )
        nms_sweep_kernel[(segments,)](
            inputs, kept, conflicts, length, limit, first, words, parts, PADDED=padded, CHUNK=CHUNK
        )


def greedy_nms(
    out: Results,
    boxes: torch.Tensor,
    scores: torch.Tensor,
    groups: torch.Tensor | None,
    counts: torch.Tensor | None,
    *,
    threshold: float,
    limit: int,
    padded: bool,
) -> None:
    segments = out.counts.numel()
    length = scores.shape[-1]
    ranks = out.counts.new_empty((segments, length))
    nms_ranks_kernel[(segments * cdiv(length, KEYS.value),)](scores, ranks, length, PADDED=padded)
    if segments * length**2 <= MAX_SELECT_WORK:
        order = select(ranks, segments, [length], length)
    else:
        order = ranks.sort(descending=True).values
    suppress(out, Inputs(boxes, scores, groups, counts, order), length, limit, threshold, padded)
