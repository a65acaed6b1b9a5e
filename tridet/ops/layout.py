"""Kernels read maps where they lie, provided that they are dense in NCHW or in channels-last order."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def dense_layout(maps: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """The maps in the first one's layout, copied only if they are not, and whether that is channels-last."""
    channels_last = maps[0].stride(1) == 1 and not maps[0].is_contiguous()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return [level.contiguous(memory_format=layout) for level in maps], channels_last


def as_channels_last(maps: Sequence[Tensor]) -> list[Tensor]:
    """The maps, copied only if they are not dense in channels-last order."""
    return [level.contiguous(memory_format=torch.channels_last) for level in maps]


def with_strides(tensor: Tensor, strides: Sequence[int], offset: int | None = None) -> Tensor:
    """The tensor, copied only if it has other strides, or another storage offset and so perhaps another alignment."""
    same_strides = all(a == b or size <= 1 for size, a, b in zip(tensor.shape, tensor.stride(), strides))
    if same_strides and (offset is None or offset == tensor.storage_offset()):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def same_dtype(maps: Sequence[Tensor]) -> list[Tensor]:
    """The maps in the first one's dtype. Autocast can leave a pyramid's levels in different ones."""
    return [level if level.dtype == maps[0].dtype else level.to(maps[0].dtype) for level in maps]
