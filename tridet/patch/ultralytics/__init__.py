"""Ultralytics' detection loss, by duck typing: Ultralytics is never imported.

A `YOLO` builds a new network for each training, so it gets a callback. A network gets a hook on its criterion's `loss`.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from tridet.patch.reporting import NOT_ACCELERATED, Report, warn_left_alone
from tridet.patch.ultralytics.hook import Hook, hook_of
from tridet.patch.ultralytics.loss import Criterion

Model = Any  # a `YOLO`, its network, or a wrapper around that
_EVENT = "on_train_start"  # which also follows resuming


def _network(model: Model) -> Model:
    return next((module for module in model.modules() if hasattr(type(module), "init_criterion")), None)


def _is_yolo(model: Model) -> bool:
    return hasattr(type(model), "add_callback")


def _has_callback(model: Model) -> bool:
    return _is_yolo(model) and _on_train_start in model.callbacks[_EVENT]


def _on_train_start(trainer: Any) -> None:
    for path, reason in accelerate(trainer.model).left_alone.items():
        warn_left_alone(f"Ultralytics' {path}", reason)


def _heads(network: Model) -> dict[str, Criterion]:
    """By path, the criterion of each head, if it has been built. The schedule that weighs two stays Ultralytics'."""
    criterion = getattr(network, "criterion", None)
    if hasattr(criterion, "one2many") and hasattr(criterion, "one2one"):
        return {"criterion.one2many": network.criterion.one2many, "criterion.one2one": network.criterion.one2one}
    return {} if criterion is None else {"criterion": criterion}


def recognises(model: Model) -> bool:
    return _network(model) is not None


def accelerate(model: Model) -> Report:
    if _is_yolo(model):
        if not _has_callback(model):
            model.add_callback(_EVENT, _on_train_start)
        return report(model)
    network = _network(model)
    if not _heads(network):
        with contextlib.suppress(AttributeError):  # `report` names the setting that is missing
            network.criterion = network.init_criterion()
    for head in _heads(network).values():
        if not hook_of(head) and (hook := Hook(head)).reason is None:
            hook.install()
    return report(model)


def restore(model: Model) -> None:
    if _has_callback(model):
        model.callbacks[_EVENT].remove(_on_train_start)
    for hook in filter(None, map(hook_of, _heads(_network(model)).values())):
        hook.remove()


def report(model: Model) -> Report:
    """Until a `YOLO` trains, this tells what its callback would do, tried on a criterion that is then dropped."""
    network = _network(model)
    awaits_training = _has_callback(model) and not any(map(hook_of, _heads(network).values()))
    if awaits_training and model.task != "detect":
        return Report([], {"criterion": f"the model's task is {model.task}, not detect"}, {})
    if awaits_training or not _heads(network):
        network = copy.copy(network)
        if not hasattr(network, "nc"):  # a trainer would set it, and RT-DETR's criterion needs it
            network.nc = getattr(network, "yaml", {}).get("nc")
        try:
            network.__dict__["criterion"] = network.init_criterion()  # `setattr` would add a child to the original too
        except AttributeError as error:
            return Report([], {"criterion": f"it cannot be built yet, since `{error.name}` has not been set"}, {})
    outcome = Report([], {}, {})
    for path, head in _heads(network).items():
        hook = hook_of(head)
        reason = (hook or Hook(head)).why_left_alone()
        outcome.add(path, reason if hook or awaits_training else reason or NOT_ACCELERATED)
    return outcome
