"""Replaying the backbone, the encoder and the decoder of RT-DETR and D-FINE as CUDA graphs.

What lies between them stays eager, since the denoising queries are built from the labels with a read of the device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tridet.fusion.swap import CACHE, has_replaced_methods, stock_class
from tridet.patch.capture import Replayer
from tridet.patch.derived import Override, apply_override
from tridet.patch.reporting import Replays
from tridet.patch.transformers import attention, encoder
from tridet.runtime.nested import map_tensors

_FAMILIES = ("RTDetr", "RTDetrV2", "DFine")
_PARTS = [family + part for family in _FAMILIES for part in ("ConvEncoder", "HybridEncoder", "Decoder")]
_POSITIONS = [f"{family}SinePositionEmbedding" for family in _FAMILIES]
_READING_LAYERS = (attention.RTDetrV2Attention, attention.DFineAttention, encoder.EncoderLayer)  # when they are stock
_OVERRIDES = attention.OVERRIDES | encoder.OVERRIDES


class _Graphs:
    """One part's graphs, and its layers that read the device unless their overrides run."""

    def __init__(self, part: nn.Module) -> None:
        self.replayer = Replayer(packages=("transformers.",))
        self.layers = [x for x in part.modules() if _OVERRIDES.get(stock_class(x).__name__) in _READING_LAYERS]

    def obstacle(self) -> str | None:
        for layer in self.layers:
            if not isinstance(layer, Override) or layer.obstacle():
                return f"its {type(layer).__name__} reads the device"
        return None


class _Replayed(Override):
    def graphs(self) -> _Graphs:
        if CACHE not in vars(self):
            vars(self)[CACHE] = _Graphs(self)
        return vars(self)[CACHE]

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*arguments, **named)
        graphs = self.graphs()
        kind, outputs = graphs.replayer.run(self, self._work, (arguments, named), obstacle=graphs.obstacle())
        return kind(**outputs) if isinstance(outputs, dict) else outputs

    def _work(self, inputs: tuple[tuple[Any, ...], dict[str, Any]]) -> tuple[type, Any]:
        arguments, named = map_tensors(lambda tensor: tensor, inputs)  # the encoder changes the list that it is given
        outputs = super().forward(*arguments, **named)
        return type(outputs), dict(outputs) if isinstance(outputs, dict) else outputs

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        """Moving a model off its GPU frees the graphs' memory too."""
        super()._apply(*arguments, **named)
        if CACHE in vars(self):
            self.graphs().replayer.drop_if_moved()
        return self


class _KeptPositions(Override):
    """A graph reads the embedding where it lies, and the stock cache would free it after other sizes."""

    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(*arguments, **named)
        kept = vars(self).setdefault(CACHE, {})
        key = (*arguments, *named.items())
        if key not in kept:
            kept[key] = super().forward(*arguments, **named)
        return kept[key]


def _named(detector: nn.Module, names: list[str]) -> dict[str, nn.Module]:
    kinds = {path: (module, stock_class(module)) for path, module in detector.named_modules()}
    return {
        path: module
        for path, (module, kind) in kinds.items()
        if kind.__name__ in names and kind.__module__.startswith("transformers.")
    }


def why_left_alone(detector: nn.Module) -> str | None:
    return None if _named(detector, _PARTS) else "only RT-DETR, RT-DETRv2 and D-FINE can be replayed"


def accelerate(detector: nn.Module) -> None:
    for names, override in ((_POSITIONS, _KeptPositions), (_PARTS, _Replayed)):
        for module in _named(detector, names).values():
            if not has_replaced_methods(module):
                apply_override(module, override)


def restore(detector: nn.Module) -> None:
    for module in detector.modules():
        if isinstance(module, _Replayed | _KeptPositions):
            vars(module).pop(CACHE, None)
            module.__class__ = stock_class(module)


def status(detector: nn.Module) -> dict[str, Replays]:
    return {path: x.graphs().replayer.status() for path, x in detector.named_modules() if isinstance(x, _Replayed)}
