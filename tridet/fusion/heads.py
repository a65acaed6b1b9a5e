"""Running a dense head's towers and predictors on all levels, with the outputs left per level as [B, C, H, W]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead

from tridet.fusion.cache import read_cached
from tridet.fusion.convolution import NetworkBuilder
from tridet.fusion.executor.network import Network
from tridet.fusion.sequence import Chain, add_all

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
    hidden = [value for tower in towers if (value := add_all(builder, [tower], source=0)) is not None]
    if len(hidden) < len(towers):
        return None
    values = [add_all(builder, predictor.modules, hidden[predictor.tower]) for predictor in predictors]
    outputs = [value for value in values if value is not None and value not in hidden]
    return builder.network(outputs) if len(outputs) == len(predictors) else None


def read_fcos_head(head: FCOSHead, centerness_tower: str, relu: bool) -> Head:
    classifier, regressor = head.classification_head, head.regression_head
    predictors = [
        Predictor(0, [classifier.cls_logits]),
        Predictor(1, [regressor.bbox_reg, _RELU] if relu else [regressor.bbox_reg]),
    ]
    if regressor.bbox_ctrness is not None:
        predictors.append(Predictor(1 if centerness_tower == "box" else 0, [regressor.bbox_ctrness]))
    return Head([classifier.conv, regressor.conv], predictors)


def fcos_outputs(
    head: nn.Module, features: Sequence[Tensor], centerness_tower: str = "box", relu: bool = False
) -> tuple[Levels, Levels, Levels | None]:
    """An `FCOSHead`'s class logits; its distances, after a ReLU if `relu`; and its center-ness logits, if any."""
    logits, distances, *centerness = read_cached(head, read_fcos_head, centerness_tower, relu)(features)
    return logits, distances, centerness[0] if centerness else None


def read_retinanet_head(head: RetinaNetHead) -> Head:
    classifier, regressor = head.classification_head, head.regression_head
    predictors = [Predictor(0, [classifier.cls_logits]), Predictor(1, [regressor.bbox_reg])]
    return Head([classifier.conv, regressor.conv], predictors)


def retinanet_outputs(head: nn.Module, features: Sequence[Tensor]) -> list[Levels]:
    """A `RetinaNetHead`'s class logits and deltas."""
    return read_cached(head, read_retinanet_head)(features)
