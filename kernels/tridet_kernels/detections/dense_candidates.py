"""The top-k (anchor, class) pairs of each level, decoded and clipped. No other pair is scored in full or decoded.

The top-k pairs lie among the top-k anchors, if an anchor is ranked by its best class. So one pass over the logits ranks
the anchors, `select` takes their top-k, and a second pass ranks only those anchors' classes.

A rank is a score and an index, packed in one sortable integer. Ranks are stored level after level, each as [B, N].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_coding import clip, decode
from tridet_kernels.boxes.box_math import as_rows, load_rows
from tridet_kernels.primitives.levels import count_blocks, level_sizes, load_four, locate, map_offset, pick
from tridet_kernels.primitives.ordering import mirror_negatives, sort_key
from tridet_kernels.primitives.selection import NOTHING, make_rank, rank_index, rank_key, select
from tridet_kernels.runtime.launch import Results, cdiv, kernel, power_of_two, warps

ANCHORS = tl.constexpr(256)  # per program
PAIRS = tl.constexpr(1024)  # per program


class Pyramid(NamedTuple):
    heights: tuple[float, ...]  # per level
    widths: tuple[float, ...]


class Scoring(Protocol):
    threshold: float
    threshold_on: str
    square_root: bool


@triton.jit
def _rank(
    logit: tl.tensor,
    centerness: tl.tensor,  # a logit, or None
    index: tl.tensor,
    valid: tl.tensor,
    threshold: tl.tensor,
    THRESHOLD_ON: tl.constexpr,
    SQUARE_ROOT: tl.constexpr,
) -> tl.tensor:
    """NOTHING for what fails the threshold, or is NaN."""
    probability = tl.sigmoid(logit)
    if THRESHOLD_ON == "objectness":
        score = logit
        passes = probability >= threshold
    else:
        score = probability
        if centerness is not None:
            score *= tl.sigmoid(centerness)
            if SQUARE_ROOT:
                score = tl.sqrt_rn(score)
        passes = ((score if THRESHOLD_ON == "score" else probability) > threshold) & (score == score)
    return make_rank(sort_key(score), index, valid & passes)


@triton.jit
def _sum_before(level: tl.tensor, sizes: tl.tuple, per_cell: tl.constexpr, limit: tl.tensor) -> tl.tuple:
    """For one image: this level's cells, the earlier levels' cells, and the earlier levels' top-k anchors."""
    cells = tl.zeros((), tl.int32)
    cells_before = tl.zeros((), tl.int64)
    top_before = tl.zeros((), tl.int64)
    for other in tl.static_range(len(sizes.heights)):
        size = sizes.heights[other].to(tl.int32) * sizes.widths[other].to(tl.int32)
        cells = tl.where(level == other, size, cells)
        cells_before += tl.where(level > other, size, 0)
        top_before += tl.where(level > other, tl.minimum(size * per_cell, limit), 0)
    return cells, cells_before, top_before


@kernel(*warps(4, 8))
def rank_anchors_kernel(
    logits: tl.tuple,  # per level [B, PER_CELL * CLASSES, H, W]
    centerness: tl.tuple,  # per level [B, 1, H, W], or None
    ranks: tl.tensor,  # per level [B, anchors]
    sizes: tl.tuple,
    threshold: tl.tensor,
    images: tl.int32,
    blocks: tl.int32,  # per image
    PER_CELL: tl.constexpr,
    CLASSES: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    THRESHOLD_ON: tl.constexpr,
    SQUARE_ROOT: tl.constexpr,
    BLOCK: tl.constexpr,  # classes per step
) -> None:
    """ranks[anchor] = rank(max over classes of logits[anchor], anchor)."""
    image = (tl.program_id(0) // blocks).to(tl.int64)
    level, first, cells, before = locate(tl.program_id(0) % blocks, sizes.heights, sizes.widths, PER_CELL, ANCHORS)
    item = first.to(tl.int32) + tl.arange(0, ANCHORS)  # anchors in the order in which they lie in memory
    inside = item < cells * PER_CELL
    if LOGITS_LAST or PER_CELL == 1:
        cell = item // PER_CELL
        cell_anchor = item % PER_CELL
    else:
        cell = item % cells.to(tl.int32)
        cell_anchor = item // cells.to(tl.int32)
    source = pick(logits, level)
    source += map_offset(image, cell_anchor * CLASSES, cell, cells, PER_CELL * CLASSES, LOGITS_LAST)
    max_logits = tl.full((BLOCK, ANCHORS), -float("inf"), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        label = start + tl.arange(0, BLOCK)[:, None]
        offset = label if LOGITS_LAST else label * cells
        logit = tl.load(source[None, :] + offset, inside[None, :] & (label < CLASSES), -float("inf"))
        max_logits = tl.maximum(max_logits, logit)
    centerness_logit = None
    if centerness is not None:
        centerness_logit = tl.load(pick(centerness, level) + image * cells + cell, inside, 0.0).to(tl.float32)
    anchor = cell * PER_CELL + cell_anchor
    rank = _rank(tl.max(max_logits, 0), centerness_logit, anchor, inside, threshold, THRESHOLD_ON, SQUARE_ROOT)
    tl.store(ranks + (before * images + image * cells) * PER_CELL + anchor, rank, inside)


@kernel(*warps(4, 8))
def rank_classes_kernel(
    logits: tl.tuple,
    centerness: tl.tuple,
    top_anchors: tl.tensor,  # [levels, B, limit]: the top-k anchors' ranks
    ranks: tl.tensor,  # per level [B, up to `limit`, CLASSES]
    sizes: tl.tuple,
    threshold: tl.tensor,
    images: tl.int32,
    blocks: tl.int32,  # per level of an image
    limit: tl.int32,
    PER_CELL: tl.constexpr,
    CLASSES: tl.constexpr,
    LOGITS_LAST: tl.constexpr,
    THRESHOLD_ON: tl.constexpr,
    SQUARE_ROOT: tl.constexpr,
) -> None:
    """ranks[slot, class] = rank(logits[anchor, class], anchor * CLASSES + class), for the anchor in top_anchors."""
    image = (tl.program_id(0) // blocks // len(logits)).to(tl.int64)
    level = tl.program_id(0) // blocks % len(logits)
    cells, _, top_before = _sum_before(level, sizes, PER_CELL, limit)
    count = tl.minimum(cells * PER_CELL, limit)
    pair = tl.program_id(0) % blocks * PAIRS + tl.arange(0, PAIRS)
    slot = pair // CLASSES
    label = pair % CLASSES
    anchor_rank = tl.load(top_anchors + (level * images + image) * limit + slot, slot < count, NOTHING)
    valid = anchor_rank != NOTHING
    anchor = rank_index(anchor_rank)
    cell = anchor // PER_CELL
    offset = map_offset(image, anchor % PER_CELL * CLASSES + label, cell, cells, PER_CELL * CLASSES, LOGITS_LAST)
    logit = tl.load(pick(logits, level) + offset, valid, 0.0).to(tl.float32)
    centerness_logit = None
    if centerness is not None:
        centerness_logit = tl.load(pick(centerness, level) + image * cells + cell, valid, 0.0).to(tl.float32)
    rank = _rank(logit, centerness_logit, anchor * CLASSES + label, valid, threshold, THRESHOLD_ON, SQUARE_ROOT)
    tl.store(ranks + (top_before * images + image * count) * CLASSES + pair, rank, slot < count)


@kernel(exact=True)
def decode_candidates_kernel(
    deltas: tl.tuple,  # per level [B, PER_CELL * 4, H, W]
    ranks: tl.tensor,  # [levels, B, limit]: the top-k pairs' ranks, sorted
    anchors: tl.tensor,  # [A, 4]
    image_sizes: tl.tensor,  # [B, 2]
    out: tl.tuple,  # `Candidates` of [B, levels * limit]
    sizes: tl.tuple,
    weights: tl.tuple,  # None for distances
    min_size: tl.tensor,
    images: tl.int32,
    limit: tl.int32,
    PER_CELL: tl.constexpr,
    CLASSES: tl.constexpr,
    DELTAS_LAST: tl.constexpr,
) -> None:
    """out[slot] = clip(decode(deltas[anchor], anchors[anchor])), with score and class, for the pair of ranks[slot]."""
    blocks = tl.cdiv(limit, ANCHORS)
    row = tl.program_id(0) // blocks
    image = (row // len(deltas)).to(tl.int64)
    level = row % len(deltas)
    cells, cells_before, _ = _sum_before(level, sizes, PER_CELL, limit)
    slot = tl.program_id(0) % blocks * ANCHORS + tl.arange(0, ANCHORS)
    rank = tl.load(ranks + (level * images + image) * limit + slot, slot < limit, NOTHING)
    valid = rank != NOTHING
    score = mirror_negatives(rank_key(rank)).to(tl.float32, bitcast=True)
    pair = rank_index(rank)
    index = pair // CLASSES
    anchor = load_rows(anchors, cells_before * PER_CELL + index, valid)
    cell = index // PER_CELL
    channel = index % PER_CELL * 4
    delta = load_four(pick(deltas, level), image, channel, cell, cells.to(tl.int64), valid, PER_CELL * 4, DELTAS_LAST)
    if weights is None:
        x = 0.5 * (anchor[0] + anchor[2])
        y = 0.5 * (anchor[1] + anchor[3])
        unit = anchor[2] - anchor[0]
        box = x - delta[0] * unit, y - delta[1] * unit, x + delta[2] * unit, y + delta[3] * unit
    else:
        box = decode(delta, anchor, weights)
    box, large_enough = clip(box, image_sizes + image * 2, min_size)
    place = row.to(tl.int64) * limit + slot
    tl.store(out.boxes + place[:, None] * 4 + tl.arange(0, 4)[None, :], as_rows(box), (slot < limit)[:, None])
    tl.store(out.scores + place, tl.where(valid & large_enough, score, -float("inf")), slot < limit)
    tl.store(out.labels + place, pair % CLASSES, slot < limit)


def dense_candidates(
    out: Results,
    anchors: torch.Tensor,
    image_sizes: torch.Tensor,
    logits: Sequence[torch.Tensor],
    deltas: Sequence[torch.Tensor],
    centerness_logits: Sequence[torch.Tensor] | None,
    *,
    scoring: Scoring,
    limit: int,
    min_size: float,
    weights: tuple[float, ...] | None,
    logits_last: bool,
    deltas_last: bool,
) -> None:
    images = image_sizes.shape[0]
    per_cell = deltas[0].shape[1] // 4
    classes = logits[0].shape[1] // per_cell
    sizes = Pyramid(*level_sizes(logits))
    common = {"sizes": sizes, "images": images, "PER_CELL": per_cell, "CLASSES": classes}
    ranking = {
        "logits": tuple(logits),
        "centerness": centerness_logits and tuple(centerness_logits),
        "threshold": float(scoring.threshold),
        "LOGITS_LAST": logits_last,
        "THRESHOLD_ON": scoring.threshold_on,
        "SQUARE_ROOT": scoring.square_root,
        **common,
    }

    lengths = [int(height) * int(width) * per_cell for height, width in zip(sizes.heights, sizes.widths)]
    ranks = image_sizes.new_empty(images * sum(lengths))
    blocks = count_blocks(sizes.heights, sizes.widths, per_cell, ANCHORS.value)
    rank_anchors_kernel[(images * blocks,)](ranks=ranks, blocks=blocks, BLOCK=min(16, power_of_two(classes)), **ranking)
    top_ranks = select(ranks, images, lengths, limit)

    if classes > 1:
        lengths = [min(length, limit) * classes for length in lengths]
        ranks = image_sizes.new_empty(images * sum(lengths))
        blocks = cdiv(max(lengths), PAIRS.value)
        rank_classes_kernel[(images * len(logits) * blocks,)](
            top_anchors=top_ranks, ranks=ranks, blocks=blocks, limit=limit, **ranking
        )
        top_ranks = select(ranks, images, lengths, limit)

    decode_candidates_kernel[(images * len(logits) * cdiv(limit, ANCHORS.value),)](
        tuple(deltas),
        top_ranks,
        anchors,
        image_sizes,
        out,
        weights=weights,
        min_size=min_size,
        limit=limit,
        DELTAS_LAST=deltas_last,
        **common,
    )
