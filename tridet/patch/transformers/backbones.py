"""The convolutions and frozen batch norms of transformers' ResNets and HGNetV2, and of timm's ResNets, as `Network`s.

Their results are in channels-last order. That suits the convolutions that follow in RT-DETR and D-FINE.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tridet.fusion.cache import read_cached
from tridet.fusion.convolution import Convolution, NetworkBuilder, flatten, read_convolution
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch, laid_out_like
from tridet.fusion.swap import can_bypass, is_intercepted, stock_class
from tridet.patch.derived import Override, made_up
from tridet.patch.transformers.attention import RELEASE
from tridet.runtime.nested import map_tensors

_EPSILON = 1e-5  # a constant in the frozen norms' `forward`


class _Block(NamedTuple):
    """relu(branch(x) + shortcut(pool(x))), where the last two are optional."""

    branch: list[Any]  # of `Convolution`, or None for one that cannot be fused
    shortcut: list[Any]
    pool: nn.Module | None


class _Reading(NamedTuple):
    network: Network
    channels: int
    pool: nn.Module | None = None  # which makes the network's second input from its first
    aggregation: Network | None = None  # which takes the input and all the network's outputs, side by side


def _is_plain(module: nn.Module, *endings: str) -> bool:
    """Whether it is one of the two libraries' own modules, with such a name, and may be passed over."""
    kind = stock_class(module)
    is_known = kind.__module__.startswith(("transformers.", "timm.")) and kind.__name__.endswith(endings)
    return is_known and not is_intercepted(module)


def _convolution(conv: nn.Module, norm: Any, activation: nn.Module | None = None) -> Convolution | None:
    relu = activation is not None and can_bypass(activation, nn.ReLU)
    if not (relu or activation is None or can_bypass(activation, nn.Identity)):
        return None
    convolution = read_convolution([conv])
    if convolution is None or conv.bias is not None or not _is_plain(norm, "FrozenBatchNorm2d"):
        return None
    tensors = {name: getattr(norm, name) for name in ("weight", "bias", "running_mean", "running_var")}
    return convolution._replace(frozen_norm=SimpleNamespace(**tensors, eps=_EPSILON), relu=relu)


def _layer(layer: Any) -> Convolution | None:
    if not _is_plain(layer, "ResNetConvLayer", "ResNetShortCut"):
        return None
    return _convolution(layer.convolution, layer.normalization, getattr(layer, "activation", None))


def _parts(module: nn.Module | None) -> list[nn.Module]:
    """What a container applies, in order, without the modules that do nothing."""
    return [part for part in flatten([module] if module is not None else []) if not can_bypass(part, nn.Identity)]


def _block(block: Any) -> _Block | None:
    if _is_plain(block, "ResNetBasicLayer", "ResNetBottleNeckLayer") and can_bypass(block.activation, nn.ReLU):
        shortcut = _parts(block.shortcut)
        pool = shortcut.pop(0) if shortcut and type(shortcut[0]) is nn.AvgPool2d else None
        return _Block(list(map(_layer, _parts(block.layer))), list(map(_layer, shortcut)), pool)
    if not _is_timm_bottleneck(block) or not _is_plain(block, "Bottleneck") or not can_bypass(block.act3, nn.ReLU):
        return None
    shortcut = _parts(block.downsample)
    if any(map(_parts, (block.drop_block, block.aa, block.se, block.drop_path))) or len(shortcut) not in (0, 2):
        return None
    branch = [(block.conv1, block.bn1, block.act1), (block.conv2, block.bn2, block.act2), (block.conv3, block.bn3)]
    return _Block([_convolution(*parts) for parts in branch], [_convolution(*shortcut)] if shortcut else [], None)


def _is_timm_bottleneck(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("timm.models.resnet", "Bottleneck")


def _read_blocks(modules: Iterable[nn.Module]) -> _Reading | None:
    blocks = [block for block in map(_block, modules) if block and block.branch]
    if not blocks or len(blocks) != len(list(modules)) or any(block.pool for block in blocks[1:]):
        return None
    if any(None in block.branch + block.shortcut or block.branch[-1].relu for block in blocks):
        return None
    pool = blocks[0].pool
    builder = NetworkBuilder(inputs=1 if pool is None else 2)
    value = 0
    for block in blocks:
        residual = value if block.pool is None else 1
        for convolution in block.shortcut:
            residual = builder.add(convolution, residual)
        for convolution in block.branch[:-1]:
            value = builder.add(convolution, value)
        value = builder.add(block.branch[-1]._replace(relu=True), value, residual=residual)
    return _Reading(builder.network([value]), _channels(blocks[0].branch[0]), pool)


def _read_in_turn(*runs: list[Any]) -> _Reading | None:
    """Convolutions that follow each other, with an output at the end of each run of them."""
    if not runs or any(not run or None in run for run in runs):
        return None
    builder = NetworkBuilder()
    outputs = []
    for run in runs:
        for convolution in run:
            builder.add(convolution, builder.last)
        outputs.append(builder.last)
    return _Reading(builder.network(outputs), _channels(runs[0][0]))


def _hgnet_layers(module: Any) -> list[Convolution | None]:
    """The convolutions of a layer, of a light pair, or of a container. A learnt scale after one rules it out."""
    if _is_plain(module, "HGNetV2ConvLayerLight"):
        return _hgnet_layers(module.conv1) + _hgnet_layers(module.conv2)
    if can_bypass(module, nn.Sequential):
        return [convolution for layer in module for convolution in _hgnet_layers(layer)]
    if _is_plain(module, "HGNetV2ConvLayer") and can_bypass(module.lab, nn.Identity):
        return [_convolution(module.convolution, module.normalization, module.activation)]
    return [None]


def _channels(convolution: Convolution) -> int:
    return convolution.conv.weight.shape[1] * convolution.conv.groups


class Fused(Override):
    """A module that runs as fused networks whenever `read` gives them."""

    release = RELEASE
    input_name = "input"  # in the stock `forward`
    reads_custom_parts = True  # so `read_cached` watches them too

    @staticmethod
    def read(module: Any) -> _Reading | None:
        raise NotImplementedError

    def run(self, reading: _Reading, x: Tensor) -> Tensor:
        return reading.network([x] if reading.pool is None else [x, reading.pool(x)])[0]

    def networks(self) -> list[Network]:
        return [part for part in self.read(self) or () if isinstance(part, Network)]

    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        [x] = *arguments, *named.values()  # the stock classes differ in its name
        reading = read_cached(self, self.read) if is_batch(x) else None
        if reading is None or x.shape[1] != reading.channels:
            return super().forward(x)
        return self.run(reading, x)

    def made_up_arguments(self, generator: torch.Generator) -> dict[str, Any]:
        reading = self.read(self)
        assert reading is not None
        return {self.input_name: made_up(generator, 1, reading.channels, 4, 6)}


class Stem(Fused):
    input_name = "pixel_values"

    @staticmethod
    def read(module: Any) -> _Reading | None:
        *convolutions, last = map(_layer, flatten([module.embedder]))
        pools = can_bypass(module.pooler, nn.MaxPool2d) and not module.pooler.return_indices
        if last is None or not last.relu or not pools:
            return None
        return _read_in_turn([*convolutions, last._replace(max_pool=module.pooler)])


class Stage(Fused):
    @staticmethod
    def read(module: Any) -> _Reading | None:
        return _read_blocks(module.layers)


class TimmStage(Fused):
    @staticmethod
    def read(module: Any) -> _Reading | None:
        return _read_blocks(module)


class HGNetLayer(Fused):
    lab: Any  # a learnt scale and shift, or the identity

    @staticmethod
    def read(module: Any) -> _Reading | None:
        return _read_in_turn([_convolution(module.convolution, module.normalization, module.activation)])

    def run(self, reading: _Reading, x: Tensor) -> Tensor:
        return self.lab(super().run(reading, x))


class HGNetBlock(Fused):
    """Two networks cost the host less than one for each of its layers."""

    input_name = "hidden_state"
    residual: bool
    drop_path: Any

    @staticmethod
    def read(module: Any) -> _Reading | None:
        layers = _read_in_turn(*map(_hgnet_layers, module.layers))
        aggregation = _read_in_turn(_hgnet_layers(module.aggregation))
        return layers and aggregation and layers._replace(aggregation=aggregation.network)

    def run(self, reading: _Reading, x: Tensor) -> Tensor:
        assert reading.aggregation is not None
        [result] = reading.aggregation([torch.cat([x, *reading.network([x])], 1)])
        return self.drop_path(result) + x if self.residual else result


class StockLayout(Override):
    """The backbone's wrapper in DETR's family, where dropout follows, whose draws depend on the order in memory."""

    def forward(self, pixel_values: Tensor, *arguments: Any, **named: Any) -> Any:
        maps_and_masks = super().forward(pixel_values, *arguments, **named)
        return map_tensors(lambda tensor: laid_out_like(pixel_values, tensor), maps_and_masks)


_BY_NAME: dict[str, type[Fused]] = {
    "ResNetEmbeddings": Stem,
    "RTDetrResNetEmbeddings": Stem,
    "ResNetStage": Stage,
    "RTDetrResNetStage": Stage,
    "HGNetV2ConvLayer": HGNetLayer,
    "HGNetV2BasicLayer": HGNetBlock,
}


def fused_form(module: nn.Module) -> type[Fused] | None:
    """The override that could fuse `module` as it is now."""
    kind = type(module)
    if kind is nn.Sequential and any(map(_is_timm_bottleneck, module.children())):
        form: type[Fused] | None = TimmStage
    else:
        form = _BY_NAME.get(kind.__name__) if kind.__module__.startswith("transformers.") else None
    try:
        return form if form and form.read(module) else None
    except AttributeError:  # another release names its parts otherwise
        return None
