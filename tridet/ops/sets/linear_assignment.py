"""Many linear assignment problems in one call."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tridet.ops.checks import ShapeError, check_floating
from tridet.ops.dense.inputs import check_integers
from tridet.ops.op import Op
from tridet.reference.sets import linear_assignment as reference


def _box_index(cost: Tensor, _counts: Tensor | None) -> Tensor:
    return cost.new_empty(cost.shape[:2], dtype=torch.int64)


_linear_assignment = Op(
    "sets.linear_assignment.linear_assignment", reference.linear_assignment, _box_index, reads_values=True
)


def linear_assignment(cost: Tensor, counts: Tensor | None = None) -> Tensor:
    """Choose min(Q, N) pairs of least total cost in each matrix, as SciPy's `linear_sum_assignment` does for one.

    The kernels add in float32. A pair whose cost is NaN, infinite or beyond ±1e30 is taken only where it must be.

    Args:
        cost: [..., Q, N], with any strides.
        counts: Integers that broadcast to [...]: how many of each matrix's columns are real. The others may hold
            anything. By default all are real.

    Returns:
        [..., Q] int64: each row's column, or -1.
    """
    if not isinstance(cost, Tensor):
        raise TypeError(f"cost must be a tensor, got {type(cost).__name__}")
    if cost.dim() < 2:
        raise ShapeError(f"cost must be [..., Q, N], got {list(cost.shape)}")
    check_floating("cost", cost)
    *leading, queries, boxes = cost.shape
    if counts is not None:
        check_integers("counts", counts, getattr(counts, "shape", ()), cost)
        sizes = zip(counts.shape[::-1], leading[::-1])
        if counts.dim() > len(leading) or any(size not in (1, expected) for size, expected in sizes):
            raise ShapeError(f"counts {list(counts.shape)} do not broadcast to the matrices of cost {list(cost.shape)}")
        counts = counts.long().expand(leading).contiguous().view(-1)
    if cost.numel() == 0:
        return cost.new_full((*leading, queries), -1, dtype=torch.int64)
    matrices = cost.detach().reshape(math.prod(leading), queries, boxes)
    return _linear_assignment(matrices, counts).view(*leading, queries)
