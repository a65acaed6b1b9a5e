"""Balanced sampling: `select` draws positives and negatives by random keys, and a kernel gathers and encodes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_coding import encode
from tridet_kernels.boxes.box_math import as_rows, load_rows
from tridet_kernels.dense.targets import BACKGROUND, IGNORED
from tridet_kernels.primitives.selection import NOTHING, make_rank, rank_index, select
from tridet_kernels.runtime.launch import Results, cdiv, kernel

KEYS = tl.constexpr(1024)  # per program
SAMPLES = tl.constexpr(256)  # per program


@kernel()
def sample_ranks_kernel(
    matches: tl.tensor,  # [B, length]
    random: tl.tensor,  # [B, length]
    labels: tl.tensor,  # [B, rows]
    ranks: tl.tensor,  # [B, 2, length]
    length: tl.int32,
    rows: tl.int32,
    FIRST_LABEL: tl.constexpr,
) -> None:
    """ranks[0, a] = rank(random[a], a) if anchor a is positive, else NOTHING. ranks[1] is the same for negatives."""
    blocks = tl.cdiv(length, KEYS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    index = tl.program_id(0) % blocks * KEYS + tl.arange(0, KEYS)
    inside = index < length
    match = tl.load(matches + image * length + index, inside, IGNORED)
    positive = (match >= 0) & (match < rows)
    negative = match == BACKGROUND
    if FIRST_LABEL == 1:
        label = tl.load(labels + image * rows + match, positive, -1)
        positive = label > 0
        negative |= label == 0
    key = tl.load(random + image * length + index, inside)
    tl.store(ranks + image * 2 * length + index, make_rank(key, index, positive), inside)
    tl.store(ranks + (image * 2 + 1) * length + index, make_rank(key, index, negative), inside)


@triton.jit
def _count_drawn(drawn: tl.tensor, limit: tl.tensor) -> tl.tensor:
    counts = tl.zeros((SAMPLES,), tl.int32)
    for start in range(0, limit, SAMPLES):
        slot = start + tl.arange(0, SAMPLES)
        counts += (tl.load(drawn + slot, slot < limit, NOTHING) != NOTHING).to(tl.int32)
    return tl.sum(counts)


@kernel()
def sample_gather_kernel(
    anchors: tl.tensor,  # [length, 4] or [B, length, 4]
    matches: tl.tensor,  # [B, length]
    boxes: tl.tensor,  # [B, rows, 4]
    labels: tl.tensor,  # [B, rows]
    drawn: tl.tensor,  # [B, 2, samples]: the highest ranks
    out: tl.tuple,  # `Samples`
    weights: tl.tuple,
    length: tl.int32,
    image_stride: tl.int32,  # in anchors; 0 if the images share them
    rows: tl.int32,
    samples: tl.int32,
    most_positives: tl.int32,
    first_label: tl.int32,
) -> None:
    """out = up to `most_positives` of the drawn positives, then drawn negatives up to `samples`, then padding."""
    image = tl.program_id(0).to(tl.int64)
    drawn += image * 2 * samples
    positives = _count_drawn(drawn, most_positives)
    count = positives + _count_drawn(drawn + samples, samples - positives)
    if tl.program_id(1) == 0:
        tl.store(out.counts + image, count)
        tl.store(out.positives + image, positives)

    slot = tl.program_id(1) * SAMPLES + tl.arange(0, SAMPLES)
    positive = slot < positives
    taken = slot < count
    rank = tl.load(drawn + tl.where(positive, slot, samples + slot - positives), taken)
    index = tl.where(taken, rank_index(rank), 0).to(tl.int64)
    anchor = load_rows(anchors + image * image_stride * 4, index, taken)
    match = tl.load(matches + image * length + index, positive, 0)
    deltas = encode(load_rows(boxes, image * rows + match, positive), anchor, weights)
    label = tl.load(labels + image * rows + match, positive, 0) - first_label

    inside = slot < samples
    place = image * samples + slot
    sides = place[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(out.indices + place, index, inside)
    tl.store(out.boxes + sides, as_rows(anchor), inside[:, None])
    tl.store(out.matches + place, tl.where(positive, match, tl.where(taken, BACKGROUND, IGNORED)), inside)
    tl.store(out.labels + place, tl.where(positive, label, -1), inside)
    tl.store(out.deltas + sides, tl.where(positive[:, None], as_rows(deltas), 0.0), inside[:, None])


def sample_boxes(
    out: Results,
    anchors: torch.Tensor,
    matches: torch.Tensor,
    random: torch.Tensor,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    *,
    samples: int,
    most_positives: int,
    weights: tuple[float, ...],
    first_label: int,
) -> None:
    images, length = matches.shape
    rows = labels.shape[1]
    ranks = out.indices.new_empty((images, 2, length))
    sample_ranks_kernel[(images * cdiv(length, KEYS.value),)](
        matches, random, labels, ranks, length, rows, FIRST_LABEL=first_label
    )
    sample_gather_kernel[images, max(1, cdiv(samples, SAMPLES.value))](
        anchors,
        matches,
        boxes,
        labels,
        drawn=select(ranks, 2 * images, [length], samples),
        out=out,
        weights=weights,
        length=length,
        image_stride=length if anchors.dim() == 3 else 0,
        rows=rows,
        samples=samples,
        most_positives=most_positives,
        first_label=first_label,
    )
