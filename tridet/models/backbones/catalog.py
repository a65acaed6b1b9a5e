"""The backbones. Each declares its strides, channels and weights here, and nothing else knows it by name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torchvision
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.vgg import cfgs, make_layers
from torchvision.ops import FrozenBatchNorm2d

from tridet.models.backbones import timm_models
from tridet.models.backbones.backbone import Backbone, BuildOptions

_VGG_STAGE_ENDS = (0, 5, 10, 17, 24, 30)


def _build_resnet(name: str, options: BuildOptions, maps: Sequence[int]) -> nn.Module:
    norm = partial(FrozenBatchNorm2d if options.frozen_norm else nn.BatchNorm2d, eps=options.norm_eps)
    # Blocks that start as the identity train faster from scratch.
    resnet = torchvision.models.get_model(name, norm_layer=norm, zero_init_residual=True)
    stages = nn.ModuleList([resnet.conv1, resnet.bn1]), resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4
    for stage in stages[: options.frozen_stages]:
        stage.requires_grad_(False)
    return IntermediateLayerGetter(resnet, {f"layer{index + 1}": str(level) for level, index in enumerate(maps)})


def _build_vgg16(options: BuildOptions, maps: Sequence[int]) -> nn.Module:
    """Up to the last convolution's ReLU."""
    features = make_layers(cfgs["D"][:-1])
    for layer in features:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    features[: _VGG_STAGE_ENDS[options.frozen_stages]].requires_grad_(False)
    return features


def _resnet(name: str, channels: tuple[int, ...]) -> Backbone:
    weights = f"timm/{name}.tv_in1k"  # torchvision's weights, as safetensors
    return Backbone(build=partial(_build_resnet, name), strides=(4, 8, 16, 32), channels=channels, weights=weights)


BACKBONES = {
    **{name: _resnet(name, (64, 128, 256, 512)) for name in ("resnet18", "resnet34")},
    **{name: _resnet(name, (256, 512, 1024, 2048)) for name in ("resnet50", "resnet101", "resnext101_64x4d")},
    "vgg16": Backbone(
        build=_build_vgg16,
        strides=(16,),
        channels=(512,),
        weights="timm/vgg16.tv_in1k",
        classifier_key="features.{}".format,
        box_head_weights={"fc6": ("pre_logits.fc1", "classifier.0"), "fc7": ("pre_logits.fc2", "classifier.3")},
        smallest_side=16,  # pooling rounds down, and must leave a cell
    ),
    "dinov2_small": timm_models.plain_vit("vit_small_patch14_reg4_dinov2.lvd142m", width=384),
}
_from_timm: dict[str, Backbone] = {}  # not `functools.cache`, which torch.compile would look through


def is_backbone_name(name: str) -> bool:
    """Whether the name has the form of a backbone's. timm may still have no such model."""
    return name in BACKBONES or name.startswith(timm_models.PREFIX)


def named_architecture(value: str) -> str | None:
    """The value, if it is a backbone's name and not that of a weights file."""
    return value if is_backbone_name(value) and not Path(value).is_file() else None


def find_backbone(name: str) -> Backbone:
    """One of `BACKBONES`, or "timm/" and the name of one of timm's models."""
    if name in BACKBONES:
        return BACKBONES[name]
    if not isinstance(name, str) or not is_backbone_name(name):
        raise ValueError(f"backbone must be one of {', '.join(BACKBONES)}, or timm/NAME for timm's, got {name!r}")
    if name not in _from_timm:
        _from_timm[name] = timm_models.examine(name.removeprefix(timm_models.PREFIX))
    return _from_timm[name]
