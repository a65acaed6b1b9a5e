"""Ultralytics' rules change between releases, so a criterion is compared with tridet's loss before it is replaced."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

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
from tridet.patch.ultralytics.loss import GAINS, MASKS, POSES, Losses, Predictions, Rule, candidate_rules, fused_loss
from tridet.patch.ultralytics.release import RELEASE
from tridet.patch.ultralytics.targets import Criterion
from tridet.runtime.nested import map_tensors

_GAINS = SimpleNamespace(box=7.0, cls=0.6, dfl=1.3, pose=11.0, kobj=0.9)  # the user's could be 0, and hide a difference
_SIGMA = 0.3  # is added to the keypoints' own, under which random predictions would have no similarity and no gradient
_PROTOTYPES = 32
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
MadeUp = tuple[dict[str, Any], dict[str, Tensor]]  # predictions, and a batch


def agreeing_rule(criterion: Criterion) -> Rule:
    """The rule under which tridet gives this criterion's losses and gradients on a made-up batch."""
    trial = copy.copy(criterion)  # which has no hook
    _check_kind(trial)
    trial.hyp = _GAINS
    with trial_mode(trial.device):
        with declining_errors(RELEASE):
            rules = candidate_rules(trial)
            if type(trial).__name__ == POSES:
                trial.keypoint_loss = copy.copy(trial.keypoint_loss)
                trial.keypoint_loss.sigmas = trial.keypoint_loss.sigmas + _SIGMA
            batches = _made_up_batches(trial, rules[0].strides)
            expected = [_results(trial.loss, _beyond_tf32(preds), batch) for preds, batch in batches]
        for rule in rules:
            if agree([_results(functools.partial(fused_loss, trial, rule), *batch) for batch in batches], expected):
                return rule
    raise Declined("its losses or their gradients differ from tridet's on a made-up batch")


def _check_kind(criterion: Criterion) -> None:
    """A subclass could differ in ways that one batch does not show, such as by a schedule."""
    if type(criterion).__name__ not in GAINS:
        raise Declined(f"it is a {type(criterion).__name__}, not the plain loss for boxes, masks or poses")
    decline_replaced_methods(criterion)
    assigner = type(getattr(criterion, "assigner", None)).__name__
    if assigner != "TaskAlignedAssigner":
        raise Declined(f"its assigner is a {assigner}")
    if getattr(criterion, "class_weights", None) is not None:
        raise Declined("it has class weights")
    similarity = type(getattr(criterion, "keypoint_loss", None)).__name__
    if type(criterion).__name__ == POSES and similarity != "KeypointLoss":
        raise Declined(f"its keypoint loss is a {similarity}")


def _made_up_boxes(criterion: Criterion, strides: Sequence[int], generator: torch.Generator) -> MadeUp:
    """Predicted boxes are a few strides wide, so that they overlap even the small objects."""
    height, width = (-(-cells * strides[0] // strides[-1]) * strides[-1] for cells in _SIZE)
    maps = [torch.zeros(_IMAGES, 1, height // stride, width // stride) for stride in strides]
    locations = sum(level[0].numel() for level in maps)
    scores = torch.randn(_IMAGES, criterion.nc, locations, generator=generator) - 2
    noise = torch.rand(_IMAGES, 4, criterion.reg_max, locations, generator=generator)
    sides = 0.5 + 2 * noise if criterion.reg_max == 1 else 2 * noise - 0.5 * torch.arange(criterion.reg_max)[:, None]
    preds = {"scores": scores, "boxes": sides.flatten(1, 2), "feats": maps}
    rows = torch.tensor(_BOXES)
    batch = {
        "batch_idx": rows[:, 0],
        "cls": (torch.arange(len(rows))[:, None] % criterion.nc).float(),
        "bboxes": rows[:, 1:] * strides[0] / torch.tensor([width, height, width, height]),
    }
    return preds, batch


def _with_masks(criterion: Criterion, made_up: MadeUp, generator: torch.Generator, scale: int) -> MadeUp:
    """The masks have `scale` times the prototypes' size."""
    preds, batch = made_up
    height, width = preds["feats"][0].shape[2:]
    outputs = {
        "mask_coefficient": 0.3 * torch.randn(_IMAGES, _PROTOTYPES, preds["scores"].shape[2], generator=generator),
        "proto": torch.randn(_IMAGES, _PROTOTYPES, 2 * height, 2 * width, generator=generator),
    }
    count, values = (_IMAGES, 5) if criterion.overlap else (len(_BOXES), 2)
    masks = torch.randint(values, (count, 2 * height * scale, 2 * width * scale), generator=generator)
    return preds | outputs, batch | {"masks": masks.float()}


def _with_keypoints(criterion: Criterion, made_up: MadeUp, generator: torch.Generator) -> MadeUp:
    """About a third of the keypoints are hidden, and all those of the first box."""
    preds, batch = made_up
    count, values = criterion.kpt_shape
    outputs = torch.randn(_IMAGES, count * values, preds["scores"].shape[2], generator=generator)
    centres, sizes = batch["bboxes"][:, None].chunk(2, 2)
    points = centres + sizes * (torch.rand(len(_BOXES), count, 2, generator=generator) - 0.5)
    visibility = torch.randint(3, (len(_BOXES), count, 1), generator=generator)
    visibility[0] = 0
    return preds | {"kpts": outputs}, batch | {"keypoints": torch.cat([points, visibility], 2)}


def _made_up_batches(criterion: Criterion, strides: Sequence[int]) -> list[MadeUp]:
    generator = torch.Generator().manual_seed(0)  # so that no global seed moves
    batches = [_made_up_boxes(criterion, strides, generator)]
    if type(criterion).__name__ == MASKS:
        batches = [_with_masks(criterion, batches[0], generator, scale) for scale in (1, 2)]
    if type(criterion).__name__ == POSES:
        batches = [_with_keypoints(criterion, batches[0], generator)]
    return map_tensors(lambda tensor: tensor.to(criterion.device), batches)


def _beyond_tf32(preds: Predictions) -> Predictions:
    """The masks' factors in float64. If the user allows TF32, their product would be too coarse to compare."""
    if "proto" not in preds or preds["proto"].is_mps:  # which has neither
        return preds
    return {**preds, **{name: preds[name].double() for name in ("mask_coefficient", "proto")}}


def _results(loss: Callable[..., Losses], preds: Predictions, batch: dict[str, Tensor]) -> object:
    leaves = {name: value.detach().requires_grad_() for name, value in preds.items() if name != "feats"}
    losses, logged = loss({**preds, **leaves}, batch)
    return with_gradients((losses, logged), losses.sum(), list(leaves.values()))
