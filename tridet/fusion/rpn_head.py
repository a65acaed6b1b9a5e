"""Running torchvision's `RPNHead` so that its backward pass visits the sampled anchors alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import Conv2dNormActivation

from tridet import ops
from tridet.fusion.cache import read_cached
from tridet.fusion.heads import Head, Predictor
from tridet.fusion.swap import can_bypass
from tridet.ops.layout import same_dtype


def _is_square(conv: nn.Conv2d, size: int) -> bool:
    """Whether it is a plain convolution with a bias, of this size, that keeps a map's."""
    if not can_bypass(conv, nn.Conv2d) or conv.bias is None:
        return False
    geometry = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups, conv.padding_mode
    return geometry == ((size, size), (size // 2, size // 2), (1, 1), (1, 1), 1, "zeros")


def _is_stock_block(block: Conv2dNormActivation) -> bool:
    if not can_bypass(block, Conv2dNormActivation) or len(block) != 2:
        return False
    return _is_square(block[0], 3) and can_bypass(block[1], nn.ReLU)


def read_rpn_head(head: RPNHead) -> Head | None:
    """None unless it is as torchvision builds it."""
    stock = (
        can_bypass(head, RPNHead)
        and can_bypass(head.conv, nn.Sequential)
        and all(_is_stock_block(block) for block in head.conv)
        and _is_square(head.cls_logits, 1)
        and _is_square(head.bbox_pred, 1)
    )
    return Head([head.conv], [Predictor(0, [head.cls_logits]), Predictor(0, [head.bbox_pred])]) if stock else None


class RPNOutputs:
    """A head's outputs on `features`: `everywhere()` for proposals, and `at(cells)` for the loss.

    Only `samples` anchors of an image carry loss. So the whole maps are computed without gradients, and the head runs
    again, with them, on the patches that those anchors see. A head that the user changed or hooked is simply called.
    """

    def __init__(self, head: RPNHead, features: Sequence[Tensor], samples: int) -> None:
        self.head = head
        self.features = same_dtype(features)
        self.fused = read_cached(head, read_rpn_head) if type(head) is RPNHead else None
        self.patch_size = 2 * len(head.conv) + 1 if self.fused else 1
        cells = sum(level.shape[2] * level.shape[3] for level in features)
        self.sparse = self.fused is not None and samples * self.patch_size**2 <= 2 * cells
        self._maps: list[list[Tensor]] = []

    def everywhere(self) -> tuple[list[Tensor], list[Tensor]]:
        """Per-level objectness and deltas."""
        if not self._maps:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.sparse):
                self._maps = list((self.fused or self.head)(self.features))
        return self._maps[0], self._maps[1]

    def at(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Objectness and deltas at [B, S] cells, as rows."""
        if not self.sparse:
            objectness, deltas = (ops.gather_patches(maps, cells)[0].flatten(1) for maps in self.everywhere())
            return objectness, deltas
        x, on_map = ops.gather_patches(self.features, cells, self.patch_size)
        for block in self.head.conv:
            weight, bias = block[0].weight, block[0].bias
            if x.shape[1] == 3:
                x = F.linear(x.flatten(1), weight.permute(0, 2, 3, 1).flatten(1), bias).relu()
            else:  # the next convolution pads with zeros, not with this one's output beyond the map
                on_map = on_map[:, 1:-1, 1:-1]
                x = F.conv2d(x.permute(0, 3, 1, 2), weight, bias).permute(0, 2, 3, 1).relu() * on_map[..., None]
        objectness, deltas = (
            F.linear(x.flatten(1), conv.weight.flatten(1), conv.bias)
            for conv in (self.head.cls_logits, self.head.bbox_pred)
        )
        return objectness, deltas
