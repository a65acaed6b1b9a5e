"""What RoIAlign and RoIPool share. Both reduce, for each bin of each RoI, a bag of the maps' cells.

RoIs are [K, 5] rows of image index, x1, y1, x2, y2. Bins are numbered by RoI, then row, then column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.precision import widen


class Bags(NamedTuple):
    """The cells that each bin reads, bin after bin."""

    cells: Tensor  # [N]: rows of `cell_table`
    starts: Tensor  # [bins]: where each bin's cells start
    weights: Tensor | None = None  # [N]


class Points(NamedTuple):
    """The points of a small grid in each bin, bin after bin and row after row."""

    bin: Tensor  # [N]
    row: Tensor  # [N]
    column: Tensor  # [N]
    starts: Tensor  # [bins]: where each bin's points start


def as_rois(boxes: Tensor, counts: Tensor | None) -> Tensor:
    """Padded [B, R, 4] boxes as RoIs, in which the padding has image -1. RoIs pass through."""
    if boxes.dim() == 2:
        return boxes
    images, rows, _ = boxes.shape
    image = torch.arange(images, device=boxes.device)[:, None].expand(images, rows)
    if counts is not None:
        image = torch.where(torch.arange(rows, device=boxes.device) < counts[:, None], image, -1)
    return torch.cat([image[..., None].to(boxes.dtype), boxes], 2).flatten(0, 1)


def usable(rois: Tensor, images: int) -> Tensor:
    """[K] bool: the image exists and the coordinates are finite."""
    return (rois[:, 0] >= 0) & (rois[:, 0] < images) & rois.isfinite().all(1)


def divide(values: Tensor, divisor: float) -> Tensor:
    """A correctly rounded quotient. CUDA would multiply by a scalar's reciprocal, which can move a floor or ceiling."""
    return values / torch.full_like(values, divisor)


def bin_indices(rois: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The RoI, row and column of each bin."""
    index = torch.arange(rois.shape[0] * height * width, device=rois.device)
    return index // (height * width), index // width % height, index % width


def grid_points(rows: Tensor, columns: Tensor, total: int | None = None) -> Points:
    """The points of a grid of `rows[b]` by `columns[b]` in each bin b. With their `total`, no value is read."""
    counts = rows * columns
    starts = counts.cumsum(0) - counts
    point_bins = torch.repeat_interleave(counts, output_size=total)
    index = torch.arange(point_bins.shape[0], device=point_bins.device) - starts[point_bins]
    columns = columns[point_bins].clamp(min=1)  # none is 0, but Inductor also divides a CPU vector's unused lanes
    return Points(point_bins, index // columns, index % columns, starts)


def cell_table(maps: Sequence[Tensor]) -> Tensor:
    """[1 + cells, C], float32 or better: a row of zeros, then the cells by level, image, row and column."""
    zeros = maps[0].new_zeros(1, maps[0].shape[1])
    return widen(torch.cat([zeros, *[level.permute(0, 2, 3, 1).flatten(0, 2) for level in maps]]))


def as_result(values: Tensor, size: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """[bins, C] values as a dense [K, C, height, width] tensor."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return values.unflatten(0, (-1, *size)).permute(0, 3, 1, 2).to(dtype).contiguous(memory_format=layout)
