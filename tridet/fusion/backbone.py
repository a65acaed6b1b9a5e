"""Fusing whatever is recognised under a torchvision backbone."""

from __future__ import annotations

from collections import OrderedDict

import torch.distributed as dist
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from tridet.fusion.convolution import NetworkBuilder, flatten, read_convolution
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch, laid_out_like
from tridet.fusion.plans import planned
from tridet.fusion.pyramid import FusedFeaturePyramidNetwork, add_pyramid, name_levels
from tridet.fusion.replaced import replaced_function
from tridet.fusion.residual import read_block
from tridet.fusion.sequence import Chain, add_modules
from tridet.fusion.swap import Swapped, can_bypass, holds_foreign, is_foreign, swap


def _read_sequence(sequence: nn.Sequential) -> Chain | None:
    return None if replaced_function(type(sequence)) else Chain(sequence)


class FusedSequential(Swapped, nn.Sequential):
    def networks(self) -> list[Network]:
        chain = _read_sequence(self)
        return chain.networks() if chain else []

    def forward(self, input: Tensor) -> Tensor:
        chain = planned(self, _read_sequence) if is_batch(input) else None
        return super().forward(input) if chain is None else laid_out_like(input, chain([input])[0])


def _stages(getter: IntermediateLayerGetter) -> list[tuple[str, list[nn.Module]]]:
    """The modules up to each one whose result is returned, by that module's name; then any others, with no name."""
    stages = []
    pending = []
    for name, module in getter.items():
        pending.append(module)
        if name in getter.return_layers:
            stages.append((name, pending))
            pending = []
    return [*stages, ("", pending)]


def _read_stages(getter: IntermediateLayerGetter) -> list[tuple[str, Chain]] | None:
    return None if replaced_function(type(getter)) else [(name, Chain(modules)) for name, modules in _stages(getter)]


class FusedLayerGetter(Swapped, IntermediateLayerGetter):
    def networks(self) -> list[Network]:
        return [network for _, chain in _read_stages(self) or [] for network in chain.networks()]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        stages = planned(self, _read_stages) if is_batch(x) else None
        if stages is None:
            return super().forward(x)
        source = x
        outputs = {}
        for name, chain in stages:
            [x] = chain([x])
            if name:
                outputs[self.return_layers[name]] = x
        # Only now, since an in-place ReLU changes the result before it too.
        return OrderedDict((name, laid_out_like(source, level)) for name, level in outputs.items())


def _read_whole(backbone: BackboneWithFPN) -> tuple[Network, list[str]] | None:
    """The body and the pyramid as one network, and the names of the body's levels."""
    body, pyramid = backbone.body, backbone.fpn
    if not (can_bypass(body, IntermediateLayerGetter) and can_bypass(pyramid, FeaturePyramidNetwork)):
        return None
    extra = pyramid.extra_blocks  # any other might want the body's maps
    if replaced_function(type(backbone)) or not (extra is None or can_bypass(extra, LastLevelMaxPool, LastLevelP6P7)):
        return None
    builder = NetworkBuilder()
    levels = {}
    for name, modules in _stages(body):
        value, rest = add_modules(builder, flatten(modules), builder.last)
        if rest or (modules and not name):
            return None
        if name:
            levels[body.return_layers[name]] = value
    outputs = add_pyramid(builder, pyramid, list(levels.values()))
    return (builder.network(outputs), list(levels)) if outputs else None


class FusedBackboneWithFPN(Swapped, BackboneWithFPN):
    def networks(self) -> list[Network]:
        whole = _read_whole(self)
        return [whole[0]] if whole else []

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        # With many processes, each stage is its own node, whose gradients travel while the next one's are computed.
        whole = (
            planned(self, _read_whole) if is_batch(x) and not (dist.is_available() and dist.is_initialized()) else None
        )
        if whole is None:
            return super().forward(x)
        network, names = whole
        return name_levels(self.fpn, [laid_out_like(x, level) for level in network([x])], names, inputs=[])


def _read_lone_block(module: BasicBlock | Bottleneck) -> Network | None:
    block = read_block(module)
    builder = NetworkBuilder()
    return None if block is None else builder.network([block.add_to(builder, source=0)])


def _run_block(module: BasicBlock | Bottleneck, x: Tensor, stock: type[nn.Module]) -> Tensor:
    """For a block that is called by itself, as when it has a hook or is checkpointed."""
    live_norm = isinstance(module.bn1, nn.BatchNorm2d)  # the usual reason not to fuse, and quicker to see than a plan
    network = planned(module, _read_lone_block) if is_batch(x) and not live_norm else None
    return stock.forward(module, x) if network is None else laid_out_like(x, network([x])[0])


def _block_networks(module: BasicBlock | Bottleneck) -> list[Network]:
    network = _read_lone_block(module)
    return [network] if network else []


class FusedBasicBlock(Swapped, BasicBlock):
    networks = _block_networks

    def forward(self, x: Tensor) -> Tensor:
        return _run_block(self, x, BasicBlock)


class FusedBottleneck(Swapped, Bottleneck):
    networks = _block_networks

    def forward(self, x: Tensor) -> Tensor:
        return _run_block(self, x, Bottleneck)


BLOCKS = (FusedBasicBlock, FusedBottleneck)
CONTAINERS = (FusedLayerGetter, FusedFeaturePyramidNetwork, FusedSequential)
FUSED = {fast.__bases__[1]: fast for fast in (*BLOCKS, *CONTAINERS, FusedBackboneWithFPN)}


def _gains(sequence: nn.Sequential) -> bool:
    """Whether it holds ResNet blocks, or a convolution with something to fuse."""
    modules = flatten(sequence)
    found = [read_convolution(modules[index:]) for index in range(len(modules))]
    return any(own and own.length > 1 for own in found) or any(isinstance(m, BasicBlock | Bottleneck) for m in modules)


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


def takes_channels_last(backbone: nn.Module) -> bool:
    """Whether no one else's module would get a channels-last map, which it might `view` in a way only NCHW allows."""
    parts = backbone.children() if type(backbone) is FusedBackboneWithFPN else [backbone]
    return all(type(part) in CONTAINERS or not holds_foreign(part) for part in parts)  # those convert for such a module
