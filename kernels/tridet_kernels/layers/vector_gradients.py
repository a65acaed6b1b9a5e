"""The gradients of a network's biases and norms, from the partial sums that its passes stored, in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton.language as tl

from tridet_kernels.primitives.levels import floats, pick
from tridet_kernels.runtime.launch import LaunchCache, cdiv, kernel, warps

ROWS = tl.constexpr(256)  # per step
COLUMNS = tl.constexpr(16)  # per program


@kernel(*warps(8))
def sum_rows_kernel(
    partials: tl.tuple,  # [rows, columns] each
    totals: tl.tuple,  # [columns] each
    rows: tl.tuple,
    columns: tl.tuple,
) -> None:
    """totals[i][column] = the sum over rows of partials[i][row, column]."""
    which = tl.program_id(1)
    width = pick(columns, which).to(tl.int32)
    height = tl.where(tl.program_id(0) * COLUMNS < width, pick(rows, which).to(tl.int32), 0)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    source = pick(partials, which) + column[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, height, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        total += tl.load(source + row.to(tl.int64) * width, (row < height) & (column < width)[None, :], 0.0)
    tl.store(pick(totals, which) + column, tl.sum(total, 0), column < width)


def sum_rows(cache: LaunchCache, partials: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    rows, columns = zip(*[partial.shape for partial in partials])
    totals = [partial.new_empty(width) for partial, width in zip(partials, columns)]
    grid = cdiv(max(columns), COLUMNS.value), len(partials)
    sum_rows_kernel.launch_at(cache, grid, tuple(partials), tuple(totals), floats(rows), floats(columns))
    return totals
