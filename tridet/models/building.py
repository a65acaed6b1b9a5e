"""From a name or a config to a model."""

from __future__ import annotations

from typing import Any

from tridet.models.config import FasterRCNNConfig, FCOSModelConfig, ModelConfig, Pretrained, configure
from tridet.models.detector import Detector
from tridet.models.faster_rcnn import FasterRCNN
from tridet.models.fcos import FCOS
from tridet.models.pretrained import load_backbone


def from_config(config: ModelConfig) -> Detector:
    """A model with random weights."""
    if isinstance(config, FCOSModelConfig):
        return FCOS(config)
    if isinstance(config, FasterRCNNConfig):
        return FasterRCNN(config)
    raise TypeError(f"expected an FCOSModelConfig or a FasterRCNNConfig, got {type(config).__name__}")


def build(
    name: str, num_classes: int, pretrained_backbone: Pretrained = False, preset: str | None = None, **overrides: Any
) -> Detector:
    """Make one of the detectors in `NAMES`.

    Args:
        num_classes: Labels run from 0 to `num_classes - 1`. Background is not counted.
        pretrained_backbone: True downloads ImageNet weights, and a path reads them. Either freezes batch norm, the
            stem and the first stage, unless `frozen_norm` and `frozen_stages` say otherwise.
        preset: For FCOS: "improved" (the default), "paper" or "torchvision".
        overrides: Fields of the model's config. A dict changes some fields of `fcos`, `rpn` or `roi`.
    """
    model = from_config(configure(name, num_classes, pretrained_backbone, preset, **overrides))
    if pretrained_backbone:
        load_backbone(model, pretrained_backbone)
    return model
