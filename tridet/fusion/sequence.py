"""Modules that follow each other, residual blocks among them, on one map or on all levels of a pyramid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torchvision.models import mobilenetv2, mobilenetv3
from torchvision.models.resnet import BasicBlock, Bottleneck

from tridet.fusion.convolution import NetworkBuilder, flatten, read_convolution, read_linear
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch
from tridet.fusion.normed import NormedConvolution, read_normed
from tridet.fusion.replaced import replaced_function
from tridet.fusion.swap import can_bypass, holds_custom
from tridet.runtime.torch_internals import is_transformed

INVERTED_RESIDUALS = (mobilenetv2.InvertedResidual, mobilenetv3.InvertedResidual)
BLOCKS = (BasicBlock, Bottleneck, *INVERTED_RESIDUALS)


def _layers_of(block: BasicBlock | Bottleneck) -> list[list[nn.Module]]:
    """Each convolution of its branch, with its norm and the activation."""
    depths = "123" if isinstance(block, Bottleneck) else "12"
    return [[getattr(block, "conv" + depth), getattr(block, "bn" + depth), block.relu] for depth in depths]


def _branch_of(block: mobilenetv2.InvertedResidual | mobilenetv3.InvertedResidual) -> list[nn.Module]:
    return flatten([block.conv if isinstance(block, mobilenetv2.InvertedResidual) else block.block])


def add_block(builder: NetworkBuilder, block: nn.Module, source: int) -> int | None:
    """The value of a ResNet or MobileNet block. None, and nothing is added, unless all of it can be folded."""
    if replaced_function(type(block)):
        return None
    if isinstance(block, INVERTED_RESIDUALS):
        return _add_inverted_residual(builder, block, source)
    branch = []
    for layer in _layers_of(block):
        convolution = read_convolution(layer)
        if convolution is None or convolution.frozen_norm is None or not convolution.relu:
            return None
        branch.append(convolution)
    shortcut = None if block.downsample is None else read_linear(block.downsample)  # type: ignore[arg-type]
    if shortcut is None and block.downsample is not None:
        return None
    residual = source if shortcut is None else builder.add(shortcut, source)
    for convolution in branch[:-1]:
        source = builder.add(convolution, source)
    return builder.add(branch[-1], source, residual=residual)


def _add_inverted_residual(builder: NetworkBuilder, block: nn.Module, source: int) -> int | None:
    branch = _branch_of(block)
    leading, last = branch[:-2], read_convolution(branch[-2:])
    if last is None or last.frozen_norm is None or add_all(NetworkBuilder(), leading, source=0) is None:
        return None
    hidden, _ = _add_leading(builder, leading, source)
    return builder.add(last, hidden, residual=source if block.use_res_connect else None)


def _is_for_op(modules: list[nn.Module]) -> bool:
    """Whether `batch_norm_act` would fuse more of the first modules than a `Network` would."""
    normed, convolution = read_normed(modules), read_convolution(modules)
    return normed is not None and (convolution is None or normed.length > convolution.length)


def _add_leading(builder: NetworkBuilder, modules: list[nn.Module], source: int) -> tuple[int, list[nn.Module]]:
    """Add as many of the first modules as can be fused. Returns their result's value, and the other modules."""
    while modules and not _is_for_op(modules):
        convolution = read_convolution(modules)
        if convolution is not None:
            source, modules = builder.add(convolution, source), modules[convolution.length :]
            continue
        value = add_block(builder, modules[0], source) if can_bypass(modules[0], *BLOCKS) else None
        if value is None:
            break
        source, modules = value, modules[1:]
    return source, modules


def add_all(builder: NetworkBuilder, modules: Iterable[nn.Module], source: int) -> int | None:
    """The value of the modules' result. None if one cannot be fused, and then the builder is of no more use."""
    value, rest = _add_leading(builder, flatten(modules), source)
    return None if rest else value


class Block:
    """A residual block that is no single `Network`: `last(branch(x), residual=shortcut(x))`."""

    def __init__(
        self, branch: list[nn.Module], last: NormedConvolution, shortcut: NormedConvolution | None, adds: bool = True
    ) -> None:
        self.branch = Chain(branch)
        self.last = last
        self.shortcut = shortcut
        self.adds = adds

    def networks(self) -> list[Network]:
        return self.branch.networks()

    def normed_weights(self) -> list[Tensor]:
        ends = [self.last] if self.shortcut is None else [self.last, self.shortcut]
        return self.branch.normed_weights() + [weight for end in ends for weight in end.normed_weights()]

    def __call__(self, x: Tensor) -> Tensor:
        [hidden] = self.branch([x])
        if not self.adds:
            return self.last(hidden)
        return self.last(hidden, x if self.shortcut is None else self.shortcut(x))


def _read_all(modules: list[nn.Module]) -> NormedConvolution | None:
    normed = read_normed(modules)
    return normed if normed is not None and normed.length == len(modules) else None


def read_block(block: nn.Module) -> Block | None:
    """None if its own `forward` must run."""
    if replaced_function(type(block)):
        return None
    if isinstance(block, INVERTED_RESIDUALS):
        branch = _branch_of(block)
        last = _read_all(branch[-2:])
        return None if last is None else Block(branch[:-2], last, None, adds=block.use_res_connect)
    layers = _layers_of(block)
    *leading, last = map(_read_all, layers)
    shortcut = None if block.downsample is None else _read_all(flatten([block.downsample]))  # type: ignore[list-item]
    if last is None or None in leading or (shortcut is None and block.downsample is not None):
        return None
    return Block([module for layer in layers[:-1] for module in layer], last, shortcut)


class Chain:
    """Applies `modules` in order.

    Each run of convolutions and blocks whose norms can be folded is one `Network`. A convolution with another batch
    norm is a `NormedConvolution`, and the remaining modules are called as usual.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.parts: list[tuple[Network | NormedConvolution | Block | nn.Module, bool]] = []  # and whether it needs NCHW
        rest = flatten(modules)
        while rest:
            builder = NetworkBuilder()
            result, rest = _add_leading(builder, rest, source=0)
            if builder.steps:
                self.parts.append((builder.network([result]), False))
            if normed := read_normed(rest):
                self.parts.append((normed, False))
                rest = rest[normed.length :]
            elif rest:
                block = read_block(rest[0]) if can_bypass(rest[0], *BLOCKS) else None
                self.parts.append((rest[0], holds_custom(rest[0])) if block is None else (block, False))
                rest = rest[1:]

    def networks(self) -> list[Network]:
        blocks = [part for part, _ in self.parts if isinstance(part, Block)]
        networks = [part for part, _ in self.parts if isinstance(part, Network)]
        return networks + [network for block in blocks for network in block.networks()]

    def normed_weights(self) -> list[Tensor]:
        parts = [part for part, _ in self.parts if isinstance(part, NormedConvolution | Block)]
        return [weight for part in parts for weight in part.normed_weights()]

    def prepared(self, images: Tensor) -> Tensor:
        """A backbone's input. If a normed convolution comes first, it is made channels-last, as a `Network` would."""
        is_normed = bool(self.parts) and isinstance(self.parts[0][0], NormedConvolution)
        if not is_normed or images.is_mps or is_transformed():
            return images
        return images.contiguous(memory_format=torch.channels_last)

    def __call__(self, levels: Sequence[Tensor]) -> list[Tensor]:
        for part, needs_nchw in self.parts:
            if not isinstance(part, Network):
                levels = [part(level.contiguous() if needs_nchw and is_batch(level) else level) for level in levels]
            elif is_batch(levels[0]):
                [levels] = part.on_levels(levels)
            else:  # a module before it gave single images, which convolutions also take
                levels = [part([level[None]])[0][0] for level in levels]
        return list(levels)
