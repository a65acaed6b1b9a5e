"""The description of a network. Its values are numbered: first its inputs, then the result of each step.

A step names its tensors by their places in three lists: `weights`, with one for each step; `vectors`, which are the
biases and GroupNorm's parameters; and `constants`, which are those of the frozen batch norms and get no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, ...]  # height and width


class FrozenNorm(NamedTuple):
    first: int  # in `constants`
    eps: float

    def tensors(self, constants: Sequence[Tensor]) -> Sequence[Tensor]:
        """Its weight, bias, mean and variance."""
        return constants[self.first : self.first + 4]


class GroupNorm(NamedTuple):
    weight: int  # in `vectors`
    bias: int  # in `vectors`
    groups: int
    eps: float


class Step(NamedTuple):
    """One convolution, with what follows it."""

    source: int  # the value that it convolves
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    bias: int | None = None  # in `vectors`
    frozen_norm: FrozenNorm | None = None  # only without a bias
    group_norm: GroupNorm | None = None  # only with a ReLU, and with no residual or pooling
    residual: int | None = None  # a value to add
    resize_residual: bool = False  # to its nearest pixels
    relu: bool = False
    max_pool: tuple[Pair, Pair, Pair, Pair, bool] | None = None  # `F.max_pool2d`'s arguments; only without a residual
    relu_first: bool = False  # a ReLU before the convolution too


class Variant(NamedTuple):
    """What may differ between calls and needs a plan of its own. The maps' sizes do not."""

    dtype: torch.dtype
    per_level: bool  # the network has one input, and runs on each of the maps
    maps: int
    channels: int  # of the first map, since levels are packed before any convolution can refuse their channels
    input_gradients: tuple[bool, ...] | None  # whether each input needs one; None if autograd records nothing
