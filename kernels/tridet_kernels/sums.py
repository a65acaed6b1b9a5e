"""Repeatable sums: each program stores its own row of partial sums, and one `torch.sum` adds the rows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

ROW = tl.constexpr(8)


def new_partials(programs: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty((programs, ROW.value), dtype=torch.float32)


@triton.jit
def store_partials(partials: tl.tensor, program: tl.tensor, sums: tl.tuple) -> None:
    """Write up to `ROW` scalars as this program's row, and zeros after them."""
    column = tl.arange(0, ROW)
    row = tl.zeros((ROW,), tl.float32)
    for index in tl.static_range(len(sums)):
        row = tl.where(column == index, sums[index], row)
    tl.store(partials + program.to(tl.int64) * ROW + column, row)
