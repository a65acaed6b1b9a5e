"""From a vision transformer's one map to maps at strides 4 to 32."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

STRIDES = (4, 8, 16, 32)
CHANNELS = (32, 64, 192, 96)
_GROUPS = 8


class ViTNeck(nn.Module):
    """A token also describes the parts of its patch, so the finer maps are unfolded from it and not interpolated.

    A small convolutional stem adds the edges that place a box.
    """

    def __init__(self, inputs: int, finest_stride: int) -> None:
        super().__init__()
        at_4, at_8, at_16, at_32 = CHANNELS
        self.mix = _layer(inputs, at_16, kernel=1)
        self.residual = nn.Sequential(_layer(at_16, at_16 // 2), _layer(at_16 // 2, at_16))
        self.down = _layer(at_16, at_32, stride=2)
        self.unfold = nn.Conv2d(at_16, 4 * at_8, kernel_size=1)
        self.stem = nn.Sequential(nn.Conv2d(3, at_4, kernel_size=4, stride=4), nn.ReLU())
        self.stem_down = _layer(at_4, at_8, stride=2)
        self.merge = _layer(at_8, at_8)
        self.first = STRIDES.index(finest_stride)
        if finest_stride > 8:  # DistributedDataParallel would wait for the gradient of a layer that feeds no map
            for layer in (self.unfold, self.stem, self.stem_down, self.merge):
                layer.requires_grad_(False)

    def forward(self, tokens: Tensor, images: Tensor) -> dict[str, Tensor]:
        at_16 = self.mix(tokens)
        at_16 = at_16 + self.residual(at_16)
        at_4 = self.stem(images)
        # A sum takes its first operand's layout, and a pixel shuffle need not keep channels last.
        at_8 = self.merge(self.stem_down(at_4) + F.pixel_shuffle(self.unfold(at_16), 2))
        maps = [at_4, at_8, at_16, self.down(at_16)]
        return {str(level): values for level, values in enumerate(maps[self.first :])}


def _layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(_GROUPS, outputs), nn.ReLU())
