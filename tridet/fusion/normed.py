"""A convolution's batch norm, residual and activation as one op, where that is faster than PyTorch's calls."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from tridet.fusion.layout import is_batch
from tridet.fusion.swap import can_bypass
from tridet.ops.layers.batch_norm import batch_norm_act
from tridet.runtime.backend import backend_for
from tridet.runtime.replay import is_replayed
from tridet.runtime.torch_internals import is_transformed

# In bytes. From here on the op saves the device more time than it costs the host; docs/accelerate.md has the estimate.
LARGE_MAP = 128 * 2**20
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


def pays(y: Tensor) -> bool:
    """Whether a live norm of `y` should run on the op, which costs the host more than PyTorch's calls."""
    if torch.compiler.is_compiling() or not is_batch(y):  # the compiler fuses the layers itself
        return False
    return (is_replayed() or y.nbytes >= LARGE_MAP) and backend_for(y) != "torch" and not is_transformed()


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
    if pays(y) and can_fuse(norm, activation) and fits(residual, y):
        return fused_norm_act(y, norm, activation, residual, residual_after)
    y = norm(y)
    if residual is not None and not residual_after:
        y = y + residual
    if activation is not None:
        y = activation(y)
    return residual + y if residual is not None and residual_after else y


def fits(residual: Tensor | None, y: Tensor) -> bool:
    """Whether adding it neither broadcasts nor changes the dtype."""
    return residual is None or (residual.shape == y.shape and residual.dtype == y.dtype)


def fused_norm_act(
    y: Tensor, norm: nn.Module, activation: nn.Module | None, residual: Tensor | None, residual_after: bool
) -> Tensor:
    """The op, with the arguments that the norm's own `forward` would give to `F.batch_norm`."""
    mean, variance = norm.running_mean, norm.running_var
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
