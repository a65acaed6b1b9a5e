"""Given cost matrices, laid out for the solver. A program writes one row."""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.runtime.launch import kernel, warps
from tridet_kernels.sets.solver import (
    COST_BLOCK,
    cost_row,
    empty_summary,
    new_workspace,
    problem_shape,
    solve,
    store_costs,
    store_summary,
)


@kernel(*warps(1, 4))
def given_costs_kernel(
    cost: tl.tensor,  # [P, queries, boxes]
    counts: tl.tensor,  # [P], or None
    work: tl.tuple,
    starts: tl.tensor,  # [P], written
    ends: tl.tensor,  # [P], written
    queries: tl.int32,
    boxes: tl.int32,
    problem_stride: tl.int64,
    query_stride: tl.int64,
    box_stride: tl.int64,
) -> None:
    most_rows = tl.minimum(queries, boxes)
    problem = (tl.program_id(0) // most_rows).to(tl.int64)
    row = tl.program_id(0) % most_rows
    count = boxes
    if counts is not None:
        count = tl.minimum(tl.maximum(tl.load(counts + problem), 0), boxes).to(tl.int32)
    start = problem * boxes
    tl.store(starts + problem, start, row == 0)
    tl.store(ends + problem, start + count, row == 0)
    rows, columns, padded = problem_shape(count, queries)
    if row < rows:
        source = cost + problem * problem_stride + row * tl.where(count > queries, query_stride, box_stride)
        step = tl.where(count > queries, box_stride, query_stride)
        line = cost_row(work, start, row, queries, padded)
        summary = empty_summary()
        for begin in range(0, columns, COST_BLOCK):
            column = begin + tl.arange(0, COST_BLOCK)
            values = tl.load(source + column * step, column < columns, 0.0).to(tl.float32)
            summary = store_costs(line, column, columns, values, summary)
        store_summary(work, start + row, summary)


def linear_assignment(box_index: torch.Tensor, cost: torch.Tensor, counts: torch.Tensor | None) -> None:
    problems, queries, boxes = cost.shape
    work = new_workspace(cost, 1, problems, problems * boxes, queries)
    starts = box_index.new_empty(problems)
    ends = box_index.new_empty(problems)
    grid = (problems * min(queries, boxes),)
    given_costs_kernel[grid](cost, counts, work, starts, ends, queries, boxes, *cost.stride())
    solve(box_index, work, starts, ends, problems * boxes)
