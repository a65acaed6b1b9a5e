"""Batch norm with the residual and the activation that follow it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tridet.ops.autograd import Gradients, Input, Options
from tridet.ops.checks import check_floating, check_tensor
from tridet.ops.layout import dense_layout
from tridet.ops.op import GradientLayouts, Op
from tridet.reference.layers import batch_norm as reference
from tridet.reference.layers.batch_norm import ACTIVATIONS, Normalized
from tridet.runtime.torch_internals import in_tracing_mode


def _results(x: Tensor, *_: object, **__: object) -> Normalized:
    return Normalized(torch.empty_like(x), x.new_empty((2, x.shape[1]), dtype=torch.float32))


class _BatchNormOp(Op):
    """Besides `x` and the vectors it keeps `kept`, which tells the activation's gradient what a residual added."""

    def __init__(self, name: str, kept: str) -> None:
        differentiable = ("x", "weight", "bias", "residual")
        saved = ("x", "weight", "bias", "statistics", kept)
        launcher = f"layers.batch_norm.{name}"
        super().__init__(launcher, reference.batch_norm_act, _results, differentiable=differentiable, saved=saved)

    def backward(self, plan: GradientLayouts, upstream: Input, saved: Sequence[Input], options: Options) -> Gradients:
        if plan[3] is None or not options["residual_after"]:
            return super().backward(plan, upstream, saved, options)
        # The residual's gradient is `upstream` itself, which need not be written again.
        return [*super().backward([*plan[:3], None], upstream, saved, options)[:3], upstream]


_batch_norm_act = _BatchNormOp("batch_norm_act", kept="inner_residual")
_batch_norm_add_relu = _BatchNormOp("batch_norm_add_relu", kept="output")  # which the next layer keeps anyway


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    activation: str | None = "silu",
    residual: Tensor | None = None,
    *,
    residual_after: bool = False,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """`activation(F.batch_norm(x, ...) + residual)`, computed in float32 and rounded once.

    The arguments up to `eps` are those of `F.batch_norm`. The kernels have first derivatives only.

    Args:
        x: [B, C, H, W], NCHW or channels-last.
        activation: "relu", "relu6", "silu", "hardswish" or None.
        residual: [B, C, H, W].
        residual_after: Add the residual after the activation, as YOLO does, and not before it, as ResNet does.
        num_batches_tracked: An int64 scalar that training increments. With it, a `momentum` of None makes the running
            statistics a plain average, as in `nn.BatchNorm2d`.

    Returns:
        [B, C, H, W], in the dtype and layout of `x`.
    """
    _check(x, running_mean, running_var, weight, bias, training, eps, activation, residual)
    batches = num_batches_tracked if training else None
    if batches is not None:
        check_tensor("num_batches_tracked", batches, (), x)
    elif momentum is None and training and running_mean is not None:
        raise ValueError("a momentum of None needs num_batches_tracked")
    if x.numel() == 0:  # as in PyTorch, the batch is counted and the running statistics stay
        reference.track(None, None, batches, x, 0, 0.0)
        return sum((part.sum() for part in (weight, bias, residual) if part is not None), x).to(x.dtype)

    [x, *residuals], channels_last = dense_layout([x] if residual is None else [x, residual])
    residual = residuals[0] if residuals else None
    residual_after = residual is not None and (residual_after or activation is None)
    inner_residual = None if residual_after else residual
    op = _batch_norm_add_relu if inner_residual is not None and activation == "relu" else _batch_norm_act
    options: dict[str, Any] = {
        "training": training,
        "momentum": None if momentum is None else float(momentum),
        "eps": float(eps),
        "activation": activation,
        "residual_after": residual_after,
        "channels_last": channels_last,
    }
    inputs = x, _dense(weight), _dense(bias), residual, inner_residual
    if not training:
        return op(*inputs, _dense(running_mean), _dense(running_var), None, **options).output
    # A traced op must not change its inputs, and the kernels write only dense vectors.
    strided = running_mean is not _dense(running_mean) or running_var is not _dense(running_var)
    if strided or torch.compiler.is_compiling() or in_tracing_mode():
        output, statistics = op(*inputs, None, None, None, **options)
        reference.track(running_mean, running_var, batches, statistics, x.numel() // x.shape[1], momentum)
        return output
    return op(*inputs, running_mean, running_var, batches, **options).output


def _dense(vector: Tensor | None) -> Tensor | None:
    return vector if vector is None or vector.is_contiguous() else vector.contiguous()


def _check(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
    activation: str | None,
    residual: Tensor | None,
) -> None:
    check_tensor("x", x, ("B", "C", "H", "W"))
    check_floating("x", x)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    images, channels, height, width = x.shape
    device = x.device
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        if vector is not None:
            if not isinstance(vector, Tensor) or vector.shape != (channels,) or vector.device != device:
                check_tensor(name, vector, (channels,), x)
            check_floating(name, vector)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x)
        check_floating("residual", residual)

    # The remaining errors are those of `F.batch_norm`.
    if training and images * height * width == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be positive in training and non-negative in evaluation, got {eps}")
    if running_mean is None or running_var is None:
        if not training:
            raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
        if running_mean is not running_var:
            raise ValueError("running_mean and running_var must either both be None or neither be None")
    elif (running_mean.requires_grad or running_var.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("batch norm is not differentiable with respect to running_mean and running_var")
