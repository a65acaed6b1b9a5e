"""The backbones. Each declares its strides, channels and weights here, and nothing else knows it by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torchvision
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.vgg import cfgs, make_layers
from torchvision.ops import FrozenBatchNorm2d

from tridet.models.backbones import timm_models

if TYPE_CHECKING:
    from tridet.models.config import ModelConfig

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_VGG_STAGE_ENDS = (0, 5, 10, 17, 24, 30)


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """An image classifier without its head. One that gives several maps gets a feature pyramid on top."""

    # Takes a config and which of the maps are wanted. The module returns its one map, or a dict of those, finest first.
    build: Callable[[ModelConfig, Sequence[int]], nn.Module]
    strides: tuple[int, ...]  # of each map that it can give
    channels: tuple[int, ...]  # likewise
    # The Hugging Face repository of its ImageNet weights, or a function that fetches the classifier's state dict
    weights: str | Callable[[], Mapping[str, Tensor]]
    classifier_key: Callable[[str], str] = str  # from a key of the module's state dict to the classifier's
    # Layers of Faster R-CNN's box head that start from the classifier's, and the names that those may have
    box_head_weights: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    smallest_side: int = 1  # of an input
    # What its weights expect pixels in [0, 1] to be normalised by
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    takes_norm_eps: bool = True  # False if its norms have their own

    @property
    def has_pyramid(self) -> bool:
        return len(self.strides) > 1


def _build_resnet(config: ModelConfig, maps: Sequence[int]) -> nn.Module:
    norm = partial(FrozenBatchNorm2d if config.frozen_norm else nn.BatchNorm2d, eps=config.norm_eps)
    # Blocks that start as the identity train faster from scratch.
    resnet = torchvision.models.get_model(config.backbone, norm_layer=norm, zero_init_residual=True)
    stages = nn.ModuleList([resnet.conv1, resnet.bn1]), resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4
    for stage in stages[: config.frozen_stages]:
        stage.requires_grad_(False)
    return IntermediateLayerGetter(resnet, {f"layer{index + 1}": str(level) for level, index in enumerate(maps)})


def _build_vgg16(config: ModelConfig, maps: Sequence[int]) -> nn.Module:
    """Up to the last convolution's ReLU."""
    features = make_layers(cfgs["D"][:-1])
    for layer in features:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    features[: _VGG_STAGE_ENDS[config.frozen_stages]].requires_grad_(False)
    return features


_resnet = partial(Backbone, build=_build_resnet, strides=(4, 8, 16, 32))

# The `tv_in1k` repositories hold torchvision's weights, as safetensors.
BACKBONES = {
    "resnet18": _resnet(channels=(64, 128, 256, 512), weights="timm/resnet18.tv_in1k"),
    "resnet34": _resnet(channels=(64, 128, 256, 512), weights="timm/resnet34.tv_in1k"),
    "resnet50": _resnet(channels=(256, 512, 1024, 2048), weights="timm/resnet50.tv_in1k"),
    "resnet101": _resnet(channels=(256, 512, 1024, 2048), weights="timm/resnet101.tv_in1k"),
    "resnext101_64x4d": _resnet(channels=(256, 512, 1024, 2048), weights="timm/resnext101_64x4d.tv_in1k"),
    "vgg16": Backbone(
        build=_build_vgg16,
        strides=(16,),
        channels=(512,),
        weights="timm/vgg16.tv_in1k",
        classifier_key="features.{}".format,
        box_head_weights={"fc6": ("pre_logits.fc1", "classifier.0"), "fc7": ("pre_logits.fc2", "classifier.3")},
        smallest_side=16,  # pooling rounds down, and must leave a cell
    ),
}
_from_timm: dict[str, Backbone] = {}  # not `functools.cache`, which torch.compile would look through


def is_backbone_name(name: str) -> bool:
    """Whether it is spelled as one. timm may still have no such model."""
    return name in BACKBONES or name.startswith(timm_models.PREFIX)


def find_backbone(name: str) -> Backbone:
    """One of `BACKBONES`, or "timm/" and the name of one of timm's models."""
    if name in BACKBONES:
        return BACKBONES[name]
    if not isinstance(name, str) or not is_backbone_name(name):
        raise ValueError(f"backbone must be one of {', '.join(BACKBONES)}, or timm/NAME for timm's, got {name!r}")
    if name not in _from_timm:
        model = timm_models.examine(name.removeprefix(timm_models.PREFIX))
        _from_timm[name] = Backbone(
            build=model.build,
            strides=model.strides,
            channels=model.channels,
            weights=model.download,
            classifier_key=timm_models.classifier_key,
            smallest_side=model.smallest_side,
            mean=model.mean,
            std=model.std,
            takes_norm_eps=False,
        )
    return _from_timm[name]
