"""The named models, and the way from a name or a config to a detector."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tridet.detection.roi_head import RoIConfig
from tridet.detection.rpn import RPNConfig
from tridet.models.config import FasterRCNNConfig, FCOSModelConfig, ModelConfig
from tridet.models.detector import Detector
from tridet.models.faster_rcnn import FasterRCNN
from tridet.models.fcos import FCOS
from tridet.models.presets import preset_fields
from tridet.models.pretrained import Pretrained, load_backbone
from tridet.runtime.settings import checked

DEFAULT_MODEL = "fcos_dinov2"
DEFAULT_PRESET = "improved"

_TINY: dict[str, Any] = {"backbone": "resnet18", "fpn_channels": 64, "min_size": 240, "max_size": 320}
_VARIANTS = (
    FCOSModelConfig(name="fcos_tiny", num_classes=1, **_TINY),
    FCOSModelConfig(
        name="fcos_dinov2", num_classes=1, backbone="dinov2_small", fpn_channels=64, min_size=256, max_size=384
    ),
    FCOSModelConfig(name="fcos_resnet50", num_classes=1),
    FCOSModelConfig(name="fcos_resnet101", num_classes=1, backbone="resnet101"),
    FCOSModelConfig(name="fcos_resnext101_64x4d", num_classes=1, backbone="resnext101_64x4d"),
    FasterRCNNConfig(
        name="faster_rcnn_tiny",
        num_classes=1,
        **_TINY,
        rpn=RPNConfig(
            anchor_sizes=((16,), (32,), (64,), (128,), (256,)),
            locations="cell",
            train_pre_nms=500,
            train_post_nms=500,
            test_pre_nms=500,
            test_post_nms=500,
        ),
        roi=RoIConfig(width=256, samples=128, aligned=True),
    ),
    FasterRCNNConfig(name="faster_rcnn_resnet50", num_classes=1),
    FasterRCNNConfig(  # Ren et al., NeurIPS 2015
        name="faster_rcnn_vgg16",
        num_classes=1,
        backbone="vgg16",
        min_size=600,
        max_size=1000,
        size_multiple=1,
        rpn=RPNConfig(
            anchor_sizes=((128, 256, 512),),
            locations="cell",
            ignore_border=True,
            train_pre_nms=12000,
            test_pre_nms=6000,
            test_post_nms=300,
        ),
        roi=RoIConfig(pooling="pool", width=4096, dropout=0.5, samples=128, beta=1.0, nms_threshold=0.3),
    ),
)
NAMES = tuple(variant.name for variant in _VARIANTS)


def configure(
    name: str, num_classes: int, pretrained_backbone: Pretrained = False, preset: str | None = None, **overrides: Any
) -> ModelConfig:
    """The config that `build` would use for the same arguments."""
    if name not in NAMES:
        raise ValueError(f"there is no model {name!r}; choose from {', '.join(NAMES)}")
    config = replace(_VARIANTS[NAMES.index(name)], num_classes=num_classes)
    if pretrained_backbone:
        config = replace(config, frozen_norm=True, frozen_stages=2)
    if isinstance(config, FCOSModelConfig):
        config = replace(config, **preset_fields(preset or DEFAULT_PRESET))
    elif preset is not None:
        raise ValueError(f"presets such as {preset!r} are FCOS's; {name} has none")
    return config.with_options(checked(overrides, type(config)))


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
        pretrained_backbone: True downloads pretrained weights, and a path reads them. Either freezes batch norm, the
            stem and the first stage, unless `frozen_norm` and `frozen_stages` say otherwise.
        preset: For FCOS: "improved" (the default), "paper", "torchvision", "task_aligned", "atss" or "dynamic_k".
        overrides: Fields of the model's config. A dict changes some fields of `fcos`, `dense`, `rpn` or `roi`.
            `backbone="timm/NAME"` takes one of timm's models, with its own weights and normalisation.
    """
    model = from_config(configure(name, num_classes, pretrained_backbone, preset, **overrides))
    if pretrained_backbone:
        load_backbone(model, pretrained_backbone)
    return model
