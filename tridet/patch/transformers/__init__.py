"""transformers' descendants of DETR, by their classes' names: transformers is never imported.

The model keeps its class, which `save_pretrained` names. Its `loss_function` is replaced, and some parts are swapped.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from tridet.fusion.coverage import coverage, fused_weights
from tridet.fusion.swap import unswap_all
from tridet.patch.agreement import Declined
from tridet.patch.derived import Override, apply_override, try_override, why_not_overridden
from tridet.patch.reporting import NOT_ACCELERATED, Replays, Report
from tridet.patch.transformers import attention, encoder, graphs
from tridet.patch.transformers.backbones import StockLayout, fused_form
from tridet.patch.transformers.loss import LossFunction

Detector = Any  # a `PreTrainedModel` for object detection
_CONVOLVE_NEXT = ("RTDetr", "DFine", "Deimv2")  # after their backbones


def _is_stock(kind: type, ending: str | tuple[str, ...]) -> bool:
    return kind.__module__.startswith("transformers.") and kind.__name__.endswith(ending)


def _derives_from_stock(module: nn.Module, ending: str) -> bool:
    return any(_is_stock(kind, ending) for kind in type(module).__mro__)


def _detectors(model: nn.Module) -> list[Detector]:
    """The outermost ones. A segmentation model holds a detector, but has a loss of its own."""
    if not _derives_from_stock(model, "PreTrainedModel"):
        return [detector for child in model.children() for detector in _detectors(child)]
    return [model] if any(_derives_from_stock(part, "ForObjectDetection") for part in model.modules()) else []


def _with_overrides(
    detector: Detector, overrides: Mapping[str, type[Override]]
) -> list[tuple[nn.Module, type[Override]]]:
    """The modules that `overrides` names, each with its override."""
    modules = [module for module in detector.modules() if _is_stock(type(module), tuple(overrides))]
    return [(module, overrides[type(module).__name__]) for module in modules if type(module).__name__ in overrides]


def _backbones(detector: Detector) -> dict[str, nn.Module]:
    """By path, those that have batch norms. RF-DETR's is a vision transformer."""
    backbones = {path: part for path, part in detector.named_modules() if _is_stock(type(part), "ConvEncoder")}
    return {path: part for path, part in backbones.items() if any(hasattr(x, "running_var") for x in part.modules())}


def _loss_of(detector: Detector) -> LossFunction:
    """The one that is installed, or else a new one. Raises `Declined`."""
    loss = detector.loss_function
    return loss if isinstance(loss, LossFunction) else LossFunction(loss)


def recognises(model: nn.Module) -> bool:
    return bool(_detectors(model))


def accelerate(model: nn.Module, capture: bool = False) -> Report:
    for detector in _detectors(model):
        try:
            loss = _loss_of(detector)
            if loss.why_left_alone(detector.config) is None:
                detector.loss_function = loss
        except Declined:
            pass  # `report` gives the reason
        for module, override in _with_overrides(detector, attention.OVERRIDES | encoder.OVERRIDES):
            try_override(module, override)
        for backbone in _backbones(detector).values():
            _fuse(backbone)
        if capture:
            graphs.accelerate(detector)
        else:
            graphs.restore(detector)
    outcome = report(model)
    if capture and (reason := next(filter(None, map(graphs.why_left_alone, _detectors(model))), None)):
        outcome.add("graphs", reason)
    return outcome


def _fuse(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if form := fused_form(module):
            try_override(module, form)
    if fused_weights(backbone) and not type(backbone).__name__.startswith(_CONVOLVE_NEXT):
        apply_override(backbone, StockLayout)


def restore(model: nn.Module) -> None:
    for detector in _detectors(model):
        for name, loss in list(vars(detector).items()):
            if isinstance(loss, LossFunction):
                delattr(detector, name)
                if detector.loss_function is not loss.stock:  # the user had chosen it
                    detector.loss_function = loss.stock
        unswap_all(detector)


def report(model: nn.Module) -> Report:
    outcome = Report([], {}, {})
    replays: dict[str, Replays] = {}
    detectors = _detectors(model)
    paths = {module: path for path, module in model.named_modules()}
    for detector in detectors:
        prefix = f"{paths[detector]}." if len(detectors) > 1 and paths[detector] else ""
        outcome.add(f"{prefix}loss_function", _why_no_loss(detector))
        if pairs := _with_overrides(detector, attention.OVERRIDES):
            outcome.add(f"{prefix}deformable attention", why_not_overridden(pairs, NOT_ACCELERATED))
        fused = fused_weights(detector)
        for path, backbone in _backbones(detector).items():
            outcome.add_convolutions(prefix + path, coverage(backbone, fused, _why_not_fused(backbone)))
        replays |= {prefix + path: status for path, status in graphs.status(detector).items()}
    return outcome._replace(replays=replays)


def _why_no_loss(detector: Detector) -> str | None:
    try:
        loss = _loss_of(detector)
    except Declined as declined:
        return str(declined)
    return loss.why_left_alone(detector.config) or (None if detector.loss_function is loss else NOT_ACCELERATED)


def _why_not_fused(backbone: nn.Module) -> str:
    if any(isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm) for module in backbone.modules()):
        return "batch norm that is not frozen"
    return "a hook, or a layer that has no fused form or has not been accelerated"
