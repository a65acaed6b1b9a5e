"""RoIPool (Girshick, 2015): a RoI is rounded to whole cells, and a bin is the maximum of the cells that it meets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.reference.rois.bags import Bags, as_result, as_rois, bin_indices, cell_table, divide, grid_points, usable
from tridet.runtime.torch_internals import is_exporting

MAX_COORDINATE = 2**29  # corners are clamped to this many cells, so that sizes fit in int32
LOWEST = torch.finfo(torch.float32).min  # the maximum of a bin that holds only NaN and -inf, as in torchvision
MAX_MODE = 2  # of `torch.embedding_bag`


class Pooled(NamedTuple):
    maxima: Tensor  # [K, C, height, width]
    argmax: Tensor | None = None  # what the kernels keep for their backward pass


def roi_pool(level: Tensor, boxes: Tensor, counts: Tensor | None, *, size: Sequence[int], scale: float) -> Pooled:
    """The first of equal maxima takes the gradient, and an empty bin is 0."""
    rois = as_rois(boxes, counts)
    if is_exporting():  # runtimes have this op, and none for bags
        return Pooled(torch.ops.torchvision.roi_pool(level, in_cells(rois, level.shape[0], scale), 1.0, *size)[0])
    bags = window_bags(level, rois, size, scale)
    return Pooled(as_result(maxima(cell_table([level]), bags), size, level.dtype))


def maxima(table: Tensor, bags: Bags) -> Tensor:
    """[bins, C]: the maximum over each bag of table[cell]."""
    table = table.where(table > LOWEST, LOWEST)
    # The maxima are looked up afresh, since on a GPU this op's own gradient varies from run to run.
    *_, argmax = torch.embedding_bag(table.detach(), bags.cells, bags.starts, mode=MAX_MODE)
    return table[argmax, torch.arange(table.shape[1], device=table.device)]


def window_bags(level: Tensor, rois: Tensor, size: Sequence[int], scale: float) -> Bags:
    """The cells in each bin, row after row. An empty bin gets the table's row of zeros."""
    images, _, height, width = level.shape
    roi, bin_row, bin_column = bin_indices(rois, *size)
    rois = in_cells(rois, images, scale)[roi]
    x1, y1, x2, y2 = _nearest(rois[:, 1:]).unbind(1)
    top, bin_height = _window(y1, y2, bin_row, size[0], height, rois.dtype)
    left, bin_width = _window(x1, x2, bin_column, size[1], width, rois.dtype)
    filled = (bin_height > 0) & (bin_width > 0)
    corner = 1 + (rois[:, 0].long() * height + top) * width + left
    points = grid_points(bin_height.where(filled, 1), bin_width.where(filled, 1))
    return Bags(corner.where(filled, 0)[points.bin] + points.row * width + points.column, points.starts)


def in_cells(rois: Tensor, images: int, scale: float) -> Tensor:
    """The RoIs in units of cells, within `MAX_COORDINATE`. One that is not usable lies outside the first image."""
    is_usable = usable(rois, images)[:, None]
    corners = (rois[:, 1:] * scale).clamp(-MAX_COORDINATE, MAX_COORDINATE)
    return torch.cat([rois[:, :1].where(is_usable, 0), corners.where(is_usable, -2)], 1)


def _nearest(values: Tensor) -> Tensor:
    """Rounds halves away from zero."""
    return (values.trunc() + (2 * values.frac()).trunc()).long()


def _window(
    low: Tensor, high: Tensor, index: Tensor, bins: int, size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The first cell on the map of bin `index`, out of `bins` from cell `low` to cell `high`, and how many it has."""
    bin_size = divide((high - low + 1).clamp(min=1).to(dtype), bins)
    first = (low + (index * bin_size).floor().long()).clamp(0, size)
    end = (low + ((index + 1) * bin_size).ceil().long()).clamp(0, size)
    return first, end - first
