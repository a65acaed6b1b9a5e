"""Many convolutions, and all that lies between them, as one op and so as one node of the autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tridet.fusion.executor import reference
from tridet.fusion.executor.steps import FrozenNorm, GroupNorm, Step, Variant
from tridet.ops.composite_op import CompositeOp
from tridet.ops.layout import as_channels_last
from tridet.runtime.torch_internals import is_transformed

if TYPE_CHECKING:  # `plan`, `forward` and `backward` need Triton, so the op imports them at its first launch
    from tridet.fusion.executor.plan import Plan

__all__ = ["FrozenNorm", "GroupNorm", "Network", "Step", "compute_dtype"]

_network = CompositeOp(
    "tridet.fusion.executor.forward.network",
    reference.network,
    differentiable=("maps", "weights", "vectors"),
    saved=("saved",),
    backward_launcher="tridet.fusion.executor.backward.network_backward",
)


class Network:
    """Steps, and the tensors that they name: see `steps`."""

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[int],
        weights: Sequence[Tensor],
        vectors: Sequence[Tensor] = (),
        constants: Sequence[Tensor] = (),
    ) -> None:
        self.steps = steps
        self.outputs = outputs
        self.weights, self.vectors, self.constants = weights, vectors, constants
        self.packs_levels = all(
            _keeps_size(step, weight) and step.source not in outputs for step, weight in zip(steps, weights)
        )
        self._plans: dict[Variant, Plan] = {}

    def __call__(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, given a [B, C, H, W] map for each input."""
        return self._run(maps, per_level=False)

    def on_levels(self, levels: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each output, its map on each of `levels`, which have the same B and C."""
        count = len(levels)
        if count == 1 or not self.packs_levels:
            return [list(output) for output in zip(*[self([level]) for level in levels])]
        maps = self._run(levels, per_level=True)
        return [maps[start : start + count] for start in range(0, len(maps), count)]

    def _run(self, maps: Sequence[Tensor], per_level: bool) -> list[Tensor]:
        dtype = compute_dtype(self.weights[0])
        maps = [level.to(dtype) if level.dtype != dtype and compute_dtype(level) == dtype else level for level in maps]
        suits_kernels = all(level.dtype == dtype for level in maps)  # if not, PyTorch's convolution has the error
        input_gradients = None
        if torch.is_grad_enabled():
            wanted = [level.requires_grad for level in maps]
            input_gradients = (any(wanted),) if per_level else tuple(wanted)
            suits_kernels = suits_kernels and not any(constant.requires_grad for constant in self.constants)
        if not (maps[0].is_mps or is_transformed()):  # `vmap` has only NCHW
            maps = as_channels_last(maps)
        variant = Variant(dtype, per_level, len(maps), maps[0].shape[1], input_gradients)
        run = _network if suits_kernels else reference.network
        tensors = maps, self.weights, self.vectors, self.constants
        return run(*tensors, steps=self.steps, outputs=self.outputs, variant=variant, plans=self._plans).maps


def _keeps_size(step: Step, weight: Tensor) -> bool:
    """Whether the step keeps a map's size, and reads at most one pixel beyond its edges."""
    plain = step.max_pool is None and step.residual is None and not step.relu_first
    same = tuple(weight.shape[2:]) == tuple(2 * padding + 1 for padding in step.padding) and max(step.padding) <= 1
    return plain and same and step.stride == step.dilation == (1, 1)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The autocast dtype if autocast is on for `x`'s device, else `x`'s own (float32 for integer pixels)."""
    device = "cuda" if x.is_cuda else x.device.type
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype if x.is_floating_point() else torch.float32
