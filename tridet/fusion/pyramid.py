"""The feature pyramid."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelP6P7

from tridet.fusion.cache import read_cached
from tridet.fusion.convolution import NetworkBuilder, read_linear
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch, laid_out_like
from tridet.fusion.replaced import replaced_function
from tridet.fusion.swap import Swapped, can_bypass, has_replaced_methods, holds_custom


def add_pyramid(builder: NetworkBuilder, pyramid: FeaturePyramidNetwork, inputs: Sequence[int]) -> list[int] | None:
    """The values of its levels, P6 and P7 among them if it has those. None if it cannot be fused."""
    count = len(inputs)
    extra = pyramid.extra_blocks
    p6_p7 = [extra.p6, extra.p7] if extra is not None and can_bypass(extra, LastLevelP6P7) else []
    modules = [*pyramid.inner_blocks, *pyramid.layer_blocks, *p6_p7]
    convolutions = [convolution for convolution in map(read_linear, modules) if convolution is not None]
    if len(convolutions) < len(modules) or not count == len(pyramid.inner_blocks) == len(pyramid.layer_blocks):
        return None
    if replaced_function(type(pyramid)) or has_replaced_methods(pyramid, "forward"):
        return None
    outputs: list[int] = []
    merged = None
    for level in reversed(range(count)):
        merged = builder.add(convolutions[level], inputs[level], residual=merged, resize_residual=True)
        outputs.insert(0, builder.add(convolutions[count + level], merged))
    if p6_p7:
        p6 = builder.add(convolutions[-2], outputs[-1] if extra.use_P5 else inputs[-1])
        outputs += [p6, builder.add(convolutions[-1], p6, relu_first=True)]
    return outputs


def name_levels(
    pyramid: FeaturePyramidNetwork, outputs: list[Tensor], names: list[str], inputs: list[Tensor]
) -> dict[str, Tensor]:
    """The pyramid's result, given the maps of `add_pyramid`'s values. Any other extra block is called now."""
    if len(outputs) > len(names):
        names = [*names, "p6", "p7"]
    elif pyramid.extra_blocks is not None:
        if holds_custom(pyramid.extra_blocks):
            outputs = [level.contiguous() for level in outputs]
            inputs = [level.contiguous() for level in inputs]
        outputs, names = pyramid.extra_blocks(outputs, inputs, list(names))
    return OrderedDict(zip(names, outputs))


def _read(pyramid: FeaturePyramidNetwork, count: int) -> Network | None:
    builder = NetworkBuilder(inputs=count)
    outputs = add_pyramid(builder, pyramid, range(count))
    return builder.network(outputs) if outputs else None


class FusedFeaturePyramidNetwork(Swapped, FeaturePyramidNetwork):
    def networks(self) -> list[Network]:
        return [network] if (network := _read(self, len(self.inner_blocks))) else []

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = list(x.values())
        if not all(map(is_batch, inputs)):
            return super().forward(x)
        network = read_cached(self, _read, len(inputs))
        if network is None:
            x = OrderedDict(zip(x, map(Tensor.contiguous, inputs))) if holds_custom(self) else x
            return super().forward(x)
        return name_levels(self, [laid_out_like(inputs[0], level) for level in network(inputs)], list(x), inputs)
