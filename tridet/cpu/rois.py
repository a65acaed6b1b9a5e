"""RoIAlign and RoIPool without kernels: torchvision's ops where they are safe, and no copy of a huge map."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torchvision  # noqa: F401 (registers its ops)
from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.rois import roi_align as align
from tridet.reference.rois import roi_pool as pool
from tridet.reference.rois.bags import Bags, as_result, as_rois, cell_table, usable
from tridet.runtime.torch_internals import in_dispatch_mode

HUGE = 2**31  # from this many elements on, torchvision's 32-bit offsets overflow


def roi_align(
    maps: Sequence[Tensor],
    boxes: Tensor,
    counts: Tensor | None,
    *,
    sampling: align.Sampling,
    scales: Sequence[float],
    rule: align.LevelRule | None,
    channels_last: bool,
) -> Tensor:
    level = maps[0]
    rois = as_rois(boxes, counts)
    size = (sampling.height, sampling.width)
    is_plain = rule is None and not channels_last  # as torchvision's op is
    if level.is_meta:  # any sampling gives the same shape, and a fixed one reads no values
        sampling = sampling._replace(ratio=1)
    elif is_plain and _suits_torchvision(level, rois, size) and _are_ordinary(rois, level, scales[0]):
        result: Tensor = torch.ops.torchvision.roi_align(widen(level), rois, scales[0], *sampling)
        if result.detach().sum().isfinite():  # it reads a sample off the map as 0 times the first cell
            return result.to(level.dtype)
    bags = align.bilinear_bags(maps, rois, sampling, scales, rule)
    return as_result(align.weighted_sums(*_table_for(maps, bags)), size, level.dtype, channels_last)


def roi_pool(level: Tensor, boxes: Tensor, counts: Tensor | None, *, size: Sequence[int], scale: float) -> pool.Pooled:
    rois = as_rois(boxes, counts)
    if level.is_meta or _suits_torchvision(level, rois, size):
        maxima, _ = torch.ops.torchvision.roi_pool(widen(level), pool.in_cells(rois, level.shape[0], scale), 1.0, *size)
        return pool.Pooled(maxima.to(level.dtype))
    bags = pool.window_bags(level, rois, size, scale)
    return pool.Pooled(as_result(pool.maxima(*_table_for([level], bags)), size, level.dtype))


def _suits_torchvision(level: Tensor, rois: Tensor, size: Sequence[int]) -> bool:
    """Whether its offsets are in range and its gradient is deterministic, which on a GPU it is not."""
    results = rois.shape[0] * level.shape[1] * size[0] * size[1]
    return level.is_cpu and level.numel() < HUGE and results < HUGE


def _are_ordinary(rois: Tensor, level: Tensor, scale: float) -> bool:
    """Whether every RoI is known to be usable and near its map, as torchvision's RoIAlign takes for granted."""
    if torch.compiler.is_compiling() or in_dispatch_mode():  # the values may not be there to read
        return False
    images, _, height, width = level.shape
    near = rois[:, 1:].abs().max() * scale < 4 * (height + width)
    return bool(near & usable(rois, images).all())


def _table_for(maps: Sequence[Tensor], bags: Bags) -> tuple[Tensor, Bags]:
    """`cell_table` and the bags; for huge maps, a table of just the cells in use, and the bags in terms of that."""
    if maps[0].numel() < HUGE:
        return cell_table(maps), bags
    used, rows = torch.cat([bags.cells.new_zeros(1), bags.cells]).unique(return_inverse=True)
    parts = [maps[0].new_zeros(1, maps[0].shape[1])]
    used = used - 1
    for level in maps:
        images, _, height, width = level.shape
        cells = used[(used >= 0) & (used < images * height * width)]
        parts.append(level[cells // (height * width), :, cells // width % height, cells % width])
        used = used - images * height * width
    return widen(torch.cat(parts)), bags._replace(cells=rows[1:])
