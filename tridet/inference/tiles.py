"""Where an image's tiles lie, and at what size the network sees them.

The finest tiles overlap by a fifth. For objects that are larger than those, the image is covered again by tiles six
times as wide, and so on until one holds all of it. Only integer tensors are used, so an exported graph does the same.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tridet.data.errors import MAX_IMAGE_SIDE
from tridet.data.loading.sampling import resized
from tridet.models.config import ModelConfig
from tridet.runtime.torch_internals import assume

SMALLEST_TILE = 32
OVERLAP_DIVISOR = 5
_LEVEL_RATIO = 6
_USUAL_PHOTO = (480, 640)  # its shape stands in for that of the training images, where that is not recorded


class Tiles(NamedTuple):
    """An image's T tiles: level by level from the finest, and row by row."""

    windows: Tensor  # [T, 4] xyxy, in the image's pixels
    sizes: Tensor  # [T, 2]: height and width after resizing
    cores: Tensor  # [T, 4] float32 xyxy: each window up to the middle of its overlaps. A level's cores cover the image
    spans: Tensor  # [T]: the side of the level's tiles, where the image is that large
    finer_spans: Tensor  # [T]: that of the level below, or 0
    neighbours: Tensor  # [T, 4]: the tiles to the left, above, to the right and below, or -1
    parents: Tensor  # [T]: the tile of the next level around this one, or the tile itself on the last level

    def to(self, device: torch.device) -> Tiles:
        return Tiles(*(tensor.to(device) for tensor in self))


def input_side(config: ModelConfig) -> int:
    """A tile's side after resizing: the long side that a typical training image has in the network."""
    return int(resized(np.array([config.trained_size or _USUAL_PHOTO]), config.min_size, config.max_size).max())


def with_tile_size(config: ModelConfig, tile_size: int) -> ModelConfig:
    """With other tiles, or none. A model that learned from crops keeps their scale."""
    check_tile_size(tile_size)
    if tile_size and config.tile_size and tile_size != config.tile_size:
        side = max(1, round(input_side(config) * tile_size / config.tile_size))
        config = replace(config, min_size=side, max_size=side)
    return replace(config, tile_size=tile_size)


def check_tile_size(tile_size: int) -> None:
    if tile_size and not SMALLEST_TILE <= tile_size <= MAX_IMAGE_SIDE:
        raise ValueError(
            f"tile_size must be from {SMALLEST_TILE} to {MAX_IMAGE_SIDE} pixels, or 0 for no tiles, got {tile_size}"
        )


def plan_tiles(image_size: Tensor, tile_size: int, side: int) -> Tiles:
    """The tiles of an image of this height and width. Each level's are resized by `side` over their span."""
    extent = image_size.flip(0)  # pairs are x and y from here on
    level_count = 1 + max(0, math.ceil(math.log(MAX_IMAGE_SIDE / tile_size, _LEVEL_RATIO)))
    full_spans = [tile_size * _LEVEL_RATIO**level for level in range(level_count)]
    finer_spans = extent.new_tensor([0, *full_spans[:-1]])
    spans = extent.new_tensor(full_spans).minimum(extent.max().clamp(min=tile_size))
    shapes = spans[:, None].minimum(extent)  # [levels, 2]
    strides = (spans - spans // OVERLAP_DIVISOR)[:, None]
    grids = (extent - shapes + strides - 1) // strides + 1
    counts = grids[:, 0] * grids[:, 1] * (finer_spans < extent.max()).long()
    ends = counts.cumsum(0)
    starts = ends - counts
    count = ends[-1].item()
    assume(count >= 1)

    indices = torch.arange(count, device=extent.device)
    levels = (indices[:, None] >= ends).long().sum(1)
    shape, stride, grid = shapes[levels], strides[levels], grids[levels]
    places, columns = indices - starts[levels], grid[:, 0]
    cells = torch.stack([places % columns, places // columns], 1)
    # The last tile of a row or a column is moved back into the image.
    before, corner, after = (((cells + shift) * stride).minimum(extent - shape) for shift in (-1, 0, 1))
    has_neighbour = torch.cat([cells > 0, cells < grid - 1], 1)
    middles = torch.cat([before + corner + shape, corner + after + shape], 1).float() / 2
    windows = torch.cat([corner, corner + shape], 1)
    steps = torch.stack([torch.ones_like(columns), columns], 1)

    upper = (levels + 1).minimum((counts > 0).long().sum() - 1)
    upper_cells = (corner + shape // 2 - (shapes - strides)[upper] // 2).clamp(min=0) // strides[upper]
    upper_cells = upper_cells.minimum(grids[upper] - 1)
    span = spans[levels]
    return Tiles(
        windows=windows,
        sizes=((2 * side * shape + span[:, None]) // (2 * span[:, None])).clamp(min=1).flip(1),
        cores=middles.where(has_neighbour, windows.float()),
        spans=span,
        finer_spans=finer_spans[levels],
        neighbours=(indices[:, None] + torch.cat([-steps, steps], 1)).where(has_neighbour, -1),
        parents=starts[upper] + upper_cells[:, 1] * grids[upper][:, 0] + upper_cells[:, 0],
    )
