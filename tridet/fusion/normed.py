"""A convolution's batch norm, residual and activation as one op, where that is faster than PyTorch's calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from tridet.fusion.swap import Swapped, can_bypass, swap
from tridet.ops.layers.batch_norm import batch_norm_act
from tridet.runtime.backend import backend_for
from tridet.runtime.replay import is_replayed
from tridet.runtime.torch_internals import is_transformed

# In bytes, and an estimate. A training step of the op costs an H100's host about 0.26 ms more than PyTorch's calls, and
# saves the device 5 passes over the map. At 3 TB/s, the two are equal at this size.
LARGE_MAP = 160_000_000
_SEQUENTIAL_FORWARD = nn.Sequential.forward  # quicker to compare with than `replaced_function` is to ask
ACTIVATION_NAMES: dict[type, str | None] = {
    nn.Identity: None,
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
}


def is_activation(module: nn.Module) -> bool:
    """Whether the op can stand in for it."""
    if not can_bypass(module, *ACTIVATION_NAMES):
        return False
    return not isinstance(module, nn.ReLU6) or (module.min_val, module.max_val) == (0, 6)


def can_fuse(norm: nn.Module, activation: nn.Module | None) -> bool:
    """Whether the op can stand in for these two. A SyncBatchNorm, a hook or a replaced method rules it out."""
    return can_bypass(norm, nn.BatchNorm2d, FrozenBatchNorm2d) and (activation is None or is_activation(activation))


def _pays(y: Tensor, activation: nn.Module | None, residual: Tensor | None) -> bool:
    """Whether a live norm of `y` should run on the op, which costs the host more than PyTorch's calls.

    For a norm with nothing after it, the op saves a launch but no bytes.
    """
    if torch.compiler.is_compiling() or type(y) is not Tensor:  # the compiler fuses the layers itself
        return False
    if not is_replayed() and (y.nbytes < LARGE_MAP or (activation is None and residual is None)):
        return False
    return backend_for(y) != "torch" and not is_transformed()


def conv_norm_act(
    x: Tensor,
    conv: nn.Module,
    norm: nn.Module,
    activation: nn.Module | None,
    residual: Tensor | None = None,
    residual_after: bool = False,
) -> Tensor:
    """`activation(norm(conv(x)) + residual)`, or `residual + activation(norm(conv(x)))`, for any modules.

    All but the convolution is one op under CUDA graphs and on large maps. Otherwise the modules are called as usual.
    """
    y = conv(x)
    if _pays(y, activation, residual) and can_fuse(norm, activation) and _suits_op(y, norm, residual):
        return _norm_act(y, norm, activation, residual, residual_after)
    y = norm(y)
    if residual is not None and not residual_after:
        y = y + residual
    if activation is not None:
        y = activation(y)
    return residual + y if residual is not None and residual_after else y


def _suits_op(y: Tensor, norm: nn.Module, residual: Tensor | None) -> bool:
    """Not if the residual would broadcast or change the dtype, nor if a frozen norm's statistics are being learned."""
    if isinstance(norm, FrozenBatchNorm2d) and (norm.running_mean.requires_grad or norm.running_var.requires_grad):
        return False
    return y.dim() == 4 and (residual is None or (residual.shape == y.shape and residual.dtype == y.dtype))


def _norm_act(
    y: Tensor, norm: nn.Module, activation: nn.Module | None, residual: Tensor | None, residual_after: bool
) -> Tensor:
    """The op, with the arguments that the norm's own `forward` would give to `F.batch_norm`."""
    mean: Any = norm.running_mean
    variance: Any = norm.running_var
    training, momentum, batches = False, None, None
    if isinstance(norm, nn.BatchNorm2d):
        training = norm.training or (mean is None and variance is None)
        if norm.training and norm.track_running_stats:
            batches = norm.num_batches_tracked
        elif norm.training:
            mean = variance = None
        momentum = 0.0 if norm.momentum is None and batches is None else norm.momentum
    name = None if activation is None else ACTIVATION_NAMES[type(activation)]
    arguments = mean, variance, norm.weight, norm.bias, training, momentum, norm.eps, name, residual
    return batch_norm_act(y, *arguments, residual_after=residual_after, num_batches_tracked=batches)  # type: ignore[arg-type]


class NormedConvolution(NamedTuple):
    """`conv_norm_act` for modules that a cached reading has found plain and unhooked.

    Where the op does not pay, it calls their `forward` directly, which saves the host more than asking costs.
    """

    conv: nn.Module
    norm: nn.Module
    activation: nn.Module | None
    always: bool  # a `FrozenBatchNorm2d` makes so many calls that the op pays at any size

    @property
    def length(self) -> int:
        """The number of modules that it stands for."""
        return 2 if self.activation is None else 3

    def normed_weights(self) -> list[Tensor]:
        return [self.conv.weight] if self.always or is_replayed() else []  # type: ignore[list-item]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The residual is added before the activation, and in place, as ResNet and MobileNetV3 do."""
        conv, norm, activation, always = self
        y = conv.forward(x)
        if (always or _pays(y, activation, residual)) and _suits_op(y, norm, residual):
            return _norm_act(y, norm, activation, residual, residual_after=False)
        y = norm.forward(y)
        if residual is not None:
            y += residual
        return y if activation is None else activation.forward(y)


def read_normed(modules: Sequence[nn.Module]) -> NormedConvolution | None:
    """What stands for the first modules, if they are a convolution, a batch norm and perhaps an activation."""
    if len(modules) < 2 or torch.compiler.is_compiling():
        return None
    conv, norm = modules[:2]
    if not (can_bypass(conv, nn.Conv2d) and can_fuse(norm, None)):
        return None
    activation = modules[2] if len(modules) > 2 and is_activation(modules[2]) else None
    return NormedConvolution(conv, norm, activation, always=isinstance(norm, FrozenBatchNorm2d))


class FusedConv2dNormActivation(Swapped, Conv2dNormActivation):
    """For one that is called by itself, as in a feature pyramid or a box head with live norms."""

    def normed_weights(self) -> list[Tensor]:
        parts = self._parts()
        return list(parts[0].parameters()) if parts and is_replayed() and can_fuse(*parts[1:]) else []

    def _parts(self) -> tuple[nn.Module, nn.Module, nn.Module | None] | None:
        """Its convolution, norm and activation; None if the user has changed what it does."""
        modules = (*self, None)
        is_stock = len(modules) in (3, 4) and Conv2dNormActivation.forward is _SEQUENTIAL_FORWARD
        return modules[:3] if is_stock else None  # type: ignore[return-value]

    def forward(self, input: Tensor) -> Tensor:
        parts = self._parts()
        return super().forward(input) if parts is None else conv_norm_act(input, *parts)


def fuse_norms(module: nn.Module) -> None:
    """Swap each `Conv2dNormActivation` with a live batch norm under `module`, and nothing else."""
    for part in module.modules():
        if isinstance(part, Conv2dNormActivation) and any(isinstance(layer, nn.BatchNorm2d) for layer in part):
            swap(part, FusedConv2dNormActivation)
