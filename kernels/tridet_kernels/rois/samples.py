"""RoIAlign's samples along one axis. The op is separable: a cell's weight in a bin is the product of one per axis."""

from __future__ import annotations

from typing import Protocol

import triton
import triton.language as tl

from tridet_kernels.rois.geometry import Span, clamp


class Sampling(Protocol):
    height: int
    width: int
    ratio: int
    aligned: bool


@triton.jit
def plan_samples(bins: Span, low: tl.tensor, length: tl.tensor, RATIO: tl.constexpr) -> tl.tuple:
    """The samples in each bin, the first one to visit, and how many to visit.

    Adaptive sampling visits only those from `low` to `low + length`, since a huge RoI has billions.
    """
    if RATIO > 0:
        grid = tl.full((), RATIO, tl.float32)
        first = 0.0
        visits = tl.full((), RATIO, tl.int32)
    else:
        grid = tl.ceil(bins.bin_size)
        density = grid / tl.maximum(bins.bin_size, 1.0)
        first = tl.maximum(tl.floor((low - bins.start) * density - 1), 0.0)
        visits = tl.where((grid > 0) & (grid < float("inf")), tl.minimum(grid, density * length + 3), 0.0).to(tl.int32)
        if len(visits.shape) > 0:
            visits = tl.max(visits)
    return grid, first, visits


@triton.jit
def place_sample(bins: Span, grid: tl.tensor, sample: tl.tensor, size: tl.tensor) -> tl.tuple:
    """A sample's position, clamped to the map, and its weight in its bin: 0 if it is more than a cell outside."""
    position = bins.start + tl.div_rn((sample + 0.5) * bins.bin_size, grid)
    inside = (position >= -1) & (position <= size) & (sample < grid)
    return clamp(position, 0.0, size - 1), tl.where(inside, 1 / grid, 0.0)


@triton.jit
def cell_weights(
    bins: Span, first_cell: tl.tensor, size: tl.tensor, CELLS: tl.constexpr, RATIO: tl.constexpr
) -> tl.tensor:
    """[CELLS, bins]: the mean over each bin's samples of max(0, 1 - |cell - sample|)."""
    cell = first_cell + tl.arange(0, CELLS)[:, None]
    grid, first, visits = plan_samples(bins, first_cell - 1, CELLS + 1, RATIO)
    weights = tl.zeros((CELLS, bins.start.shape[-1]), tl.float32)
    for sample in range(visits):
        position, share = place_sample(bins, grid, first + sample, size)
        weights += share * tl.maximum(1 - tl.abs(cell - position), 0.0)
    return weights
