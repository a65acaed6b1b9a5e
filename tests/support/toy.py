"""Detectors that take milliseconds a step, on a backbone declared as any other is. None of this needs pydantic."""

from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from tridet import models
from tridet.models.backbones.catalog import BACKBONES, Backbone
from tridet.runtime.settings import merged, replaced

CHANNELS = (8, 16, 24, 32)


def _build(config, maps):
    norm = FrozenBatchNorm2d if config.frozen_norm else nn.BatchNorm2d
    stages = [
        Conv2dNormActivation(inputs, outputs, 5 if inputs == 3 else 3, 4 if inputs == 3 else 2, norm_layer=norm)
        for inputs, outputs in zip((3, *CHANNELS), CHANNELS)
    ]
    return IntermediateLayerGetter(nn.Sequential(*stages), {str(index): str(level) for level, index in enumerate(maps)})


BACKBONES["toy"] = Backbone(build=_build, strides=(4, 8, 16, 32), channels=CHANNELS, weights="")

# GroupNorm has 32 groups, and with one channel in each the bias before it has no gradient.
OPTIONS = {
    "fcos_tiny": {"backbone": "toy", "fpn_channels": 64, "tower_depth": 1},
    "faster_rcnn_tiny": {
        "backbone": "toy",
        "fpn_channels": 16,
        "rpn": {"train_pre_nms": 50, "train_post_nms": 24, "test_pre_nms": 50, "test_post_nms": 24},
        "roi": {"samples": 32, "width": 32, "output_size": 3},
    },
}


def build(name, classes, preset=None, **options):
    """`models.build`, with options that are not checked."""
    return models.from_config(replaced(models.configure(name, classes, preset=preset), options))


def model(name="fcos_tiny", classes=4, preset=None, **options):
    return build(name, classes, preset, **merged(OPTIONS[name], options))


def settings(name="fcos_tiny", **options):
    """For a training run."""
    return {"model": name, "backbone": "random", "model_options": merged(OPTIONS[name], options)}
