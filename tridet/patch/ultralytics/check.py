"""Ultralytics' rules change between releases, so a criterion is compared with tridet's loss before it is replaced."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from tridet.patch.agreement import (
    Declined,
    agree,
    decline_replaced_methods,
    declining_errors,
    trial_mode,
    with_gradients,
)
from tridet.patch.ultralytics.loss import Criterion, Losses, Predictions, Rule, candidate_rules, fused_loss

_GAINS = SimpleNamespace(box=7.0, cls=0.6, dfl=1.3)  # the user's own could be zero, and hide a difference
_IMAGES = 3
_SIZE = (12, 16)  # in cells of the finest level, before rounding up to those of the coarsest
# The image, then centre and size in those cells. The second image is empty. No edge lies on a location, where rounding
# would decide what is inside.
_BOXES = (
    (0, 6.1, 5.2, 7.3, 6.3),  # three that compete for locations
    (0, 7.2, 5.9, 6.1, 7.7),
    (0, 6.6, 6.3, 5.3, 4.9),
    (2, 2.55, 2.45, 1.8, 1.7),  # under the second stride
    (2, 7.1, 2.9, 0.9, 0.95),  # under the first
    (2, 12.2, 3.1, 1.3, 4.4),
    (2, 8.3, 9.1, 14.5, 4.3),
)


def agreeing_rule(criterion: Criterion) -> Rule:
    """The rule under which tridet gives this criterion's losses and gradients on a made-up batch."""
    trial = copy.copy(criterion)  # which has no hook
    _check_kind(trial)
    trial.hyp = _GAINS
    with trial_mode(trial.device):
        with declining_errors("Ultralytics 8.4"):
            rules = candidate_rules(trial)
            preds, batch = _made_up_batch(trial, rules[0].strides)
            expected = _results(trial.loss, preds, batch)
        for rule in rules:
            if agree(_results(functools.partial(fused_loss, trial, rule), preds, batch), expected):
                return rule
    raise Declined("its losses or their gradients differ from tridet's on a made-up batch")


def _check_kind(criterion: Criterion) -> None:
    """A subclass could differ in ways that one batch does not show, such as by a schedule."""
    if type(criterion).__name__ != "v8DetectionLoss":
        raise Declined(f"it is a {type(criterion).__name__}, not the plain detection loss")
    decline_replaced_methods(criterion)
    assigner = type(getattr(criterion, "assigner", None)).__name__
    if assigner != "TaskAlignedAssigner":
        raise Declined(f"its assigner is a {assigner}")
    if getattr(criterion, "class_weights", None) is not None:
        raise Declined("it has class weights")


def _made_up_batch(criterion: Criterion, strides: Sequence[int]) -> tuple[Predictions, dict[str, Tensor]]:
    """Predicted boxes are a few strides wide, so that they overlap even the small objects. No global seed moves."""
    device = criterion.device
    generator = torch.Generator().manual_seed(0)
    height, width = (-(-cells * strides[0] // strides[-1]) * strides[-1] for cells in _SIZE)
    maps = [torch.zeros(_IMAGES, 1, height // stride, width // stride, device=device) for stride in strides]
    locations = sum(level[0].numel() for level in maps)
    scores = torch.randn(_IMAGES, criterion.nc, locations, generator=generator) - 2
    noise = torch.rand(_IMAGES, 4, criterion.reg_max, locations, generator=generator)
    sides = 0.5 + 2 * noise if criterion.reg_max == 1 else 2 * noise - 0.5 * torch.arange(criterion.reg_max)[:, None]
    preds = {
        "scores": scores.to(device).requires_grad_(),
        "boxes": sides.flatten(1, 2).to(device).requires_grad_(),
        "feats": maps,
    }
    rows = torch.tensor(_BOXES)
    batch = {
        "batch_idx": rows[:, 0],
        "cls": (torch.arange(len(rows))[:, None] % criterion.nc).float(),
        "bboxes": rows[:, 1:] * strides[0] / torch.tensor([width, height, width, height]),
    }
    return preds, {name: value.to(device) for name, value in batch.items()}


def _results(loss: Callable[..., Losses], preds: Predictions, batch: dict[str, Tensor]) -> object:
    losses, logged = loss(preds, batch)
    return with_gradients((losses, logged), losses.sum(), (preds["scores"], preds["boxes"]))
