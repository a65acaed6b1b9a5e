"""Modules that follow each other, on one map or on all levels of a pyramid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from tridet.fusion.convolution import NetworkBuilder, flatten, read_convolution
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch
from tridet.fusion.residual import read_block
from tridet.fusion.swap import can_bypass, holds_foreign


def add_modules(builder: NetworkBuilder, modules: Sequence[nn.Module], source: int) -> tuple[int, Sequence[nn.Module]]:
    """Add as many of the first modules as can be fused. Returns their result's value, and the other modules."""
    while modules:
        convolution = read_convolution(modules)
        block = read_block(modules[0]) if can_bypass(modules[0], BasicBlock, Bottleneck) else None
        if convolution is not None:
            source = builder.add(convolution, source)
            modules = modules[convolution.length :]
        elif block is not None:
            source = block.add_to(builder, source)
            modules = modules[1:]
        else:
            break
    return source, modules


class Chain:
    """Applies `modules` in order: each run of convolutions and ResNet blocks as one `Network`.

    Any other module is called as usual, and so is one that has hooks or is of a subclass.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.parts: list[tuple[Network | nn.Module, bool]] = []  # with whether it must be given NCHW
        rest: Sequence[nn.Module] = flatten(modules)
        while rest:
            builder = NetworkBuilder()
            result, rest = add_modules(builder, rest, source=0)
            if builder.steps:
                self.parts.append((builder.network([result]), False))
            if rest:
                self.parts.append((rest[0], holds_foreign(rest[0])))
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
