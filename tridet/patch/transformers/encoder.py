"""Layers of the hybrid encoder of RT-DETR and D-FINE."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tridet.fusion import conv_norm_act
from tridet.fusion.swap import stock_class
from tridet.patch.derived import Override, made_up
from tridet.patch.transformers.attention import RELEASE
from tridet.runtime.torch_internals import child_modules

_MARGIN = 1000  # below the dtype's largest number


class ConvNorm(Override):
    release = RELEASE

    def forward(self, hidden_state: Tensor) -> Tensor:
        parts: Any = child_modules(self)
        return conv_norm_act(hidden_state, parts["conv"], parts["norm"], parts["activation"])

    def made_up_arguments(self, generator: torch.Generator) -> dict[str, Any]:
        conv: Any = self.conv
        return {"hidden_state": made_up(generator, 2, conv.in_channels, 3, 3)}


class EncoderLayer(Override):
    """In training the stock layer clamps a result that is not all finite, and reads the device to find out."""

    release = RELEASE
    dropout: float
    hidden_size: int

    def obstacle(self) -> str | None:
        return "it has dropout" if self.dropout else None

    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        if not self.training or self.obstacle() or torch.compiler.is_compiling():
            return super().forward(*arguments, **named)
        # Without dropout, the layer's own mode decides only whether it clamps. Its parts keep theirs.
        unclamped: Any = object.__new__(stock_class(self))
        vars(unclamped).update(vars(self), training=False)
        result = unclamped.forward(*arguments, **named)
        limit = torch.finfo(result.dtype).max - _MARGIN
        return torch.where(result.isfinite().all(), result, result.clamp(-limit, limit))

    def made_up_arguments(self, generator: torch.Generator) -> dict[str, Any]:
        self.train()
        return {"hidden_states": made_up(generator, 2, 3, self.hidden_size), "attention_mask": None}


OVERRIDES: dict[str, type[Override]] = {
    family + name: override
    for family in ("RTDetr", "RTDetrV2", "DFine")
    for name, override in (("ConvNormLayer", ConvNorm), ("EncoderLayer", EncoderLayer))
}
