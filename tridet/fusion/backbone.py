"""`fuse`, and the classes that it swaps in under a backbone.

Each one's `forward` reads its modules as a `Network`, or takes that from the cache, and else runs the stock code.
"""

from __future__ import annotations

from collections import OrderedDict

import torch.distributed as dist
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from tridet.fusion.cache import read_cached
from tridet.fusion.convolution import NetworkBuilder, flatten, read_convolution
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch, laid_out_like
from tridet.fusion.pyramid import FusedFeaturePyramidNetwork, add_pyramid, name_levels
from tridet.fusion.replaced import replaced_function
from tridet.fusion.sequence import Chain, add_all, add_block
from tridet.fusion.swap import Swapped, can_bypass, holds_custom, is_custom, swap


def _read_sequence(sequence: nn.Sequential) -> Chain | None:
    return None if replaced_function(type(sequence)) else Chain(sequence)


class FusedSequential(Swapped, nn.Sequential):
    def networks(self) -> list[Network]:
        return chain.networks() if (chain := _read_sequence(self)) else []

    def forward(self, input: Tensor) -> Tensor:
        chain = read_cached(self, _read_sequence) if is_batch(input) else None
        return super().forward(input) if chain is None else laid_out_like(input, chain([input])[0])


def _stages(getter: IntermediateLayerGetter) -> dict[str, list[nn.Module]]:
    """The modules up to each one whose result is returned, by that module's name; then the rest, with an empty name."""
    stages = {}
    pending = []
    for name, module in getter.items():
        pending.append(module)
        if name in getter.return_layers:
            stages[name], pending = pending, []
    return {**stages, "": pending}


def _read_stages(getter: IntermediateLayerGetter) -> dict[str, Chain]:
    return {} if replaced_function(type(getter)) else {name: Chain(stage) for name, stage in _stages(getter).items()}


class FusedLayerGetter(Swapped, IntermediateLayerGetter):
    def networks(self) -> list[Network]:
        return [network for chain in _read_stages(self).values() for network in chain.networks()]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        stages = read_cached(self, _read_stages) if is_batch(x) else {}
        if not stages:
            return super().forward(x)
        source = x
        outputs = {}
        for name, chain in stages.items():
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
    for name, modules in _stages(body).items():
        value = add_all(builder, modules, builder.last)
        if value is None or (modules and not name):
            return None
        if name:
            levels[body.return_layers[name]] = value
    outputs = add_pyramid(builder, pyramid, list(levels.values()))
    return (builder.network(outputs), list(levels)) if outputs else None


class FusedBackboneWithFPN(Swapped, BackboneWithFPN):
    def networks(self) -> list[Network]:
        return [whole[0]] if (whole := _read_whole(self)) else []

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        # With many processes, each stage is its own node, whose gradients travel while the next one's are computed.
        distributed = dist.is_available() and dist.is_initialized()
        whole = read_cached(self, _read_whole) if is_batch(x) and not distributed else None
        if whole is None:
            return super().forward(x)
        network, names = whole
        return name_levels(self.fpn, [laid_out_like(x, level) for level in network([x])], names, inputs=[])


def _read_block(block: BasicBlock | Bottleneck) -> Network | None:
    builder = NetworkBuilder()
    value = add_block(builder, block, source=0)
    return None if value is None else builder.network([value])


class _FusedBlock(nn.Module):
    def networks(self) -> list[Network]:
        return [network] if (network := _read_block(self)) else []

    def forward(self, x: Tensor) -> Tensor:
        """For a block that is called by itself, as when it has a hook or is checkpointed."""
        live_norm = isinstance(self.bn1, nn.BatchNorm2d)  # the usual obstacle, and quicker to see than the cache
        network = read_cached(self, _read_block) if is_batch(x) and not live_norm else None
        return super().forward(x) if network is None else laid_out_like(x, network([x])[0])


class FusedBasicBlock(_FusedBlock, Swapped, BasicBlock): ...


class FusedBottleneck(_FusedBlock, Swapped, Bottleneck): ...


_CONTAINERS = (FusedLayerGetter, FusedFeaturePyramidNetwork, FusedSequential)


def _has_work_to_fuse(sequence: nn.Sequential) -> bool:
    """Whether it holds a ResNet block, or a convolution with something after it to fuse."""
    modules = flatten(sequence)
    convolutions = filter(None, [read_convolution(modules[index:]) for index in range(len(modules))])
    has_block = any(isinstance(module, BasicBlock | Bottleneck) for module in modules)
    return has_block or any(convolution.length > 1 for convolution in convolutions)


def fuse(module: nn.Module) -> None:
    """Speed up the ResNet blocks, feature pyramids and stacks of convolutions under `module`, in place.

    Only the modules' classes change, and `unswap_all` undoes it. A custom module is left alone, with all that it holds.
    """
    if is_custom(module):
        return
    if type(module) is not nn.Sequential or _has_work_to_fuse(module):
        swap(module, *_CONTAINERS, FusedBackboneWithFPN, FusedBasicBlock, FusedBottleneck)
    if not isinstance(module, _FusedBlock):
        for child in module.children():
            fuse(child)


def takes_channels_last(backbone: nn.Module) -> bool:
    """Whether no custom module would get a channels-last map. The fused containers convert their maps for one."""
    parts = backbone.children() if type(backbone) is FusedBackboneWithFPN else [backbone]
    return all(type(part) in _CONTAINERS or not holds_custom(part) for part in parts)
