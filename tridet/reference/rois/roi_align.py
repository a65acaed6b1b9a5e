"""RoIAlign (He et al., 2017): a bin is the mean of a regular grid of bilinear samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tridet.reference.rois.bags import Bags, as_result, as_rois, bin_indices, cell_table, divide, grid_points, usable
from tridet.runtime.torch_internals import is_exporting


class Sampling(NamedTuple):
    """The bins of a RoI, and where in a bin the samples lie."""

    height: int
    width: int
    ratio: int  # samples per side of a bin; if 0, the side in cells, rounded up
    aligned: bool  # cell centres are at half-integer coordinates, and a RoI may be smaller than a cell


class LevelRule(NamedTuple):
    """The terms of the FPN paper's equation 1. Level k has stride 2 ** k."""

    canonical_scale: float
    canonical_level: float
    finest: float
    coarsest: float


class _Axis(NamedTuple):
    """For each bin, its samples along one axis, in cells."""

    origin: Tensor
    bin_size: Tensor
    grid: Tensor  # the number of samples
    first: Tensor  # the first sample that can be on the map
    visits: Tensor  # how many samples can be
    size: Tensor  # the map's side


def roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    counts: Tensor | None,
    *,
    sampling: Sampling,
    scales: Sequence[float],
    rule: LevelRule | None,
    channels_last: bool,
) -> Tensor:
    """[K, C, height, width], each RoI from the level that `rule` gives it. Only adaptive sampling reads values."""
    rois = as_rois(boxes, counts)
    if is_exporting():  # runtimes have an op for one level, and none for bags
        level = choose_levels(rois, rule).where(usable(rois, maps[0].shape[0]), -1)
        pooled = maps[0].new_zeros(rois.shape[0], maps[0].shape[1], sampling.height, sampling.width)
        for index, (feature_map, scale) in enumerate(zip(maps, scales)):
            rows = (level == index).nonzero()[:, 0]
            pooled[rows] = torch.ops.torchvision.roi_align(feature_map, rois[rows], scale, *sampling)
        return pooled
    bags = bilinear_bags(maps, rois, sampling, scales, rule)
    means = weighted_sums(cell_table(maps), bags)
    return as_result(means, (sampling.height, sampling.width), maps[0].dtype, channels_last)


def weighted_sums(table: Tensor, bags: Bags) -> Tensor:
    """[bins, C]: the sum over each bag of weight * table[cell]."""
    return embedding_bag(bags.cells, table, bags.starts, mode="sum", per_sample_weights=bags.weights)


def choose_levels(rois: Tensor, rule: LevelRule | None) -> Tensor:
    """[K]: floor(canonical level + log2(sqrt(area) / canonical scale)), from the finest on; -1 for a negative area."""
    if rule is None:
        return torch.zeros_like(rois[:, 0], dtype=torch.int64)
    # Scaling by a power of two is exact, and keeps the area finite in an exported file that is converted to float16.
    sides = (rois[:, 3:] - rois[:, 1:3]) / 256
    side = (sides[:, 0] * sides[:, 1]).sqrt() * 256
    level = (rule.canonical_level + divide(side, rule.canonical_scale).log2() + 1e-6).floor()
    return (level.clamp(rule.finest, rule.coarsest) - rule.finest).masked_fill(level.isnan(), -1).long()


def bilinear_bags(
    maps: Sequence[Tensor], rois: Tensor, sampling: Sampling, scales: Sequence[float], rule: LevelRule | None
) -> Bags:
    """The four cells around each sample of each bin, weighted so that a bin is their sum."""
    level = choose_levels(rois, rule)
    rois = rois.where((usable(rois, maps[0].shape[0]) & (level >= 0))[:, None], torch.nan)  # no sample is on the map
    roi, bin_row, bin_column = bin_indices(rois, sampling.height, sampling.width)

    # From here on, a value for each bin.
    level = level[roi]
    shapes = torch.tensor([[feature_map.shape[0], *feature_map.shape[2:]] for feature_map in maps], device=rois.device)
    _, height, width = shapes[level].unbind(1)
    cells = shapes.prod(1)
    first_cell = 1 + (cells.cumsum(0) - cells)[level] + rois[roi, 0].nan_to_num(0).long() * height * width
    x1, y1, x2, y2 = (rois[roi, 1:] * rois.new_tensor(scales)[level, None] - 0.5 * sampling.aligned).unbind(1)
    y = _axis_samples(y1, y2, bin_row, sampling.height, height, sampling)
    x = _axis_samples(x1, x2, bin_column, sampling.width, width, sampling)

    # From here on, a value for each sample.
    points = grid_points(y.visits, x.visits, roi.shape[0] * sampling.ratio**2 if sampling.ratio else None)
    rows, row_weights = _neighbours(y, points.bin, points.row)
    columns, column_weights = _neighbours(x, points.bin, points.column)
    row_starts = first_cell[points.bin, None] + rows * width[points.bin, None]
    cells = row_starts[:, :, None] + columns[:, None, :]
    weights = row_weights[:, :, None] * column_weights[:, None, :]
    # A cell of weight zero may be off the map, or NaN, so the table's row of zeros stands in for it.
    return Bags(cells.where(weights > 0, 0).flatten(), 4 * points.starts, weights.flatten())


def _axis_samples(low: Tensor, high: Tensor, index: Tensor, bins: int, size: Tensor, sampling: Sampling) -> _Axis:
    """The samples of bin `index`, out of `bins` between `low` and `high`."""
    bin_size = divide(high - low if sampling.aligned else (high - low).clamp(min=1), bins)
    origin = low + index * bin_size
    if sampling.ratio > 0:
        grid = torch.full_like(bin_size, sampling.ratio)
        return _Axis(origin, bin_size, grid, torch.zeros_like(grid), grid.long(), size)
    # A huge bin has billions of samples, at most two to a cell. Those far from the map count as zeros.
    grid = bin_size.ceil().clamp(min=0)
    first = ((-1 - origin) * (grid / bin_size) - 1).floor().clamp(min=0)
    last = ((size - origin) * (grid / bin_size) + 1).ceil().minimum(grid)
    visits = (last - first).nan_to_num(0).clamp(min=0).minimum(2 * size + 8)
    return _Axis(origin, bin_size, grid, first, visits.long(), size)


def _neighbours(axis: _Axis, point_bins: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 2] each: the cells on either side of each sample, and their weights in its bin along this axis."""
    grid = axis.grid[point_bins]
    size = axis.size[point_bins]
    position = axis.origin[point_bins] + (axis.first[point_bins] + sample + 0.5) * axis.bin_size[point_bins] / grid
    inside = (position >= -1) & (position <= size)  # up to a cell outside, a sample takes the border's value
    position = position.where(inside, 0).clamp(min=0).minimum(size - 1)
    below = position.long()
    fraction = position - below
    weights = torch.stack([1 - fraction, fraction], 1) * (1 / grid).where(inside, 0)[:, None]
    return torch.stack([below, below + 1], 1), weights
