"""Fused Triton kernels for FCOS and Faster R-CNN."""

import importlib
from typing import TYPE_CHECKING, Any

from tridet.version import __version__

__all__ = [
    "Assignment",
    "Batch",
    "Detections",
    "FlatTargets",
    "Targets",
    "__version__",
    "accelerate",
    "backend",
    "detect",
    "export",
    "load",
    "models",
    "ops",
    "restore",
    "save",
    "train",
]

# Each name is imported at its first use, so the ops do not pay for the trainer, nor `tridet --help` for PyTorch.
_PACKAGES = ("data", "evaluation", "models", "ops", "patch", "training")
_HOMES = {
    "Assignment": "core.structures",
    "Batch": "core.structures",
    "Detections": "core.structures",
    "FlatTargets": "core.structures",
    "Targets": "core.structures",
    "accelerate": "patch",
    "restore": "patch",
    "backend": "runtime.backend",
    "detect": "inference",
    "export": "exporting",
    "load": "models",
    "save": "models",
    "train": "training",
}

if TYPE_CHECKING:
    from tridet import models, ops
    from tridet.core.structures import Assignment, Batch, Detections, FlatTargets, Targets
    from tridet.exporting import export
    from tridet.inference import detect
    from tridet.models import load, save
    from tridet.patch import accelerate, restore
    from tridet.runtime.backend import backend
    from tridet.training import train
else:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
