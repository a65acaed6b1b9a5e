"""The exact solver of assignment problems: one warp a problem, by shortest augmenting paths.

A problem pairs one image's boxes with one run of queries. The fewer of the two are its rows, so that every row gets a
column. An earlier kernel writes each row with `store_costs` and `store_summary`. The search keeps its state in memory,
where the loads hide behind that of the costs, so no number of boxes is too large or needs another binary.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.runtime.launch import kernel, power_of_two, warps

LARGEST_COST = tl.constexpr(1e30)  # a cost beyond this counts as not finite, so that sums of costs stay within float32
INFINITY = tl.constexpr(float("inf"))
FREE = tl.constexpr(2**31 - 1)  # the owner of a column that has none; any row's claim is lower
UNREACHED = tl.constexpr(2**31 - 1)
CLOSED = tl.constexpr(-(2**31))  # the sign bit of a distance that is final
TAKEN = tl.constexpr(2**30)  # added to a column's number, so that ties go to a free column
COST_BLOCK = tl.constexpr(128)  # columns per step, where a row is written
ROW_BLOCK = tl.constexpr(64)


class Workspace(NamedTuple):
    """Each run has a slot for each of the batch's boxes. An image's rows lie in its boxes' slots."""

    costs: torch.Tensor  # [runs, slots, pitch]; infinite where the cost is not finite
    # [runs, slots, 4]: a row's cheapest column or -1, the bits of its least and greatest finite costs, and an entry
    # of the queue of rows that must search
    summaries: torch.Tensor
    state: torch.Tensor  # for each column of each problem: its dual, distance, predecessor and owner


def new_workspace(like: torch.Tensor, runs: int, images: int, slots: int, queries: int) -> Workspace:
    pitch = (queries + 6) // 4 * 4
    return Workspace(
        like.new_empty(runs * slots * pitch, dtype=torch.float32),
        like.new_empty(runs * slots * 4, dtype=torch.int32),
        like.new_empty(runs * (slots + images * (pitch + 4)) * 4, dtype=torch.int32),
    )


@triton.jit
def _pitch(queries: tl.tensor) -> tl.tensor:
    """With 3 to spare, an image's slots also hold its padded rows when those are queries."""
    return (queries + 6) // 4 * 4


@triton.jit
def problem_shape(count: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """The rows, the columns, and the columns padded for 16-byte loads."""
    columns = tl.maximum(count, queries)
    return tl.minimum(count, queries), columns, (columns + 3) // 4 * 4


@triton.jit
def cost_row(work: tl.tuple, first_slot: tl.tensor, row: tl.tensor, queries: tl.tensor, padded: tl.tensor) -> tl.tensor:
    return work.costs + first_slot * _pitch(queries) + row.to(tl.int64) * padded


@triton.jit
def empty_summary() -> tl.tuple:
    return tl.full((), -1, tl.int32), tl.full((), INFINITY, tl.float32), tl.full((), -INFINITY, tl.float32)


@triton.jit
def store_costs(line: tl.tensor, column: tl.tensor, columns: tl.tensor, cost: tl.tensor, summary: tl.tuple) -> tl.tuple:
    """Write a block of a row, and return the row's summary so far."""
    finite = (column < columns) & (tl.abs(cost) <= LARGEST_COST)
    stored = tl.where(finite, cost, INFINITY)
    tl.store(line + column, stored, column < (columns + 3) // 4 * 4)
    low = tl.min(stored)
    cheapest = tl.min(tl.where(stored == low, column, FREE))
    high = tl.max(tl.where(finite, cost, -INFINITY))
    return tl.where(low < summary[1], cheapest, summary[0]), tl.minimum(low, summary[1]), tl.maximum(high, summary[2])


@triton.jit
def store_summary(work: tl.tuple, slot: tl.tensor, summary: tl.tuple) -> None:
    tl.store(work.summaries + slot * 4, summary[0])
    tl.store(work.summaries + slot * 4 + 1, _bits(summary[1]))
    tl.store(work.summaries + slot * 4 + 2, _bits(summary[2]))


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _claim(summaries: tl.tensor, owners: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Each row claims its cheapest column, and the lowest row wins. Returns the stand-in for an infinite cost.

    That is more than any choice among the finite costs can save, and no more, so that the duals keep their precision.
    """
    lows = tl.full((ROW_BLOCK,), INFINITY, tl.float32)
    highs = -lows
    for begin in range(0, rows, ROW_BLOCK):
        row = begin + tl.arange(0, ROW_BLOCK)
        cheapest = tl.load(summaries + row * 4, row < rows, -1)
        lows = tl.where(row < rows, tl.minimum(lows, _float(tl.load(summaries + row * 4 + 1, row < rows, 0))), lows)
        highs = tl.where(row < rows, tl.maximum(highs, _float(tl.load(summaries + row * 4 + 2, row < rows, 0))), highs)
        tl.atomic_min(owners + cheapest, row, cheapest >= 0, sem="relaxed", scope="cta")
    high = tl.max(highs)
    high = tl.where(high == -INFINITY, 0.0, high)
    spread = high - tl.minimum(tl.min(lows), high)
    return high + tl.maximum(tl.maximum((rows + 1) * spread, tl.abs(high)), 1 / LARGEST_COST)


@triton.jit
def _queue_losers(summaries: tl.tensor, owners: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """List the rows whose claim failed, and return their number."""
    losers = tl.zeros((), tl.int32)
    for begin in range(0, rows, ROW_BLOCK):
        row = begin + tl.arange(0, ROW_BLOCK)
        cheapest = tl.load(summaries + row * 4, row < rows, -1)
        lost = (row < rows) & (tl.load(owners + cheapest, cheapest >= 0, -1) != row)
        tl.store(summaries + (losers + tl.cumsum(lost.to(tl.int32), 0) - 1) * 4 + 3, row, lost)
        losers += tl.sum(lost.to(tl.int32))
    return losers


@triton.jit
def _search(
    costs: tl.tensor,
    state: tl.tuple,
    row: tl.tensor,
    cheapest: tl.tensor,
    padded: tl.tensor,
    penalty: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Dijkstra's search from `row` to the nearest free column. Returns that column and its distance.

    Distances are never negative, so their bits compare as they do. Each step closes a column, so the search ends.
    """
    duals, distances, previous, owners = state
    via = tl.full((), -1, tl.int32)  # the column through which `row` was reached
    reached = tl.zeros((), tl.float32)
    while row != FREE:
        # A row's own dual is implied: its reduced cost is 0 at the column that it owns.
        line = costs + row.to(tl.int64) * padded
        own_cost = tl.minimum(tl.load(line + tl.where(via < 0, cheapest, via)), penalty)
        own_dual = _float(tl.load(duals + via, via >= 0, 0))
        nearest = tl.full((), UNREACHED, tl.uint32)
        nearest_key = tl.full((), FREE, tl.int32)
        for begin in range(0, padded, BLOCK):
            column = begin + tl.arange(0, BLOCK)
            inside = column < padded
            cost = tl.minimum(tl.load(line + column, inside, 0.0), penalty)
            dual = _float(tl.load(duals + column, inside, 0))
            known = tl.load(distances + column, inside, CLOSED)
            key = tl.where(tl.load(owners + column, inside, FREE) == FREE, column, column + TAKEN)
            onward = _bits(tl.maximum((cost - own_cost) - (dual - own_dual), 0.0) + reached)
            known = tl.where(column == via, known | CLOSED, known)
            tl.store(previous + column, via, onward < known)
            known = tl.minimum(onward, known)
            tl.store(distances + column, known, inside)
            unsigned = known.to(tl.uint32, bitcast=True)  # now the closed come last
            least = tl.min(unsigned)
            least_key = tl.min(tl.where(unsigned == least, key, FREE))
            closer = (least < nearest) | ((least == nearest) & (least_key < nearest_key))
            nearest = tl.where(closer, least, nearest)
            nearest_key = tl.where(closer, least_key, nearest_key)
        tl.debug_barrier()
        via = nearest_key & (TAKEN - 1)
        reached = _float(nearest)
        row = tl.load(owners + via)
    return via, reached


@triton.jit
def _augment(state: tl.tuple, row: tl.tensor, column: tl.tensor) -> None:
    """Move each owner on the path to `column` one column on, and give the first to `row`."""
    _, _, previous, owners = state
    before = tl.load(previous + column)
    while before >= 0:
        tl.store(owners + column, tl.load(owners + before))
        column = before
        before = tl.load(previous + column)
    tl.store(owners + column, row)


@kernel(*warps(1))
def solve_kernel(
    work: tl.tuple,
    starts: tl.tensor,  # [B]: each image's first slot
    ends: tl.tensor,  # [B]
    box_index: tl.tensor,  # [runs / groups, B, groups, queries]
    images: tl.int32,
    groups: tl.int32,
    slots: tl.int64,
    queries: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    problem = tl.program_id(0)
    run = problem // images
    image = problem % images
    start = tl.load(starts + image)
    count = (tl.load(ends + image) - start).to(tl.int32)
    rows, columns, padded = problem_shape(count, queries)
    first_slot = run * slots + start
    costs = work.costs + first_slot * _pitch(queries)
    summaries = work.summaries + first_slot * 4
    duals = work.state + (first_slot // 4 * 4 + problem.to(tl.int64) * (_pitch(queries) + 4)) * 4
    distances = duals + padded
    owners = duals + 3 * padded
    state = (duals, distances, duals + 2 * padded, owners)

    for begin in range(0, padded, BLOCK):
        column = begin + tl.arange(0, BLOCK)
        tl.store(duals + column, 0, column < padded)
        tl.store(distances + column, tl.where(column < columns, UNREACHED, CLOSED), column < padded)
        tl.store(owners + column, FREE, column < padded)
    tl.debug_barrier()
    penalty = _claim(summaries, owners, rows)
    tl.debug_barrier()
    losers = _queue_losers(summaries, owners, rows)
    tl.debug_barrier()

    for loser in range(losers):
        row = tl.load(summaries + loser * 4 + 3)
        cheapest = tl.maximum(tl.load(summaries + row * 4), 0)
        end, length = _search(costs, state, row, cheapest, padded, penalty, BLOCK)
        for begin in range(0, padded, BLOCK):
            column = begin + tl.arange(0, BLOCK)
            known = tl.load(distances + column, column < padded, 0)
            dual = _float(tl.load(duals + column, column < padded, 0))
            dual += tl.where(known < 0, _float(known & UNREACHED) - length, 0.0)
            tl.store(duals + column, _bits(dual), column < padded)
            tl.store(distances + column, tl.where(column < columns, UNREACHED, CLOSED), column < padded)
        _augment(state, row, end)
        tl.debug_barrier()

    out = box_index + ((run // groups * images + image).to(tl.int64) * groups + run % groups) * queries
    for begin in range(0, columns, BLOCK):
        column = begin + tl.arange(0, BLOCK)
        owner = tl.load(owners + column, column < columns, FREE)
        if count > queries:
            tl.store(out + owner, column, owner != FREE)
        else:
            tl.store(out + column, tl.where(owner == FREE, -1, owner), column < columns)


def solve(
    box_index: torch.Tensor, work: Workspace, starts: torch.Tensor, ends: torch.Tensor, slots: int, groups: int = 1
) -> None:
    images = starts.shape[0]
    queries = box_index.shape[-1] // groups
    block = min(max(power_of_two(queries), 128), 512)
    solve_kernel[(box_index.numel() // queries,)](work, starts, ends, box_index, images, groups, slots, queries, block)
