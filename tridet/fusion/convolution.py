"""Reading convolutions, and the modules after them, as the steps of a `Network`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from tridet.fusion.executor.network import Network
from tridet.fusion.executor.steps import FrozenNorm, GroupNorm, Pair, Step
from tridet.fusion.swap import can_bypass


class Convolution(NamedTuple):
    """`conv`, then a frozen batch norm or a GroupNorm, a ReLU and a max pool, as far as there are any."""

    conv: nn.Conv2d
    length: int = 1  # the number of modules that it stands for
    frozen_norm: Any = None  # a module of which `is_frozen` holds
    group_norm: nn.GroupNorm | None = None
    relu: bool = False
    max_pool: nn.MaxPool2d | None = None


def flatten(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules, with each plain container that has no hooks replaced by what it holds."""
    flat = []
    for module in modules:
        if can_bypass(module, nn.Sequential, Conv2dNormActivation):
            flat += flatten(module)  # type: ignore[arg-type]
        else:
            flat.append(module)
    return flat


def is_frozen(norm: nn.Module) -> bool:
    """Whether it is a batch norm that can be folded into a convolution: frozen, or for now as good as frozen."""
    if not isinstance(norm, nn.BatchNorm2d):
        return can_bypass(norm, FrozenBatchNorm2d)
    if norm.training or torch.compiler.is_compiling() or not can_bypass(norm, nn.BatchNorm2d):
        return False
    tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return all(tensor is not None and not (tensor.requires_grad and torch.is_grad_enabled()) for tensor in tensors)


def read_convolution(modules: Sequence[Any]) -> Convolution | None:
    """What stands for as many of the first `modules` as possible; None if the first must be called."""

    def is_at(position: int, kind: type) -> bool:
        return position < len(modules) and can_bypass(modules[position], kind)

    if not is_at(0, nn.Conv2d):
        return None
    conv = modules[0]
    if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return None
    if is_at(1, nn.GroupNorm) and is_at(2, nn.ReLU) and modules[1].bias is not None:
        return Convolution(conv, 3, group_norm=modules[1], relu=True)
    frozen = len(modules) > 1 and is_frozen(modules[1]) and conv.bias is None
    length = 2 if frozen else 1
    relu = is_at(length, nn.ReLU)
    pooled = relu and is_at(length + 1, nn.MaxPool2d) and not modules[length + 1].return_indices
    return Convolution(
        conv,
        length + int(relu) + int(pooled),
        frozen_norm=modules[1] if frozen else None,
        relu=relu,
        max_pool=modules[length + 1] if pooled else None,
    )


def read_linear(module: nn.Module) -> Convolution | None:
    """What stands for all of `module`, if it is one convolution with at most a bias or a frozen batch norm."""
    modules = flatten([module])
    convolution = read_convolution(modules)
    is_whole = convolution is not None and convolution.length == len(modules) and not convolution.relu
    return convolution if is_whole else None


def _pair(value: int | tuple[int, ...]) -> Pair:
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


class NetworkBuilder:
    """Collects a network's steps. Its values are numbered: first its inputs, then the result of each step."""

    def __init__(self, inputs: int = 1) -> None:
        self.inputs = inputs
        self.steps: list[Step] = []
        self.weights: list[Tensor] = []
        self.vectors: list[Tensor] = []
        self.constants: list[Tensor] = []

    @property
    def last(self) -> int:
        """The newest value."""
        return self.inputs + len(self.steps) - 1

    def add(self, convolution: Convolution, source: int, **fields: Any) -> int:
        """Append a step, with these further `fields`, and return its value."""
        conv = convolution.conv
        if (frozen := convolution.frozen_norm) is not None:
            fields["frozen_norm"] = FrozenNorm(len(self.constants), frozen.eps)
            self.constants += [frozen.weight, frozen.bias, frozen.running_mean, frozen.running_var]
        if (norm := convolution.group_norm) is not None:
            weight, bias = self._vector(norm.weight), self._vector(norm.bias)
            fields["group_norm"] = GroupNorm(weight, bias, norm.num_groups, norm.eps)
        if (pool := convolution.max_pool) is not None:
            sizes = map(_pair, (pool.kernel_size, pool.stride, pool.padding, pool.dilation))
            fields["max_pool"] = (*sizes, pool.ceil_mode)
        if conv.bias is not None:
            fields["bias"] = self._vector(conv.bias)
        geometry = _pair(conv.stride), _pair(conv.padding), _pair(conv.dilation), conv.groups  # type: ignore[arg-type]
        self.steps.append(Step(source, *geometry, relu=convolution.relu, **fields))
        self.weights.append(conv.weight)
        return self.last

    def _vector(self, vector: Tensor) -> int:
        self.vectors.append(vector)
        return len(self.vectors) - 1

    def network(self, outputs: Sequence[int]) -> Network:
        return Network(self.steps, outputs, self.weights, self.vectors, self.constants)
