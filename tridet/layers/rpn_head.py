"""Running torchvision's `RPNHead` so that its backward pass visits the sampled anchors alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import Conv2dNormActivation

from tridet import ops
from tridet.layers.predictors import is_plain_conv, run_side_by_side
from tridet.layers.sequence import FusedSequential, run_levels
from tridet.layers.swap import can_bypass
from tridet.ops.layout import same_dtype


def _is_square(conv: nn.Module, size: int) -> bool:
    shape = (size, size), (size // 2, size // 2), (1, 1), (1, 1)
    return is_plain_conv(conv) and (conv.kernel_size, conv.padding, conv.stride, conv.dilation) == shape


def _is_stock(head: RPNHead) -> bool:
    return (
        can_bypass(head, RPNHead)
        and can_bypass(head.conv, nn.Sequential, FusedSequential)
        and all(
            can_bypass(block, Conv2dNormActivation)
            and len(block) == 2
            and _is_square(block[0], 3)
            and can_bypass(block[1], nn.ReLU)
            for block in head.conv
        )
        and _is_square(head.cls_logits, 1)
        and _is_square(head.bbox_pred, 1)
    )


class RPNOutputs:
    """A head's outputs on `features`: `everywhere()` for proposals, and `at(cells)` for the loss.

    Only `samples` anchors of an image carry loss. So the whole maps are computed without gradients, and the head runs
    again, with them, on the patches that those anchors see. A head that the user changed or hooked is simply called.
    """

    def __init__(self, head: RPNHead, features: Sequence[Tensor], samples: int) -> None:
        self.head, self.features, self.stock = head, same_dtype(features), _is_stock(head)
        self.patch_size = 2 * len(head.conv) + 1 if self.stock else 1
        cells = sum(level.shape[2] * level.shape[3] for level in features)
        self.sparse = self.stock and samples * self.patch_size**2 <= 2 * cells
        self._maps: list[list[Tensor]] = []

    def everywhere(self) -> tuple[list[Tensor], list[Tensor]]:
        """Per-level objectness and deltas."""
        if not self._maps and not self.stock:
            self._maps = list(self.head(self.features))
        elif not self._maps:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.sparse):
                hidden = run_levels([self.head.conv], self.features)
                self._maps = run_side_by_side([self.head.cls_logits, self.head.bbox_pred], hidden)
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
