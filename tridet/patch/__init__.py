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
from tridet.fusion.swap import Swapped, has_own_methods, is_foreign, swap, unswap_all
from tridet.patch.torchvision.anchors import FastAnchorGenerator
from tridet.patch.torchvision.dense import FastFCOS, FastRetinaNet
from tridet.patch.torchvision.rcnn import DETECTORS
from tridet.patch.torchvision.roi_heads import FastMultiScaleRoIAlign, FastRoIHeads
from tridet.patch.torchvision.rpn import FastRegionProposalNetwork
from tridet.patch.torchvision.transform import FastTransform
from tridet.patch.ultralytics import criterion as yolo

__all__ = ["Report", "accelerate", "report", "restore"]

Model = TypeVar("Model", bound=nn.Module)
_FAMILIES = (FCOS, RetinaNet, GeneralizedRCNN)
_PARTS = (FastTransform, FastAnchorGenerator, FastRegionProposalNetwork, FastRoIHeads, FastMultiScaleRoIAlign)
_FAST = {fast.__bases__[1]: fast for fast in (*DETECTORS, FastFCOS, FastRetinaNet, *_PARTS)}
_NAMES = ("transform", "anchor_generator", "rpn", "roi_heads", "box_roi_pool")


class Report(NamedTuple):
    """The parts of a model, by their paths."""

    accelerated: list[str]
    left_alone: dict[str, str]  # with the reason

    def add(self, path: str, reason: str | None) -> None:
        if reason is None:
            self.accelerated.append(path)
        else:
            self.left_alone[path] = reason

    def __str__(self) -> str:
        reasons = "; ".join(f"{path}: {reason}" for path, reason in self.left_alone.items())
        return f"Accelerated: {', '.join(self.accelerated) or 'nothing'}." + (reasons and f" Left alone: {reasons}.")


def _detectors(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    return [(path, module) for path, module in model.named_modules(prefix="model") if isinstance(module, _FAMILIES)]


def _is_ultralytics(model: nn.Module) -> bool:
    return not _detectors(model) and yolo.find_network(model) is not None


def _report_of(reasons: dict[str, str | None]) -> Report:
    found = Report([], {})
    for path, reason in reasons.items():
        found.add(path, reason)
    return found


def _announce(outcome: Report) -> None:
    logging.getLogger("tridet").info("%s", outcome)
    if outcome.left_alone:
        warnings.warn(f"tridet.accelerate: {outcome}", stacklevel=3)


def report(model: nn.Module) -> Report:
    """Which parts of `model` would run on tridet if it were called now."""
    if _is_ultralytics(model):
        return _report_of(yolo.reasons(model))
    found = Report([], {})
    for root, detector in _detectors(model):
        for path, module in detector.named_modules(prefix=root):
            if path == f"{root}.backbone":
                fused = any(isinstance(part, Swapped) for part in module.modules())
                reason = None if fused else "it is custom" if is_foreign(module) else "none of its layers is fused"
            elif type(module) in _FAST.values():
                reason = module.why_left_alone()
            elif isinstance(module, ops.MultiScaleRoIAlign):
                reason = None
            elif isinstance(module, tuple(_FAST)) or path.rpartition(".")[2] in _NAMES:
                untouched = type(module) in _FAST and not has_own_methods(module)
                reason = "it has not been accelerated" if untouched else "it is custom, or has a replaced method"
            else:
                continue
            found.add(path, reason)
    return found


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
    if not outcome.accelerated:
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
