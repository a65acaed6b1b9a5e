"""Whole detectors, on padded batches."""

from tridet.detection.roi_head import RoIConfig
from tridet.detection.rpn import RPNConfig
from tridet.models.building import build, from_config
from tridet.models.config import NAMES, FasterRCNNConfig, FCOSModelConfig, ModelConfig, config_from_dict, configure
from tridet.models.detector import Detector
from tridet.models.exchange import from_torchvision, to_torchvision
from tridet.models.faster_rcnn import FasterRCNN
from tridet.models.fcos import FCOS
from tridet.models.pretrained import load_backbone

__all__ = [
    "FCOS",
    "NAMES",
    "Detector",
    "FCOSModelConfig",
    "FasterRCNN",
    "FasterRCNNConfig",
    "ModelConfig",
    "RPNConfig",
    "RoIConfig",
    "build",
    "config_from_dict",
    "configure",
    "from_config",
    "from_torchvision",
    "load_backbone",
    "to_torchvision",
]
