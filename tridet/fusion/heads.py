"""Running a dense head's towers and predictors on all levels, with the outputs left per level as [B, C, H, W]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tridet.fusion.convolution import NetworkBuilder, flatten
from tridet.fusion.executor.network import Network
from tridet.fusion.plans import planned
from tridet.fusion.sequence import Chain, add_modules

Levels = list[Tensor]
_RELU = nn.ReLU()


class Predictor(NamedTuple):
    tower: int  # whose result it reads
    modules: list[nn.Module]


class Head:
    """Gives each predictor's output on each level. If all its modules can be fused, it is a single `Network`."""

    def __init__(self, towers: Sequence[nn.Module], predictors: Sequence[Predictor]) -> None:
        self.network = _as_network(towers, predictors)
        if self.network is None:
            self.towers = [Chain([tower]) for tower in towers]
            self.predictors = [(predictor.tower, Chain(predictor.modules)) for predictor in predictors]

    def networks(self) -> list[Network]:
        if self.network is not None:
            return [self.network]
        chains = [*self.towers, *[chain for _, chain in self.predictors]]
        return [network for chain in chains for network in chain.networks()]

    def __call__(self, levels: Sequence[Tensor]) -> list[Levels]:
        if self.network is not None:
            return self.network.on_levels(levels)
        hidden = [tower(levels) for tower in self.towers]
        return [chain(hidden[tower]) for tower, chain in self.predictors]


def _as_network(towers: Sequence[nn.Module], predictors: Sequence[Predictor]) -> Network | None:
    builder = NetworkBuilder()
    hidden = [add_modules(builder, flatten([tower]), source=0) for tower in towers]
    outputs = [add_modules(builder, flatten(own.modules), hidden[own.tower][0]) for own in predictors]
    values = [value for value, _ in outputs]
    whole = not any(rest for _, rest in (*hidden, *outputs)) and all(value not in dict(hidden) for value in values)
    return builder.network(values) if whole else None


def read_fcos_head(head: Any, centerness_tower: str, rectify: bool) -> Head:
    classifier, regressor = head.classification_head, head.regression_head
    predictors = [
        Predictor(0, [classifier.cls_logits]),
        Predictor(1, [regressor.bbox_reg, _RELU] if rectify else [regressor.bbox_reg]),
    ]
    if regressor.bbox_ctrness is not None:
        predictors.append(Predictor(1 if centerness_tower == "box" else 0, [regressor.bbox_ctrness]))
    return Head([classifier.conv, regressor.conv], predictors)


def fcos_outputs(
    head: nn.Module, features: Sequence[Tensor], centerness_tower: str = "box", rectify: bool = False
) -> tuple[Levels, Levels, Levels | None]:
    """An `FCOSHead`'s class logits; its distances, after a ReLU if `rectify`; and its center-ness logits, if any."""
    logits, distances, *centerness = planned(head, read_fcos_head, centerness_tower, rectify)(features)
    return logits, distances, centerness[0] if centerness else None


def read_retinanet_head(head: Any) -> Head:
    classifier, regressor = head.classification_head, head.regression_head
    predictors = [Predictor(0, [classifier.cls_logits]), Predictor(1, [regressor.bbox_reg])]
    return Head([classifier.conv, regressor.conv], predictors)


def retinanet_outputs(head: nn.Module, features: Sequence[Tensor]) -> list[Levels]:
    """A `RetinaNetHead`'s class logits and deltas."""
    return planned(head, read_retinanet_head)(features)
