"""Reading ResNet's blocks."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from tridet.fusion.convolution import Convolution, NetworkBuilder, read_convolution, read_linear
from tridet.fusion.replaced import replaced_function


class Block(NamedTuple):
    """`relu(branch(x) + shortcut(x))`. The last convolution of the branch does the adding and the ReLU."""

    branch: list[Convolution]
    shortcut: Convolution | None

    def add_to(self, builder: NetworkBuilder, source: int) -> int:
        residual = source if self.shortcut is None else builder.add(self.shortcut, source)
        for convolution in self.branch[:-1]:
            source = builder.add(convolution, source)
        return builder.add(self.branch[-1], source, residual=residual)


def read_block(module: BasicBlock | Bottleneck) -> Block | None:
    """None unless the block has frozen batch norm, and nothing watches its parts."""
    if replaced_function(type(module)):
        return None
    branch = []
    for depth in "123" if isinstance(module, Bottleneck) else "12":
        parts: list[nn.Module] = [getattr(module, "conv" + depth), getattr(module, "bn" + depth), module.relu]
        convolution = read_convolution(parts)
        if convolution is None or convolution.frozen_norm is None or not convolution.relu:
            return None
        branch.append(convolution)
    if module.downsample is None:
        return Block(branch, None)
    shortcut = read_linear([module.downsample])
    return None if shortcut is None else Block(branch, shortcut)
