"""`accelerate` and `restore`: moving another library's detector onto tridet's kernels and back, in place.

This module only chooses the library. Each one's package has `recognises`, `accelerate`, `report` and `restore`.
"""

from __future__ import annotations

from types import ModuleType
from typing import TypeVar

from torch import nn

from tridet.fusion.coverage import Coverage
from tridet.patch import torchvision, transformers, ultralytics
from tridet.patch.reporting import Replays, Report, announce

__all__ = ["Coverage", "Replays", "Report", "accelerate", "report", "restore"]

Model = TypeVar("Model", bound=nn.Module)


def _library_of(model: nn.Module) -> ModuleType | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    libraries = torchvision, transformers, ultralytics
    return next((library for library in libraries if library.recognises(model)), None)


def accelerate(model: Model, capture: bool = False) -> Model:
    """Move a torchvision FCOS, RetinaNet, Faster, Mask or Keypoint R-CNN onto tridet's kernels, in place.

    Parameters, state-dict keys, losses and outputs stay as they are. A part that was subclassed or replaced is left
    alone, with a warning that lists what was and was not accelerated. `model` may be a wrapper, such as DDP.

    It also takes an Ultralytics `YOLO` (see docs/ultralytics.md), and transformers' DETR, RT-DETR, D-FINE and their kin
    (see docs/transformers.md).

    Args:
        capture: Replay the forward and backward passes as CUDA graphs, once a padded shape recurs. A call that a graph
            cannot serve runs eagerly, and `report` says why. This has not yet run on a GPU.
    """
    library = _library_of(model)
    if library is None:
        raise ValueError(
            f"{type(model).__name__} has nothing to accelerate: it neither is nor holds one of torchvision's FCOS, "
            "RetinaNet, Faster R-CNN, Mask R-CNN or Keypoint R-CNN, an Ultralytics YOLO, or one of "
            "transformers' detectors"
        )
    announce(library.accelerate(model, capture))
    return model


def report(model: nn.Module) -> Report:
    """Which parts of `model` would run on tridet if it were called now."""
    library = _library_of(model)
    return library.report(model) if library else Report([], {}, {})


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place."""
    if library := _library_of(model):
        library.restore(model)
    return model
