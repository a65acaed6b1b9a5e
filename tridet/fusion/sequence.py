"""Modules that follow each other, ResNet's blocks among them, on one map or on all levels of a pyramid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from tridet.fusion.convolution import NetworkBuilder, flatten, read_convolution, read_linear
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch
from tridet.fusion.replaced import replaced_function
from tridet.fusion.swap import can_bypass, holds_custom


def add_block(builder: NetworkBuilder, block: BasicBlock | Bottleneck, source: int) -> int | None:
    """The value of `relu(branch(x) + shortcut(x))`. None, and nothing is added, unless its batch norms are frozen."""
    branch = []
    for depth in "123" if isinstance(block, Bottleneck) else "12":
        convolution = read_convolution([getattr(block, "conv" + depth), getattr(block, "bn" + depth), block.relu])
        if convolution is None or convolution.frozen_norm is None or not convolution.relu:
            return None
        branch.append(convolution)
    shortcut = None if block.downsample is None else read_linear(block.downsample)
    if replaced_function(type(block)) or (shortcut is None and block.downsample is not None):
        return None
    residual = source if shortcut is None else builder.add(shortcut, source)
    for convolution in branch[:-1]:
        source = builder.add(convolution, source)
    return builder.add(branch[-1], source, residual=residual)


def _add_leading(builder: NetworkBuilder, modules: list[nn.Module], source: int) -> tuple[int, list[nn.Module]]:
    """Add as many of the first modules as can be fused. Returns their result's value, and the other modules."""
    while modules:
        convolution = read_convolution(modules)
        if convolution is not None:
            source, modules = builder.add(convolution, source), modules[convolution.length :]
            continue
        value = add_block(builder, modules[0], source) if can_bypass(modules[0], BasicBlock, Bottleneck) else None
        if value is None:
            break
        source, modules = value, modules[1:]
    return source, modules


def add_all(builder: NetworkBuilder, modules: Iterable[nn.Module], source: int) -> int | None:
    """The value of the modules' result. None if one cannot be fused, and then the builder is of no more use."""
    value, rest = _add_leading(builder, flatten(modules), source)
    return None if rest else value


class Chain:
    """Applies `modules` in order: each run of convolutions and ResNet blocks as one `Network`, and others as usual."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.parts: list[tuple[Network | nn.Module, bool]] = []  # with whether it must be given NCHW
        rest = flatten(modules)
        while rest:
            builder = NetworkBuilder()
            result, rest = _add_leading(builder, rest, source=0)
            if builder.steps:
                self.parts.append((builder.network([result]), False))
            if rest:
                self.parts.append((rest[0], holds_custom(rest[0])))
                rest = rest[1:]

    def networks(self) -> list[Network]:
        return [part for part, _ in self.parts if isinstance(part, Network)]

    def __call__(self, levels: Sequence[Tensor]) -> list[Tensor]:
        for part, needs_nchw in self.parts:
            if isinstance(part, nn.Module):
                levels = [part(level.contiguous() if needs_nchw and is_batch(level) else level) for level in levels]
            elif is_batch(levels[0]):
                [levels] = part.on_levels(levels)
            else:  # a module before it gave single images, which convolutions also take
                levels = [part([level[None]])[0][0] for level in levels]
        return list(levels)
