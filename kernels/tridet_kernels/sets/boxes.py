"""Finding a set's predictions and an image's true boxes. A box is a tuple of centre x and y, width and height."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_box, divisor, load_box, overlap
from tridet_kernels.primitives.levels import pick


class Layout(NamedTuple):
    """Where the rows of some [s, B, q, C] or [B, q, C] parts lie. These are floats so that none causes a recompile."""

    first_sets: tuple[float, ...]
    lengths: tuple[float, ...]  # q
    set_strides: tuple[float, ...]  # in rows
    image_strides: tuple[float, ...]


class Truth(NamedTuple):
    """Image b has the rows from `starts[b]` to `ends[b]`."""

    boxes: torch.Tensor
    labels: torch.Tensor
    starts: torch.Tensor
    ends: torch.Tensor


def layout_of(parts: Sequence[torch.Tensor]) -> Layout:
    entries = []
    first = 0.0
    for part in parts:
        *sets, _, length, width = part.shape
        strides = part.stride()
        entries.append((first, float(length), strides[0] / width if sets else 0.0, strides[-3] / width))
        first += sets[0] if sets else 1
    return Layout._make(zip(*entries))


@triton.jit
def _part_of(layout: tl.tuple, set_index: tl.tensor) -> tl.tensor:
    part = tl.zeros((), tl.int32)
    for candidate in tl.static_range(1, len(layout.first_sets)):
        part = tl.where(set_index >= layout.first_sets[candidate], candidate, part)
    return part


@triton.jit
def missing_queries(layout: tl.tuple, set_index: tl.tensor, length: tl.tensor) -> tl.tensor:
    """How many fewer than `length` queries a set has. It lacks the first ones."""
    return length - pick(layout.lengths, _part_of(layout, set_index)).to(tl.int32)


@triton.jit
def query_rows(
    parts: tl.tuple,
    layout: tl.tuple,
    set_index: tl.tensor,
    image: tl.tensor,
    query: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Pointers to the rows of `query`, which counts among a set's last `length` queries."""
    part = _part_of(layout, set_index)
    row = (set_index - pick(layout.first_sets, part).to(tl.int64)) * pick(layout.set_strides, part).to(tl.int64)
    row += image * pick(layout.image_strides, part).to(tl.int64) - missing_queries(layout, set_index, length)
    return pick(parts, part) + (row + query) * WIDTH


@triton.jit
def _clamped(value: tl.tensor) -> tl.tensor:
    """To [0, 1]. NaN stays NaN."""
    return tl.where(value < 0, 0.0, tl.where(value > 1, 1.0, value))


@triton.jit
def load_predicted(rows: tl.tensor, mask: tl.tensor, CLAMP: tl.constexpr) -> tl.tuple:
    if len(rows.shape) == 1:
        box = as_box(tl.load(rows[:, None] + tl.arange(0, 4)[None, :], mask[:, None], 0.0).to(tl.float32))
    else:
        box = load_box(rows, mask)
    if CLAMP:
        box = (_clamped(box[0]), _clamped(box[1]), _clamped(box[2]), _clamped(box[3]))
    return box


@triton.jit
def load_true(boxes: tl.tensor, image_sizes: tl.tensor, image: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """With `image_sizes`, the boxes are xyxy pixels."""
    box = load_box(boxes + row * 4, mask)
    if image_sizes is not None:
        height = tl.load(image_sizes + image * 2).to(tl.float32)
        width = tl.load(image_sizes + image * 2 + 1).to(tl.float32)
        box = (
            tl.div_rn((box[0] + box[2]) * 0.5, width),
            tl.div_rn((box[1] + box[3]) * 0.5, height),
            tl.div_rn(box[2] - box[0], width),
            tl.div_rn(box[3] - box[1], height),
        )
    return box


@triton.jit
def corners(box: tl.tuple) -> tl.tuple:
    return box[0] - 0.5 * box[2], box[1] - 0.5 * box[3], box[0] + 0.5 * box[2], box[1] + 0.5 * box[3]


@triton.jit
def l1_distance(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return tl.abs(a[0] - b[0]) + tl.abs(a[1] - b[1]) + tl.abs(a[2] - b[2]) + tl.abs(a[3] - b[3])


@triton.jit
def pair_iou(a: tl.tuple, b: tl.tuple, paired: tl.tensor, eps: tl.tensor) -> tl.tensor:
    width, height, union = overlap(corners(a), corners(b))
    return tl.where(paired, width * height / divisor(union + eps), 0.0)
