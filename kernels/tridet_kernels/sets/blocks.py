"""How the loss kernels divide their work. A program takes a block of one set's and one image's queries.

The `leading` denoising queries and the matched ones never share a block, since their losses are summed apart.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.runtime.launch import cdiv
from tridet_kernels.sets.boxes import load_true

QUERIES = tl.constexpr(32)


class Pairs(NamedTuple):
    box_index: torch.Tensor  # [S, B, queries]
    shared_index: torch.Tensor  # [B, leading + queries]
    counts: torch.Tensor  # [2, S, 4]


def count_blocks(pairs: Pairs) -> tuple[int, tuple[int, int, int, int]]:
    """The programs of one set; and the sets, images, leading queries and matched queries."""
    sets, images, queries = pairs.box_index.shape
    leading = pairs.shared_index.shape[1] - queries
    return images * (cdiv(leading, QUERIES.value) + cdiv(queries, QUERIES.value)), (sets, images, leading, queries)


@triton.jit
def locate_block(images: tl.tensor, leading: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """A program's set and image, 1 if it is denoising and else 0, its queries among all, and which of them exist."""
    leading_blocks = tl.cdiv(leading, QUERIES)
    blocks = leading_blocks + tl.cdiv(queries, QUERIES)
    matrix = tl.program_id(0) // blocks
    block = tl.program_id(0) % blocks
    denoising = block < leading_blocks
    query = tl.where(denoising, block * QUERIES, leading + (block - leading_blocks) * QUERIES) + tl.arange(0, QUERIES)
    inside = query < tl.where(denoising, leading, leading + queries)
    return matrix // images, matrix % images, denoising.to(tl.int32), query, inside


@triton.jit
def load_pairs(
    pairs: tl.tuple,
    truth: tl.tuple,
    image_sizes: tl.tensor,
    block: tl.tuple,
    images: tl.tensor,
    leading: tl.tensor,
    queries: tl.tensor,
    SHARED: tl.constexpr,
) -> tl.tuple:
    """Whether each query has a box, that box's row, and the box. With SHARED, the matched queries take the union's."""
    set_index, image, denoising, query, inside = block
    indices = pairs.shared_index + image * (leading + queries)
    if not SHARED:
        if denoising == 0:
            indices = pairs.box_index + (set_index * images + image).to(tl.int64) * queries - leading
    index = tl.load(indices + query, inside, -1)
    start = tl.load(truth.starts + image)
    paired = (index >= 0) & (index < tl.load(truth.ends + image) - start)
    return paired, start + index, load_true(truth.boxes, image_sizes, image, start + index, paired)


@triton.jit
def load_count(pairs: tl.tuple, block: tl.tuple, sets: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(pairs.counts + (block[2] * sets + block[0]) * 4 + COLUMN)


@triton.jit
def load_scale(pairs: tl.tuple, block: tl.tuple, sets: tl.tensor, ranks: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """What multiplies the sum of the class loss (column 0) or of a box loss (column 1)."""
    count = load_count(pairs, block, sets, COLUMN)
    return ranks / tl.where(count == 0, 1.0, count)


@triton.jit
def load_upstream(upstream: tl.tensor, strides: tl.tuple, block: tl.tuple, LOSS: tl.constexpr) -> tl.tensor:
    """`strides` are from the matched rows to the denoising ones, from row to row, and from set to set."""
    return tl.load(upstream + block[2] * strides[0] + LOSS * strides[1] + block[0] * strides[2])
