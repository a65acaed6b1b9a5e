"""`accelerate` and `restore`: moving a torchvision or Ultralytics detector onto tridet's kernels and back, in place."""

from __future__ import annotations

import logging
import warnings
from typing import NamedTuple, TypeVar

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from tridet import ops
from tridet.fusion import fuse
from tridet.fusion.coverage import Coverage, coverage, fused_weights
from tridet.fusion.swap import Swapped, has_own_methods, is_foreign, swap, unswap_all
from tridet.patch.torchvision.anchors import FastAnchorGenerator
from tridet.patch.torchvision.dense import FastFCOS, FastRetinaNet
from tridet.patch.torchvision.rcnn import DETECTORS
from tridet.patch.torchvision.roi_heads import FastMultiScaleRoIAlign, FastRoIHeads
from tridet.patch.torchvision.rpn import FastRegionProposalNetwork
from tridet.patch.torchvision.transform import FastTransform
from tridet.patch.ultralytics import criterion as yolo

__all__ = ["Coverage", "Report", "accelerate", "report", "restore"]

Model = TypeVar("Model", bound=nn.Module)
_FAMILIES = (FCOS, RetinaNet, GeneralizedRCNN)
_PARTS = (FastTransform, FastAnchorGenerator, FastRegionProposalNetwork, FastRoIHeads, FastMultiScaleRoIAlign)
_FAST = {fast.__bases__[1]: fast for fast in (*DETECTORS, FastFCOS, FastRetinaNet, *_PARTS)}
_NAMES = ("transform", "anchor_generator", "rpn", "roi_heads", "box_roi_pool")
_FUSED_LAYERS = ("backbone", "head", "rpn.head")


class Report(NamedTuple):
    """The parts of a model, by their paths. A backbone or a head is accelerated only if all its convolutions are."""

    accelerated: list[str]
    left_alone: dict[str, str]  # with the reason
    convolutions: dict[str, Coverage]  # for backbones and heads: `fused` of `total`, and the `reasons` for the rest

    def add(self, path: str, reason: str | None) -> None:
        if reason is None:
            self.accelerated.append(path)
        else:
            self.left_alone[path] = reason

    def add_convolutions(self, path: str, counts: Coverage) -> None:
        self.convolutions[path] = counts
        causes = "; ".join(f"{count} are not, because of {cause}" for cause, count in counts.reasons.items())
        self.add(path, f"{counts.fused} of {counts.total} convolutions are fused ({causes})" if causes else None)

    def __str__(self) -> str:
        totals = {path: f" (all {counts.total} convolutions)" for path, counts in self.convolutions.items()}
        accelerated = ", ".join(path + totals.get(path, "") for path in self.accelerated)
        reasons = ". ".join(f"{path}: {reason}" for path, reason in self.left_alone.items())
        return f"Accelerated: {accelerated or 'nothing'}." + (reasons and f" Left alone: {reasons}.")


def _detectors(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    return [(path, module) for path, module in model.named_modules(prefix="model") if isinstance(module, _FAMILIES)]


def _is_ultralytics(model: nn.Module) -> bool:
    return not _detectors(model) and yolo.find_network(model) is not None


def _report_of(reasons: dict[str, str | None]) -> Report:
    found = Report([], {}, {})
    for path, reason in reasons.items():
        found.add(path, reason)
    return found


def _announce(outcome: Report) -> None:
    logging.getLogger("tridet").info("%s", outcome)
    if outcome.left_alone.keys() - outcome.convolutions.keys():  # standard models have unfused convolutions too
        warnings.warn(f"tridet.accelerate: {outcome}", stacklevel=3)


def report(model: nn.Module) -> Report:
    """Which parts of `model` would run on tridet if it were called now."""
    if _is_ultralytics(model):
        return _report_of(yolo.reasons(model))
    found = Report([], {}, {})
    for root, detector in _detectors(model):
        fused = fused_weights(detector)
        for path, module in detector.named_modules(prefix=root):
            parent, _, name = path.rpartition(".")
            if isinstance(module, ops.MultiScaleRoIAlign):
                found.add(path, None)
            elif isinstance(module, Swapped) and isinstance(module, tuple(_FAST)):
                found.add(path, module.why_left_alone())
            elif isinstance(module, tuple(_FAST)) or name in _NAMES:
                untouched = type(module) in _FAST and not has_own_methods(module)
                found.add(
                    path, "it has not been accelerated" if untouched else "it is custom, or has a replaced method"
                )
            elif path.removeprefix(f"{root}.") in _FUSED_LAYERS or parent == f"{root}.roi_heads":
                _add_layers(found, path, module, fused, detector)
    return found


def _add_layers(outcome: Report, path: str, part: nn.Module, fused: set[int], detector: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    cause = None
    if not any(isinstance(module, Swapped) for module in detector.modules()):
        cause = "a model that has not been accelerated"
    elif parent.endswith(".roi_heads"):
        cause = "RoI heads, whose layers tridet never fuses"
    elif name == "head" and parent in outcome.left_alone:
        cause = f"{parent}, which is left alone"
    counts = coverage(part, fused, cause)
    if name == "backbone" and is_foreign(part) and not counts.fused:
        outcome.add(path, "it is custom")
    elif counts.total:
        outcome.add_convolutions(path, counts)


def accelerate(model: Model) -> Model:
    """Move a torchvision FCOS, RetinaNet, Faster, Mask or Keypoint R-CNN onto tridet's kernels, in place.

    Parameters, state-dict keys, losses and outputs stay as they are. A part that was subclassed or replaced is left
    alone, with a warning that lists what was and was not accelerated. `model` may be a wrapper, such as DDP.

    Of an Ultralytics `YOLO`, the detection loss is moved, unless it differs from tridet's: see docs/ultralytics.md.
    """
    if _is_ultralytics(model):
        _announce(_report_of(yolo.accelerate(model)))
        return model
    detectors = _detectors(model)
    if not detectors:
        raise ValueError(
            f"{type(model).__name__} has nothing to accelerate: it neither is nor holds one of torchvision's FCOS, "
            "RetinaNet, Faster R-CNN, Mask R-CNN or Keypoint R-CNN, or an Ultralytics YOLO"
        )
    for _, detector in detectors:
        for module in detector.modules():
            if type(module) in _FAST:
                swap(module, _FAST[type(module)])
            if isinstance(module, FastAnchorGenerator):
                module.cells()  # read now, so that no step has to
        for name in ("backbone", "head"):
            if isinstance(part := getattr(detector, name, None), nn.Module):
                fuse(part)
    outcome = report(model)
    if not outcome.accelerated and not any(counts.fused for counts in outcome.convolutions.values()):
        restore(model)
        raise ValueError(f"{type(model).__name__} has nothing to accelerate. {outcome}")
    _announce(outcome)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place."""
    if _is_ultralytics(model):
        yolo.restore(model)
    for _, detector in _detectors(model):
        unswap_all(detector)
    return model
