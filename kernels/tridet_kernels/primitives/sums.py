"""Repeatable sums: each program stores its own row of partial sums, and a later launch adds the rows.

For a head's losses a row holds pairs: the first loss's sum, the count that divides it, the second's sum, and so on.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridet_kernels.runtime.launch import Results, kernel, warps

ROW = tl.constexpr(8)
ROWS_AT_ONCE = tl.constexpr(512)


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


@triton.jit
def _column_totals(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """[ROW] sums of `count` values, laid out in rows."""
    place = tl.arange(0, ROWS_AT_ONCE)[:, None] * ROW + tl.arange(0, ROW)[None, :]
    totals = tl.zeros((ROWS_AT_ONCE, ROW), tl.float32)
    for start in range(0, count, ROWS_AT_ONCE * ROW):
        totals += tl.load(values + start + place, start + place < count, 0.0)
    return tl.sum(totals, 0)


@triton.jit
def _entry(row: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, ROW) == column, row, 0.0))


@kernel(*warps(8))
def image_totals_kernel(
    partials: tl.tensor,  # [B, rows, ROW]
    totals: tl.tensor,  # [B, ROW]
    weights: tl.tensor,  # [B], or None
    rows: tl.int32,
) -> None:
    """totals[b] = the sum of image b's rows, with its first count raised to 1.

    With `weights`, weights[b] is 1 over that count, the sums are multiplied by it, and every count is 1.
    """
    image = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, ROW)
    row = _column_totals(partials + image * rows * ROW, rows * ROW)
    count = tl.maximum(_entry(row, 1), 1.0)
    if weights is None:
        row = tl.where(column == 1, count, row)
    else:
        row = tl.where(column % 2 == 0, row / count, 1.0)
        tl.store(weights + image, 1 / count)
    tl.store(totals + image * ROW + column, row)


def image_totals(partials: torch.Tensor, images: int, weights: torch.Tensor | None = None) -> torch.Tensor:
    totals = new_partials(images, partials)
    image_totals_kernel[(images,)](partials, totals, weights, rows=partials.shape[0] // max(1, images))
    return totals


@kernel(*warps(8))
def finish_losses_kernel(
    partials: tl.tensor,  # [rows, ROW]
    extra: tl.tensor,  # [extras] more terms of the first sum, or None
    losses: tl.tuple,  # K scalars
    counts: tl.tensor,  # [K]
    divisors: tl.tensor,  # [K]
    rows: tl.int32,
    extras: tl.int32,
    least: tl.tensor,
) -> None:
    """losses[k] = sum k / divisors[k], where a divisor is count k raised to `least`, or 1 if nothing was counted."""
    totals = _column_totals(partials, rows * ROW)
    if extra is not None:
        totals += tl.where(tl.arange(0, ROW) == 0, tl.sum(_column_totals(extra, extras)), 0.0)
    for index in tl.static_range(len(losses)):
        count = _entry(totals, 2 * index + 1)
        divisor = tl.where(count == 0, 1.0, tl.where(count < least, least, count))
        tl.store(losses[index], tl.div_rn(_entry(totals, 2 * index), divisor))
        tl.store(counts + index, count)
        tl.store(divisors + index, divisor)


def finish_losses(out: Results, partials: torch.Tensor, extra: torch.Tensor | None = None, least: float = 0.0) -> None:
    """Fill a `Losses`."""
    extras = 0 if extra is None else extra.shape[0]
    rows = partials.shape[0]
    kind = partials.device, extra is None, len(out.values)  # every tensor here is new, and float32
    finish_losses_kernel.launch_as(
        kind, 1, partials, extra, tuple(out.values), out.counts, out.divisors, rows, extras, float(least)
    )


@triton.jit
def sum_gradient(upstream: tl.tuple, divisors: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """The gradient of a loss's sum, from those of the finished losses."""
    return tl.load(upstream[INDEX]) / tl.load(divisors + INDEX)


def reduction_scale(reduction: str, count: int) -> float:
    return 1 / max(1, count) if reduction == "mean" else 1.0


def compact_upstream(upstream: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The gradient of the result, and whether it is one number, as it also is after the caller's `.sum()`."""
    return (upstream.contiguous(), False) if any(upstream.stride()) else (upstream, True)
