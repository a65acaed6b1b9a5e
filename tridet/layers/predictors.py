"""The narrow convolutions that end a head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tridet.layers.precision import compute_dtype
from tridet.layers.sequence import run_levels
from tridet.layers.swap import can_bypass

_GEOMETRY = ("in_channels", "kernel_size", "stride", "padding", "dilation")


def is_plain_conv(conv: Any) -> bool:
    """Whether `conv` is an unwatched, ungrouped, zero-padded convolution with a bias."""
    return can_bypass(conv, nn.Conv2d) and conv.groups == 1 and conv.padding_mode == "zeros" and conv.bias is not None


def run_side_by_side(convs: Sequence[nn.Conv2d], levels: Sequence[Tensor]) -> list[list[Tensor]]:
    """Each convolution's output on each level. They run as one where they can, which reads a level once."""
    first = convs[0]
    if not all(is_plain_conv(conv) and all(getattr(conv, n) == getattr(first, n) for n in _GEOMETRY) for conv in convs):
        return [run_levels([conv], levels) for conv in convs]
    dtype, widths = compute_dtype(levels[0]), [conv.out_channels for conv in convs]
    weight = torch.cat([conv.weight for conv in convs]).to(dtype, memory_format=torch.channels_last)
    bias = torch.cat([conv.bias for conv in convs if conv.bias is not None]).to(dtype)
    outputs = [F.conv2d(x, weight, bias, first.stride, first.padding, first.dilation).split(widths, 1) for x in levels]
    return [[level[index] for level in outputs] for index in range(len(convs))]
