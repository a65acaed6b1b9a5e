"""torchvision's backbones and pyramids, under its attribute names."""

from __future__ import annotations

from functools import partial

import torchvision
from torch import nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.vgg import cfgs, make_layers
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from tridet.models.config import FCOSModelConfig, ModelConfig

_VGG_STAGE_ENDS = (0, 5, 10, 17, 24, 30)


def _vgg16(config: ModelConfig) -> nn.Module:
    """Up to the last convolution's ReLU: stride 16."""
    features = make_layers(cfgs["D"][:-1])
    for layer in features:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    features[: _VGG_STAGE_ENDS[config.frozen_stages]].requires_grad_(False)
    features.out_channels = 512
    return features


def _resnet_fpn(config: ModelConfig) -> nn.Module:
    norm = partial(FrozenBatchNorm2d if config.frozen_norm else nn.BatchNorm2d, eps=config.norm_eps)
    # Blocks that start as the identity train faster from scratch.
    resnet = torchvision.models.get_model(config.backbone, norm_layer=norm, zero_init_residual=True)
    stages = nn.ModuleList([resnet.conv1, resnet.bn1]), resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4
    for stage in stages[: config.frozen_stages]:
        stage.requires_grad_(False)
    used = [stage for stage in (1, 2, 3, 4) if 2 ** (stage + 1) >= config.strides[0]]
    channels = [resnet.inplanes >> (4 - stage) for stage in used]
    names = {f"layer{stage}": str(index) for index, stage in enumerate(used)}
    backbone = BackboneWithFPN(resnet, names, channels, config.fpn_channels)
    if isinstance(config, FCOSModelConfig) and config.single_level:
        backbone.fpn.extra_blocks = None
        for index in range(1, len(used)):  # the coarser levels only feed the top-down path
            backbone.fpn.layer_blocks[index] = nn.Identity()
    elif isinstance(config, FCOSModelConfig):
        from_p5 = config.fcos.p6_from == "P5"
        backbone.fpn.extra_blocks = LastLevelP6P7(config.fpn_channels if from_p5 else channels[-1], config.fpn_channels)
        backbone.fpn.extra_blocks.use_P5 = from_p5
    return backbone


def make_backbone(config: ModelConfig) -> nn.Module:
    """A module with random weights and an `out_channels`, as torchvision's detectors take."""
    return _vgg16(config) if config.backbone == "vgg16" else _resnet_fpn(config)
