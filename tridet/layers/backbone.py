"""Fusing whatever is recognised under a torchvision backbone."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter

from tridet.layers.convolution import read_convolution
from tridet.layers.layout import laid_out_like
from tridet.layers.pyramid import FusedFeaturePyramidNetwork
from tridet.layers.residual import FusedBasicBlock, FusedBottleneck
from tridet.layers.sequence import FusedSequential, flatten, run_levels
from tridet.layers.swap import Swapped, is_foreign, swap


class FusedLayerGetter(Swapped, IntermediateLayerGetter):
    def forward(self, x: Tensor) -> dict[str, Tensor]:
        source, outputs, pending = x, OrderedDict(), []
        for name, module in self.items():
            pending.append(module)
            if name in self.return_layers:
                [x], pending = run_levels(pending, [x]), []
                outputs[self.return_layers[name]] = laid_out_like(source, x)
        run_levels(pending, [x])
        return outputs


BLOCKS = (FusedBasicBlock, FusedBottleneck)
FUSED = {fast.__bases__[1]: fast for fast in (*BLOCKS, FusedLayerGetter, FusedFeaturePyramidNetwork, FusedSequential)}


def _gains(sequence: nn.Sequential) -> bool:
    """Whether it holds ResNet blocks, or a convolution with something to fuse."""
    modules = flatten(sequence)
    steps = [read_convolution(modules[index:]) for index in range(len(modules))]
    stock_blocks = tuple(block.__bases__[1] for block in BLOCKS)
    return any(step and step.length > 1 for step in steps) or any(isinstance(m, stock_blocks) for m in modules)


def fuse(module: nn.Module) -> None:
    """Speed up the ResNet blocks, feature pyramids and stacks of convolutions under `module`, in place.

    Only the modules' classes change, so parameters, buffers, hooks and state-dict keys stay as they are.
    `swap.unswap_all` undoes it. Someone else's module is left alone, with all that it holds.
    """
    if is_foreign(module):
        return
    fast = FUSED.get(type(module))
    if fast is not None and (type(module) is not nn.Sequential or _gains(module)):
        swap(module, fast)
    if not isinstance(module, BLOCKS):
        for child in module.children():
            fuse(child)
