"""The RPN's NMS. Its levels are sorted and never suppress each other, so they go in parallel and are then merged."""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.detections.nms import suppress
from tridet_kernels.detections.suppression import Inputs, Kept
from tridet_kernels.runtime.launch import Results, cdiv, kernel, power_of_two

SLOTS = tl.constexpr(64)  # per program


@kernel()
def merge_levels_kernel(
    kept: tl.tuple,  # [B, levels, length] boxes and logits, best first, and [B, levels] counts
    out: tl.tuple,  # `Proposals` of [B, limit]
    levels: tl.int32,
    length: tl.int32,
    limit: tl.int32,
    halvings: tl.int32,  # the steps of a binary search over `length` slots
    LEVELS: tl.constexpr,  # a power of two
) -> None:
    """out[place] = a kept box and its probability, where `place` counts the boxes of all levels that come before it.

    Those are the ones with a higher logit, or an equal one on an earlier level. A binary search finds each level's.
    """
    blocks = tl.cdiv(length, SLOTS)
    segment = (tl.program_id(0) // blocks).to(tl.int64)
    image = tl.program_id(0) // blocks // levels
    level = tl.program_id(0) // blocks % levels
    slot = tl.program_id(0) % blocks * SLOTS + tl.arange(0, SLOTS)
    valid = slot < tl.load(kept.counts + segment)
    logit = tl.load(kept.scores + segment * length + slot, valid, 0.0)

    other = tl.arange(0, LEVELS)[None, :]
    others = segment - level + other
    counts = tl.load(kept.counts + others, other < levels, 0).to(tl.int32)
    before = tl.zeros((SLOTS, LEVELS), tl.int32)
    for halving in range(halvings):
        tried = before + (1 << (halvings - 1 - halving))
        inside = valid[:, None] & (tried <= counts)
        other_logit = tl.load(kept.scores + others * length + tried - 1, inside, -float("inf"))
        comes_before = tl.where(other < level, other_logit >= logit[:, None], other_logit > logit[:, None])
        before = tl.where(comes_before, tried, before)
    place = tl.sum(tl.where(other == level, slot[:, None], before), 1)

    side = tl.arange(0, 4)[None, :]
    base = image.to(tl.int64) * limit
    valid &= place < limit
    box = tl.load(kept.boxes + (segment * length + slot)[:, None] * 4 + side, valid[:, None])
    tl.store(out.boxes + (base + place)[:, None] * 4 + side, box, valid[:, None])
    tl.store(out.scores + base + place, tl.sigmoid(logit), valid)

    total = tl.minimum(tl.sum(counts), limit)
    row = level * length + slot
    unused = (slot < length) & (row >= total) & (row < limit)
    tl.store(out.boxes + (base + row)[:, None] * 4 + side, 0.0, unused[:, None])
    tl.store(out.scores + base + row, 0.0, unused)
    tl.store(out.counts + image, total, tl.program_id(0) % (blocks * levels) == 0)


def level_nms(
    out: Results, boxes: torch.Tensor, logits: torch.Tensor, *, levels: int, threshold: float, limit: int
) -> None:
    segments = logits.shape[0] * levels
    candidates = logits.shape[1] // levels
    length = min(candidates, limit)
    kept = Kept(
        boxes=boxes.new_empty((segments, length, 4)),
        scores=logits.new_empty((segments, length)),
        groups=None,
        indices=None,
        counts=out.counts.new_empty(segments),
    )
    inputs = Inputs(boxes, logits, groups=None, counts=None, order=None)
    suppress(kept, inputs, candidates, length, threshold, padded=True)
    merge_levels_kernel[(segments * cdiv(length, SLOTS.value),)](
        kept, out, levels, length, limit, halvings=length.bit_length(), LEVELS=power_of_two(levels)
    )
