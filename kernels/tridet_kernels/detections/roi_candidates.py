"""The box head's (proposal, class) pairs that pass the threshold: softmax, decoding and clipping in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_coding import clip, decode
from tridet_kernels.boxes.box_math import load_box
from tridet_kernels.runtime.launch import Results, cdiv, kernel, power_of_two

ROWS = tl.constexpr(16)  # proposals per program


@triton.jit
def _store(out: tl.tuple, place: tl.tensor, mask: tl.tensor, box: tl.tuple, score: tl.tensor, label: tl.tensor) -> None:
    for side in tl.static_range(4):
        tl.store(out.boxes + place * 4 + side, box[side], mask)
    tl.store(out.scores + place, score, mask)
    tl.store(out.labels + place, label, mask)


@kernel(exact=True)
def roi_candidates_kernel(
    logits: tl.tensor,  # [B * rows, COLUMNS]
    deltas: tl.tensor,  # [B * rows, COLUMNS, 4]
    proposals: tl.tensor,  # [B, rows, 4]
    counts: tl.tensor,  # [B]
    image_sizes: tl.tensor,  # [B, 2]
    out: tl.tuple,  # `Candidates` of [B, rows * slots]
    weights: tl.tuple,
    threshold: tl.tensor,
    min_size: tl.tensor,
    total: tl.int32,  # B * rows
    rows: tl.int32,
    slots: tl.int32,
    first_label: tl.int32,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out[proposal, slot] = the decoded box, softmax score and label of each class that passes, and then padding."""
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row = index.to(tl.int64)
    lane = tl.arange(0, BLOCK)[None, :]
    inside = index < total
    valid = inside & (index % rows < tl.load(counts + index // rows, inside, 0))
    logits += row * COLUMNS
    max_logit = tl.full((ROWS, 1), -3.4e38, tl.float32)
    exp_sum = tl.zeros((ROWS, 1), tl.float32)  # the sum of exp(logit - max_logit)
    for start in range(0, COLUMNS, BLOCK):
        logit = tl.load(logits + start + lane, valid & (start + lane < COLUMNS), -float("inf")).to(tl.float32)
        new_max = tl.maximum(max_logit, tl.max(logit, 1, keep_dims=True))
        exp_sum = exp_sum * tl.exp(max_logit - new_max) + tl.sum(tl.exp(logit - new_max), 1, keep_dims=True)
        max_logit = new_max

    proposal = load_box(proposals + row * 4, valid)
    sizes = image_sizes + tl.minimum(index, total - 1) // rows * 2
    used = tl.zeros((ROWS, 1), tl.int32)
    for start in range(1, COLUMNS, BLOCK):
        column = start + lane
        passes = valid & (column < COLUMNS)
        score = tl.div_rn(tl.exp(tl.load(logits + column, passes, 0.0).to(tl.float32) - max_logit), exp_sum)
        passes &= score > threshold
        box = decode(load_box(deltas + (row * COLUMNS + column) * 4, passes), proposal, weights)
        box, large_enough = clip(box, sizes, min_size)
        slot = used + tl.cumsum(passes.to(tl.int32), 1) - 1
        score = tl.where(large_enough, score, -float("inf"))
        _store(out, row * slots + slot, passes & (slot < slots), box, score, column - 1 + first_label)
        used += tl.sum(passes.to(tl.int32), 1, keep_dims=True)
    for start in range(0, slots, BLOCK):
        unused = inside & (start + lane >= used) & (start + lane < slots)
        _store(out, row * slots + start + lane, unused, (0.0, 0.0, 0.0, 0.0), -float("inf"), -1)


def roi_candidates(
    out: Results,
    proposals: torch.Tensor,
    image_sizes: torch.Tensor,
    counts: torch.Tensor,
    logits: torch.Tensor,
    deltas: torch.Tensor,
    **options: object,
) -> None:
    total, columns = logits.shape
    roi_candidates_kernel[(cdiv(total, ROWS.value),)](
        logits,
        deltas,
        proposals,
        counts,
        image_sizes,
        out,
        total=total,
        rows=proposals.shape[1],
        **options,
        COLUMNS=columns,
        BLOCK=min(32, power_of_two(columns)),
    )
