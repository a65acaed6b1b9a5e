"""A backbone with its feature pyramid, under torchvision's attribute names."""

from __future__ import annotations

from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from tridet.models.backbones.backbone import BuildOptions
from tridet.models.config import FCOSModelConfig, ModelConfig


class BackboneWithNeck(BackboneWithFPN):
    """The neck is apart from the body, since no pretraining sets it."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return self.fpn(self.neck(self.body(x), x))


def make_backbone(config: ModelConfig) -> nn.Module:
    """A module with random weights that gives a map of `config.channels` for each of `config.strides`."""
    maps = [index for index, stride in enumerate(config.body.strides) if stride >= config.strides[0]]
    body = config.body.build(BuildOptions(config.frozen_norm, config.norm_eps, config.frozen_stages), maps)
    if not config.body.has_pyramid:
        return body
    channels = [config.body.channels[index] for index in maps]
    kind = BackboneWithFPN if config.body.neck is None else BackboneWithNeck
    backbone = kind(nn.Sequential(), {}, channels, config.fpn_channels)
    backbone.body = body  # the constructor would take only a body that runs its children in order
    if config.body.neck is not None:
        backbone.neck = config.body.neck(maps)
    if isinstance(config, FCOSModelConfig) and config.single_level:
        backbone.fpn.extra_blocks = None
        for index in range(1, len(maps)):  # the coarser levels only feed the top-down path
            backbone.fpn.layer_blocks[index] = nn.Identity()
    elif isinstance(config, FCOSModelConfig):
        from_p5 = config.fcos.p6_from == "P5"
        backbone.fpn.extra_blocks = LastLevelP6P7(config.fpn_channels if from_p5 else channels[-1], config.fpn_channels)
        backbone.fpn.extra_blocks.use_P5 = from_p5
    return backbone
