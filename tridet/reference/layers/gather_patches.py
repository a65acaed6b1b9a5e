"""Square patches around chosen cells of a pyramid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Patches(NamedTuple):
    pixels: Tensor  # [B * S, size, size, C]; zeros off the map
    on_map: Tensor  # [B * S, size, size]


def gather_patches(maps: Sequence[Tensor], centres: Tensor, *, size: int, **_: object) -> Patches:
    """`centres` are [B, S] cells of the [B, C, H, W] `maps`, numbered level by level and row by row."""
    reach = torch.arange(size, device=centres.device) - size // 2
    image = torch.arange(centres.shape[0], device=centres.device).view(-1, 1, 1, 1)
    centre = centres[:, :, None, None]
    pixels = maps[0].new_zeros(())
    on_map = centres.new_zeros((), dtype=torch.bool)
    for level in maps:
        height, width = level.shape[2:]
        y = centre // width + reach[:, None]
        x = centre % width + reach
        here = (centre >= 0) & (centre < height * width) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        cell = torch.where(here, (image * height + y) * width + x, 0)
        values = level.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, cell.flatten())
        pixels = torch.where(here[..., None], values.unflatten(0, cell.shape), pixels)
        on_map = on_map | here
        centre = centre - height * width
    return Patches(pixels.flatten(0, 1), on_map.flatten(0, 1))
