"""`fuse`, and the classes that it swaps in under a backbone.

Each one's `forward` reads its modules, or takes that reading from the cache, and else runs the stock code.
"""

from __future__ import annotations

from collections import OrderedDict

import torch.distributed as dist
from torch import Tensor, nn
from torchvision.models import mobilenetv2, mobilenetv3
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import Conv2dNormActivation
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from tridet.fusion.cache import read_cached
from tridet.fusion.convolution import NetworkBuilder, flatten, read_convolution
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch, laid_out_like
from tridet.fusion.normed import fuse_norms, read_normed
from tridet.fusion.pyramid import FusedFeaturePyramidNetwork, add_pyramid, name_levels
from tridet.fusion.replaced import replaced_function
from tridet.fusion.sequence import BLOCKS, INVERTED_RESIDUALS, Block, Chain, add_all, add_block, read_block
from tridet.fusion.swap import Swapped, can_bypass, holds_custom, is_custom, swap


def _read_sequence(sequence: nn.Sequential) -> Chain | None:
    return None if replaced_function(type(sequence)) else Chain(sequence)


class FusedSequential(Swapped, nn.Sequential):
    def networks(self) -> list[Network]:
        return chain.networks() if (chain := _read_sequence(self)) else []

    def normed_weights(self) -> list[Tensor]:
        return chain.normed_weights() if (chain := _read_sequence(self)) else []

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

    def normed_weights(self) -> list[Tensor]:
        return [weight for chain in _read_stages(self).values() for weight in chain.normed_weights()]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        stages = read_cached(self, _read_stages) if is_batch(x) else {}
        if not stages:
            return super().forward(x)
        source = x
        outputs = {}
        for name, chain in stages.items():
            [x] = chain([chain.prepared(x) if x is source else x])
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


def _read_block(block: nn.Module) -> Network | Block | None:
    builder = NetworkBuilder()
    value = add_block(builder, block, source=0)
    return read_block(block) if value is None else builder.network([value])


class _FusedBlock(nn.Module):
    """For a block that is called by itself, as when it has a hook or is checkpointed."""

    def networks(self) -> list[Network]:
        reading = _read_block(self)
        return [reading] if isinstance(reading, Network) else reading.networks() if reading else []

    def normed_weights(self) -> list[Tensor]:
        reading = _read_block(self)
        return reading.normed_weights() if isinstance(reading, Block) else []

    def forward(self, x: Tensor) -> Tensor:
        reading = read_cached(self, _read_block) if is_batch(x) else None
        if reading is None:
            return super().forward(x)
        return laid_out_like(x, reading([x])[0] if isinstance(reading, Network) else reading(x))


class FusedBasicBlock(_FusedBlock, Swapped, BasicBlock): ...


class FusedBottleneck(_FusedBlock, Swapped, Bottleneck): ...


class FusedInvertedResidualV2(_FusedBlock, Swapped, mobilenetv2.InvertedResidual): ...


class FusedInvertedResidualV3(_FusedBlock, Swapped, mobilenetv3.InvertedResidual):
    def forward(self, input: Tensor) -> Tensor:  # the stock class's name for the argument
        return super().forward(input)


_CONTAINERS = (FusedLayerGetter, FusedFeaturePyramidNetwork, FusedSequential)


def _has_work_to_fuse(sequence: nn.Sequential) -> bool:
    """Whether it holds a residual block, or a convolution with something after it to fuse."""
    modules = flatten(sequence)
    tails = [modules[index:] for index in range(len(modules))]
    has_block = any(isinstance(module, BLOCKS) for module in modules)
    has_epilogue = any(convolution.length > 1 for convolution in filter(None, map(read_convolution, tails)))
    return has_block or has_epilogue or any(map(read_normed, tails))


def fuse(module: nn.Module) -> None:
    """Speed up the residual blocks, feature pyramids and stacks of convolutions under `module`, in place.

    Only the modules' classes change, and `unswap_all` undoes it. A custom module is left alone, with all that it holds.
    """
    if is_custom(module):
        return
    if type(module) is Conv2dNormActivation:
        fuse_norms(module)
    elif isinstance(module, INVERTED_RESIDUALS):
        if _read_block(module) is not None:
            swap(module, FusedInvertedResidualV2, FusedInvertedResidualV3)
    elif type(module) is not nn.Sequential or _has_work_to_fuse(module):
        swap(module, *_CONTAINERS, FusedBackboneWithFPN, FusedBasicBlock, FusedBottleneck)
    if not isinstance(module, _FusedBlock):
        for child in module.children():
            fuse(child)


def takes_channels_last(backbone: nn.Module) -> bool:
    """Whether no custom module would get a channels-last map. The fused containers convert their maps for one."""
    parts = backbone.children() if type(backbone) is FusedBackboneWithFPN else [backbone]
    return all(type(part) in _CONTAINERS or not holds_custom(part) for part in parts)
