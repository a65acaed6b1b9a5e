"""Modules that follow each other, on one map or on all levels of a pyramid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from tridet.layers.convolution import Convolution, fold_together, read_convolution
from tridet.layers.layout import is_batch, laid_out_like
from tridet.layers.residual import FusedBasicBlock, FusedBottleneck, Stage, read_block
from tridet.layers.swap import Swapped, can_bypass, holds_foreign

Step = Convolution | Stage | nn.Module


def flatten(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules, with each plain container that nothing watches replaced by what it holds."""
    flat = []
    for module in modules:
        if can_bypass(module, nn.Sequential, Conv2dNormActivation, FusedSequential):
            flat += flatten(module)  # type: ignore[arg-type]
        else:
            flat.append(module)
    return flat


def read_steps(modules: Iterable[nn.Module]) -> tuple[list[Step], list[Convolution]]:
    """Fused steps, and the modules that must be called as they are; then all the convolutions in the former."""
    rest = flatten(modules)
    steps: list[Step] = []
    convolutions = []
    while rest:
        step = read_convolution(rest)
        block = read_block(rest[0]) if can_bypass(rest[0], FusedBasicBlock, FusedBottleneck) else None
        if step is not None:
            steps.append(step)
            convolutions.append(step)
        elif block is None:
            steps.append(rest[0])
        else:
            if steps and isinstance(steps[-1], Stage):
                steps[-1].blocks.append(block)
            else:
                steps.append(Stage(block))
            convolutions += block.convolutions()
        rest = rest[1 if step is None else step.length :]
    return steps, convolutions


def _alike(levels: Sequence[Tensor]) -> bool:
    first = levels[0]
    return all(is_batch(level) and level.shape[0] == first.shape[0] for level in levels)


def _call(module: nn.Module, level: Tensor) -> Tensor:
    return module(level.contiguous() if isinstance(level, Tensor) and holds_foreign(module) else level)


def run_levels(modules: Iterable[nn.Module], levels: Sequence[Tensor]) -> list[Tensor]:
    """Apply `modules` in order to each of the [B, C, H, W] `levels`.

    A convolution is fused with the frozen batch norm or GroupNorm, ReLU and max pool that follow it, for all levels
    in one pass. Any other module is called as usual, and so is one that has hooks or is of a subclass.
    """
    modules, levels = list(modules), list(levels)
    if not levels or not _alike(levels):
        for module in modules:
            levels = [module(level) for level in levels]
        return levels
    steps, convolutions = read_steps(modules)
    fold_together(convolutions)
    for step in steps:
        levels = [_call(step, level) for level in levels] if isinstance(step, nn.Module) else step(levels)
    return levels


class FusedSequential(Swapped, nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return laid_out_like(input, run_levels(self, [input])[0])
