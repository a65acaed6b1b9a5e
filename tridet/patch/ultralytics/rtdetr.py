"""The loss and the deformable attention of an Ultralytics RT-DETR network. Its copies and pickles are stock."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tridet.fusion.swap import CACHE, Swapped, has_replaced_methods, is_intercepted, stock_class
from tridet.patch.agreement import Declined
from tridet.patch.box_attention import attend_around_boxes
from tridet.patch.derived import Override, apply_override, made_up, try_override, why_not_overridden
from tridet.patch.reporting import NOT_ACCELERATED, Report, warn_left_alone
from tridet.patch.ultralytics.release import RELEASE
from tridet.patch.ultralytics.rtdetr_loss import Batch, Losses, Rule, agreeing_rule, fused_loss


class _Attention(Override):
    survives_copying = False
    release = RELEASE
    n_levels: int
    n_points: int
    value_proj: Any
    output_proj: Any

    def forward(
        self,
        query: Tensor,
        refer_bbox: Tensor,
        value: Tensor,
        value_shapes: Sequence[Sequence[int]],
        value_mask: Tensor | None = None,
    ) -> Tensor:
        if refer_bbox.shape[2:] != (1, 4) or value_mask is not None:  # RT-DETR's decoder gives neither
            return super().forward(query, refer_bbox, value, value_shapes, value_mask)
        points = (self.n_points,) * self.n_levels
        value = self.value_proj(value)
        attended, _ = attend_around_boxes(self, query, value, refer_bbox, value_shapes, points, 0.5 / self.n_points)
        return self.output_proj(attended)

    def made_up_arguments(self, generator: torch.Generator) -> dict[str, Any]:
        shapes = [[2, 3 + level] for level in range(self.n_levels)]
        width = self.value_proj.in_features
        return {
            "query": made_up(generator, 2, 3, width),
            "refer_bbox": made_up(generator, 2, 3, 1, 4),
            "value": made_up(generator, 2, sum(rows * columns for rows, columns in shapes), width),
            "value_shapes": shapes,
        }


class _Verdict(NamedTuple):
    settings: list[object]
    rule: Rule | None
    reason: str | None


def _settings(criterion: nn.Module) -> list[object]:
    """All that a user could change in it, but for its mode and device."""
    settings: list[object] = []
    for part in criterion.modules():
        settings += [type(part), is_intercepted(part)]
        for name, value in vars(part).items():
            if name[0] != "_" and name not in ("training", "device"):
                settings += value.values() if isinstance(value, dict) else [value]
    return settings


def _judge(network: nn.Module, criterion: nn.Module) -> _Verdict:
    try:
        return _Verdict(_settings(criterion), agreeing_rule(stock_class(network).loss, criterion), None)  # type: ignore[attr-defined]
    except Declined as declined:
        return _Verdict(_settings(criterion), None, str(declined))


def _verdict(network: Any) -> _Verdict:
    """For its criterion, or the one that it would build. An accelerated network keeps it until a setting changes."""
    criterion = getattr(network, "criterion", None)
    if criterion is None:
        classes = getattr(network, "nc", None) or network.yaml["nc"]  # a trainer sets the former
        return _judge(network, type(network).init_criterion(SimpleNamespace(nc=classes)))
    verdict, settings = vars(network).get(CACHE), _settings(criterion)
    if (
        verdict is None
        or len(settings) != len(verdict.settings)
        or not all(map(operator.is_, settings, verdict.settings))
    ):
        verdict = _judge(network, criterion)
        if isinstance(network, _Network):
            vars(network)[CACHE] = verdict
    return verdict


class _Network(Override):
    """The stock `loss` reads the device once an image, so it is replaced along with the criterion that it calls."""

    survives_copying = False

    def loss(self: Any, batch: Batch, preds: Any = None) -> Losses:
        # The comparison is no work for the compiler, and the stock loss is not either.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_Network.loss)(self, batch, preds)
        if getattr(self, "criterion", None) is None:
            self.criterion = self.init_criterion()
        verdict = _verdict(self)
        if verdict.rule is not None:
            return fused_loss(verdict.rule, self, batch, preds)
        warn_left_alone("Ultralytics' loss", verdict.reason)
        losses = super().loss(batch, preds)  # type: ignore[misc]
        vars(self)[CACHE] = verdict._replace(settings=_settings(self.criterion))  # it moves its constants as it runs
        return losses


def _attention_modules(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if stock_class(module).__name__ == "MSDeformAttn"]


def _why_no_loss(network: nn.Module) -> str | None:
    if stock_class(network).__name__ != "RTDETRDetectionModel":
        return f"the network is a {type(network).__name__}, not RT-DETR's own"
    return "a method of the network was replaced" if has_replaced_methods(network) else _verdict(network).reason


def recognises(network: nn.Module) -> bool:
    return any(kind.__name__ == "RTDETRDetectionModel" for kind in type(network).__mro__)


def accelerate(network: nn.Module) -> Report:
    if not isinstance(network, Swapped) and _why_no_loss(network) is None:
        apply_override(network, _Network)
    for module in _attention_modules(network):
        try_override(module, _Attention)
    return report(network)


def report(network: nn.Module, pending: bool = False) -> Report:
    """With `pending`, what `accelerate` would do."""
    missing = None if pending else NOT_ACCELERATED
    outcome = Report([], {}, {})
    outcome.add("criterion", _why_no_loss(network) or (None if isinstance(network, _Network) else missing))
    if modules := _attention_modules(network):
        outcome.add("deformable attention", why_not_overridden([(module, _Attention) for module in modules], missing))
    return outcome
