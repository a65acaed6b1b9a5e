"""The box head's (proposal, class) pairs that pass the threshold: softmax, decoding and clipping in one launch."""

from __future__ import annotations

from typing import Any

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
    real = inside & (index % rows < tl.load(counts + index // rows, inside, 0))
    logits += row * COLUMNS
    peak = tl.full((ROWS, 1), -3.4e38, tl.float32)
    mass = tl.zeros((ROWS, 1), tl.float32)  # the sum of exp(logit - peak)
    for start in range(0, COLUMNS, BLOCK):
        logit = tl.load(logits + start + lane, real & (start + lane < COLUMNS), -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(logit, 1, keep_dims=True))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(logit - higher), 1, keep_dims=True)
        peak = higher

    proposal = load_box(proposals + row * 4, real)
    sizes = image_sizes + tl.minimum(index, total - 1) // rows * 2
    used = tl.zeros((ROWS, 1), tl.int32)
    for start in range(1, COLUMNS, BLOCK):
        column = start + lane
        passes = real & (column < COLUMNS)
        score = tl.div_rn(tl.exp(tl.load(logits + column, passes, 0.0).to(tl.float32) - peak), mass)
        passes &= score > threshold
        box = decode(load_box(deltas + (row * COLUMNS + column) * 4, passes), proposal, weights)
        box, large = clip(box, sizes, min_size)
        slot = used + tl.cumsum(passes.to(tl.int32), 1) - 1
        score = tl.where(large, score, -float("inf"))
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
    **options: Any,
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
