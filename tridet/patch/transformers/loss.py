"""Standing in for a model's `loss_function`, for as long as that agrees with tridet's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tridet.patch.agreement import Declined, agree, cpu_trial_mode, declining_errors, trial_mode, with_gradients
from tridet.patch.made_up import MadeUp
from tridet.patch.reporting import warn_left_alone
from tridet.patch.transformers.attention import RELEASE
from tridet.patch.transformers.detr_loss import DeformableDetrLoss, DetrLoss, RfDetrLoss
from tridet.patch.transformers.rt_detr_loss import DFineLoss, RTDetrLoss
from tridet.patch.transformers.sets import Arguments, Config, Labels, Losses
from tridet.runtime.nested import tensors_in

Fused = DetrLoss | RTDetrLoss
_BY_NAME: dict[str, type[Fused]] = {
    "ForObjectDetectionLoss": DetrLoss,
    "DeformableDetrForObjectDetectionLoss": DeformableDetrLoss,
    "LwDetrForObjectDetectionLoss": RfDetrLoss,
    "RTDetrForObjectDetectionLoss": RTDetrLoss,
    "DFineForObjectDetectionLoss": DFineLoss,
}


class LossFunction:
    """It compares the two losses before its first use, and again whenever a setting or the number of ranks changes.

    It is not a module, since transformers would then pass over it.
    """

    def __init__(self, stock: Callable[..., Losses]) -> None:
        """Raises `Declined` for a function that is not one of transformers' known losses."""
        name = getattr(stock, "__name__", type(stock).__name__)
        if name not in _BY_NAME or not getattr(stock, "__globals__", {}).get("__name__", "").startswith(
            "transformers."
        ):
            raise Declined(f"it is {name}, which is not one of transformers' losses that tridet has")
        self.stock = stock
        self.kind = _BY_NAME[name]
        self.compared: list[object] | None = None
        self.fused: Fused | None = None
        self.reason: str | None = None

    def why_left_alone(self, config: Config) -> str | None:
        if not self._communicates():
            self._compare_if_changed(config, torch.device("cpu"))
        return self.reason

    def _communicates(self) -> bool:
        """Whether the stock loss may add up its boxes over a process group, which it does even for one rank.

        The comparison then waits for the next call, when all ranks take part and the group's device is known.
        """
        in_group = dist.is_available() and dist.is_initialized()
        return self.kind.shares_count and (in_group or self.kind.ranks() > 1)

    def __call__(
        self, logits: Tensor, labels: Labels, device: Any, pred_boxes: Tensor, config: Config, *rest: Any, **named: Any
    ) -> Losses:
        # Addresses, caches and comparisons are no work for the compiler, and the stock loss breaks its graph too.
        choose_and_call = torch.compiler.disable(self._call) if torch.compiler.is_compiling() else self._call
        return choose_and_call(logits, labels, device, pred_boxes, config, *rest, **named)

    def _call(
        self, logits: Tensor, labels: Labels, device: Any, pred_boxes: Tensor, config: Config, *rest: Any, **named: Any
    ) -> Losses:
        if self._compare_if_changed(config, logits.device if self._communicates() else torch.device("cpu")):
            warn_left_alone("transformers' loss", self.reason)
        return (self.fused or self.stock)(logits, labels, device, pred_boxes, config, *rest, **named)

    def _compare_if_changed(self, config: Config, device: torch.device) -> bool:
        state = [self.kind.ranks(), *[getattr(config, name, None) for name in self.kind.settings]]
        if state == self.compared:
            return False
        self.fused = self.reason = None
        try:
            self.fused = self._agreeing_loss(config, device)
        except Declined as declined:
            self.reason = str(declined)
        self.compared = state
        return True

    def _agreeing_loss(self, config: Config, device: torch.device) -> Fused:
        with cpu_trial_mode() if device.type == "cpu" else trial_mode(device):
            with declining_errors(RELEASE):
                fused = self.kind(config)
                calls = [call | {"config": config} for call in fused.made_up_calls(config, MadeUp(device))]
                expected = [_results(self.stock, call, device) for call in calls]
            if not agree([_results(fused, call, device) for call in calls], expected):
                raise Declined("its losses or their gradients differ from tridet's on a made-up batch")
        return fused


def _results(loss: Callable[..., Losses], arguments: Arguments, device: torch.device) -> object:
    total, named, auxiliary = loss(**arguments, device=device)
    inputs = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad and tensor.is_leaf]
    # As one tensor, so that a loss of 0 has the slack of the others. The keys' order is compared too.
    return with_gradients((total, list(named), torch.stack(list(named.values())), auxiliary), total, inputs)
