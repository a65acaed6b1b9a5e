"""Standing in for one criterion's `loss`, for as long as it agrees with tridet's."""

from __future__ import annotations

import operator
from typing import Any

from torch import nn

from tridet.patch.agreement import Declined
from tridet.patch.reporting import warn_left_alone
from tridet.patch.ultralytics.check import agreeing_rule
from tridet.patch.ultralytics.loss import Losses, Predictions, Rule, fused_loss, why_unfit
from tridet.patch.ultralytics.targets import Batch, Criterion

_HOLDERS = ("assigner", "bbox_loss", "bce", "keypoint_loss", "bce_pose")


class Hook:
    """It compares the two losses when it is made, and again whenever a part or a setting is replaced."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion
        self.has_served = False  # only a call shows whether the head's outputs suit tridet's loss
        self.compare()

    def install(self) -> None:
        self.criterion.loss = self
        self.criterion.__getstate__ = self.state_without_hook  # so that a copy or a pickle holds no trace of tridet

    def remove(self) -> None:
        del self.criterion.loss, self.criterion.__getstate__

    def state_without_hook(self) -> dict[str, object]:
        return {name: value for name, value in vars(self.criterion).items() if name not in ("loss", "__getstate__")}

    def compare(self) -> None:
        self.rule: Rule | None = None
        self.reason: str | None = None
        try:
            self.rule = agreeing_rule(self.criterion)
        except Declined as declined:
            self.reason = str(declined)
        self.compared = self.parts()

    def parts(self) -> list[object]:
        """The criterion's attributes, and those of its assigner and of its losses."""
        state = self.state_without_hook()
        holders = [state[name] for name in _HOLDERS if name in state]
        holders += [child for holder in holders if isinstance(holder, nn.Module) for child in holder.children()]
        return [*state.values(), *[value for holder in holders for value in getattr(holder, "__dict__", {}).values()]]

    def why_left_alone(self) -> str | None:
        parts = self.parts()
        if len(parts) != len(self.compared) or not all(map(operator.is_, parts, self.compared)):
            self.compare()
            warn_left_alone("Ultralytics' loss", self.reason)
        return self.reason

    def __call__(self, preds: Predictions, batch: Batch) -> Losses:
        if self.rule is not None and warn_left_alone("Ultralytics' loss", reason := why_unfit(preds)):
            self.rule, self.reason = None, reason
        if self.why_left_alone() or self.rule is None:
            losses = type(self.criterion).loss(self.criterion, preds, batch)
            self.compared = self.parts()  # their assigner notes each batch's sizes, which are not settings
            return losses
        self.has_served = True
        return fused_loss(self.criterion, self.rule, preds, batch)


def hook_of(criterion: Criterion) -> Hook | None:
    hook = getattr(criterion, "loss", None)
    return hook if isinstance(hook, Hook) else None


def heads_of(network: Any) -> dict[str, Criterion]:
    """By path, the criterion of each head, if it has been built. The schedule that weighs two stays Ultralytics'."""
    criterion = getattr(network, "criterion", None)
    if hasattr(criterion, "one2many") and hasattr(criterion, "one2one"):
        return {"criterion.one2many": network.criterion.one2many, "criterion.one2one": network.criterion.one2one}
    return {} if criterion is None else {"criterion": criterion}
