"""ResNet's blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from tridet.layers.convolution import Convolution, fold_together, read_convolution
from tridet.layers.layout import is_batch, laid_out_like
from tridet.layers.swap import Swapped, can_bypass


class Block(NamedTuple):
    """`relu(branch(x) + shortcut(x))`. The last convolution of the branch does the adding and the ReLU."""

    branch: list[Convolution]
    shortcut: Convolution | None

    def convolutions(self) -> list[Convolution]:
        return self.branch if self.shortcut is None else [*self.branch, self.shortcut]


def read_block(module: nn.Module) -> Block | None:
    """None unless `module` is a stock block, with frozen batch norm and nothing watching its parts."""
    if not isinstance(module, BasicBlock | Bottleneck):
        return None
    parts: dict[str, nn.Module] = module._modules
    branch = []
    for depth in "123" if isinstance(module, Bottleneck) else "12":
        step = read_convolution([parts["conv" + depth], parts["bn" + depth], parts["relu"]])
        if step is None or step.frozen is None or not step.relu:
            return None
        branch.append(step)
    downsample = module.downsample
    if downsample is None:
        return Block(branch, None)
    shortcut = (
        read_convolution(list(downsample)) if can_bypass(downsample, nn.Sequential) and len(downsample) == 2 else None
    )
    return None if shortcut is None or shortcut.frozen is None else Block(branch, shortcut)


class Stage:
    """Blocks that follow each other."""

    def __init__(self, first: Block) -> None:
        self.blocks = [first]

    def __call__(self, levels: Sequence[Tensor]) -> list[Tensor]:
        for branch, shortcut in self.blocks:
            last = branch[-1]
            if shortcut is not None and shortcut.bias is not None and last.bias is not None:  # spares it a pass
                last.bias, shortcut.bias = last.bias + shortcut.bias, None
        return [self._run(level) for level in levels]

    def _run(self, x: Tensor) -> Tensor:
        maps = [x]  # between blocks, the same map once for the branch and once for the shortcut
        for index, (branch, shortcut) in enumerate(self.blocks):
            residual = maps[-1] if shortcut is None else shortcut(maps[-1:])[0]
            for step in branch[:-1]:
                maps = step(maps[:1])
            maps = branch[-1](maps, residual, twin=index + 1 < len(self.blocks))
        return maps[0]


def _forward(module: BasicBlock | Bottleneck, x: Tensor, stock: type[nn.Module]) -> Tensor:
    if not is_batch(x):
        return stock.forward(module, x)
    block = read_block(module)
    if block is not None:
        fold_together(block.convolutions())
        return laid_out_like(x, Stage(block)([x])[0])
    return stock.forward(module, x)


class FusedBasicBlock(Swapped, BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        return _forward(self, x, BasicBlock)


class FusedBottleneck(Swapped, Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        return _forward(self, x, Bottleneck)
