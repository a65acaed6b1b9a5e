"""The feature pyramid."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelP6P7

from tridet.fusion.convolution import NetworkBuilder, read_linear
from tridet.fusion.executor.network import Network
from tridet.fusion.layout import is_batch, laid_out_like
from tridet.fusion.plans import planned
from tridet.fusion.replaced import replaced_function
from tridet.fusion.swap import Swapped, can_bypass, has_own_methods, holds_foreign


def add_pyramid(builder: NetworkBuilder, pyramid: FeaturePyramidNetwork, inputs: Sequence[int]) -> list[int] | None:
    """The values of its levels, P6 and P7 among them if it has those. None if it cannot be fused."""
    count = len(inputs)
    extra = pyramid.extra_blocks
    p6_p7 = [extra.p6, extra.p7] if extra is not None and can_bypass(extra, LastLevelP6P7) else []
    modules = [*pyramid.inner_blocks, *pyramid.layer_blocks, *p6_p7]
    found: list[Any] = [read_linear([module]) for module in modules]
    if any(own is None for own in found) or not count == len(pyramid.inner_blocks) == len(pyramid.layer_blocks):
        return None
    if replaced_function(type(pyramid)) or has_own_methods(pyramid, "forward"):
        return None
    outputs: list[int] = []
    merged = None
    for level in reversed(range(count)):
        merged = builder.add(found[level], inputs[level], residual=merged, resize_residual=True)
        outputs.insert(0, builder.add(found[count + level], merged))
    if p6_p7:
        p6 = builder.add(found[-2], outputs[-1] if extra.use_P5 else inputs[-1])
        outputs += [p6, builder.add(found[-1], p6, relu_first=True)]
    return outputs


def name_levels(
    pyramid: FeaturePyramidNetwork, outputs: list[Tensor], names: list[str], inputs: list[Tensor]
) -> dict[str, Tensor]:
    """The pyramid's result, given the maps of `add_pyramid`'s values. Any other extra block is called now."""
    if len(outputs) > len(names):
        names = [*names, "p6", "p7"]
    elif pyramid.extra_blocks is not None:
        if holds_foreign(pyramid.extra_blocks):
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
        network = _read(self, len(self.inner_blocks))
        return [network] if network else []

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = list(x.values())
        if not all(map(is_batch, inputs)):
            return super().forward(x)
        network = planned(self, _read, len(inputs))
        if network is None:
            return super().forward(OrderedDict(zip(x, map(Tensor.contiguous, inputs))) if holds_foreign(self) else x)
        return name_levels(self, [laid_out_like(inputs[0], level) for level in network(inputs)], list(x), inputs)
