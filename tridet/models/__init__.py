"""Whole detectors: building, saving, loading and running them."""

import importlib
from typing import Any

from tridet.detection.roi_head import RoIConfig
from tridet.detection.rpn import RPNConfig
from tridet.models.building import DEFAULT_MODEL, NAMES, build, configure, from_config
from tridet.models.config import FasterRCNNConfig, FCOSModelConfig, ModelConfig, config_from_dict
from tridet.models.detector import Detector
from tridet.models.faster_rcnn import FasterRCNN
from tridet.models.fcos import FCOS
from tridet.models.presets import DenseHeadConfig
from tridet.models.pretrained import load_backbone
from tridet.models.weights.checkpoint import CheckpointError, save
from tridet.models.weights.exchange import from_torchvision, to_torchvision
from tridet.models.weights.starting_points import load

__all__ = [
    "DEFAULT_MODEL",
    "FCOS",
    "NAMES",
    "CheckpointError",
    "DenseHeadConfig",
    "Detector",
    "Evaluation",
    "FCOSModelConfig",
    "FasterRCNN",
    "FasterRCNNConfig",
    "InferenceStep",
    "ModelConfig",
    "RPNConfig",
    "RoIConfig",
    "build",
    "config_from_dict",
    "configure",
    "detect",
    "evaluate_model",
    "export",
    "from_config",
    "from_torchvision",
    "load",
    "load_backbone",
    "run_model",
    "save",
    "to_torchvision",
]

# These build on this package, so they are imported at their first use.
_RUNNERS = {
    "Evaluation": "tridet.inference",
    "InferenceStep": "tridet.inference",
    "detect": "tridet.inference",
    "evaluate_model": "tridet.inference",
    "export": "tridet.exporting",
    "run_model": "tridet.inference",
}


def __getattr__(name: str) -> Any:
    if name not in _RUNNERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_RUNNERS[name]), name)
