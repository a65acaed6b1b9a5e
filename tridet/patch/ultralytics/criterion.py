"""Moving an Ultralytics model's detection loss onto tridet's kernels, by duck typing: Ultralytics is never imported.

A `YOLO` builds a new network for each training, so it gets a callback. A network gets a hook on its criterion's `loss`.
"""

from __future__ import annotations

import contextlib
import copy
import operator
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tridet.patch.ultralytics.check import Declined, agreeing_rule
from tridet.patch.ultralytics.loss import Losses, Rule, fused_loss

_EVENT = "on_train_start"  # which also follows resuming
_HOOKED = ("loss", "__getstate__")


class Hook:
    """Stands in for one criterion's `loss`. It compares the two again whenever a part or a setting is replaced."""

    def __init__(self, criterion: Any) -> None:
        self.criterion = criterion
        self.compare()

    def compare(self) -> None:
        self.rule: Rule | None = None
        self.reason: str | None = None
        try:
            self.rule = agreeing_rule(self.criterion)
        except Declined as declined:
            self.reason = str(declined)
        self.compared = self.parts()

    def parts(self) -> list[Any]:
        """The criterion's attributes, and those of its assigner and of its losses."""
        own = self.state_without_hook()
        holders = [own.get("assigner"), own.get("bbox_loss"), own.get("bce")]
        holders += [child for holder in holders if isinstance(holder, nn.Module) for child in holder.children()]
        return [*own.values(), *[value for holder in holders for value in getattr(holder, "__dict__", {}).values()]]

    def why_left_alone(self) -> str | None:
        parts = self.parts()
        if len(parts) != len(self.compared) or not all(map(operator.is_, parts, self.compared)):
            self.compare()
            if self.reason:
                warnings.warn(f"tridet leaves Ultralytics' loss alone: {self.reason}", stacklevel=1)
        return self.reason

    def __call__(self, preds: Mapping[str, Any], batch: Mapping[str, Tensor]) -> Losses:
        if self.why_left_alone() or self.rule is None:
            losses = type(self.criterion).loss(self.criterion, preds, batch)
            self.compared = self.parts()  # their assigner notes each batch's sizes, which are not settings
            return losses
        return fused_loss(self.criterion, self.rule, preds, batch)

    def state_without_hook(self) -> dict[str, Any]:
        """The criterion's `__getstate__`, so that a copy or a pickle of it is Ultralytics' own."""
        return {name: value for name, value in vars(self.criterion).items() if name not in _HOOKED}


def find_network(model: nn.Module) -> Any:
    """The Ultralytics network that `model` is or holds, if any."""
    return next((module for module in model.modules() if hasattr(type(module), "init_criterion")), None)


def _is_yolo(model: nn.Module) -> bool:
    return hasattr(type(model), "add_callback")


def _heads(criterion: Any) -> dict[str, Any]:
    """By path, the criterion of each head. The schedule that weighs two heads stays Ultralytics' own."""
    if hasattr(criterion, "one2many") and hasattr(criterion, "one2one"):
        return {"criterion.one2many": criterion.one2many, "criterion.one2one": criterion.one2one}
    return {"criterion": criterion}


def _hook_of(head: Any) -> Hook | None:
    hook = getattr(head, "loss", None)
    return hook if isinstance(hook, Hook) else None


def _hook(criterion: Any) -> dict[str, str | None]:
    """Hook each head that passes the comparison. For the others, give the reason."""
    found = {}
    for path, head in _heads(criterion).items():
        hook = _hook_of(head) or Hook(head)
        found[path] = hook.why_left_alone()
        if found[path] is None:
            head.loss = hook
            head.__getstate__ = hook.state_without_hook
    return found


def _why_left_alone(head: Any) -> str | None:
    if hook := _hook_of(head):
        return hook.why_left_alone()
    return Hook(head).reason or "it has not been accelerated"


def _on_train_start(trainer: Any) -> None:
    for path, reason in accelerate(trainer.model).items():
        if reason:
            warnings.warn(f"tridet leaves Ultralytics' {path} alone: {reason}", stacklevel=1)


def _forecast(yolo: Any) -> dict[str, str | None]:
    """What the next training would do, tried on a criterion that is then dropped."""
    if yolo.task != "detect":
        return {"criterion": f"the model's task is {yolo.task}, not detect"}
    return _try_new_criterion(find_network(yolo))


def _try_new_criterion(network: Any) -> dict[str, str | None]:
    trial = copy.copy(network)
    if not hasattr(trial, "nc"):  # a trainer would set it, and RT-DETR's criterion needs it
        trial.nc = getattr(network, "yaml", {}).get("nc")
    try:
        criterion = trial.init_criterion()
    except AttributeError as error:
        return {"criterion": f"it cannot be built yet, since `{error.name}` has not been set"}
    return _hook(criterion)


def accelerate(model: Any) -> dict[str, str | None]:
    """By path, None for each criterion that tridet takes over, or else the reason why it does not."""
    if _is_yolo(model):
        if _on_train_start not in model.callbacks[_EVENT]:
            model.add_callback(_EVENT, _on_train_start)
        return reasons(model)
    network = find_network(model)
    if getattr(network, "criterion", None) is None:
        with contextlib.suppress(AttributeError):  # `reasons` names the setting that is missing
            network.criterion = network.init_criterion()
    return reasons(model) if getattr(network, "criterion", None) is None else _hook(network.criterion)


def reasons(model: Any) -> dict[str, str | None]:
    """What `accelerate` gives, for the model as it is now. Nothing is changed."""
    network = find_network(model)
    criterion = getattr(network, "criterion", None)
    heads = _heads(criterion)
    if _is_yolo(model) and _on_train_start in model.callbacks[_EVENT] and not any(map(_hook_of, heads.values())):
        return _forecast(model)
    if criterion is None:
        return {path: reason or "it has not been accelerated" for path, reason in _try_new_criterion(network).items()}
    return {path: _why_left_alone(head) for path, head in heads.items()}


def restore(model: Any) -> None:
    if _is_yolo(model) and _on_train_start in model.callbacks[_EVENT]:
        model.callbacks[_EVENT].remove(_on_train_start)
    for head in _heads(getattr(find_network(model), "criterion", None)).values():
        if _hook_of(head):
            for name in _HOOKED:
                delattr(head, name)
