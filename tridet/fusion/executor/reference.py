"""What a network computes, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen
from tridet.fusion.executor.steps import Step, Variant
from tridet.runtime.torch_internals import is_exporting


class Outputs(NamedTuple):
    maps: list[Tensor]


def network(
    maps: Sequence[Tensor],
    weights: Sequence[Tensor],
    vectors: Sequence[Tensor],
    constants: Sequence[Tensor],
    *,
    steps: Sequence[Step],
    outputs: Sequence[int],
    variant: Variant,
    **_: object,
) -> Outputs:
    """The values numbered `outputs`, from [B, C, H, W] inputs. With `per_level`, each has a map for each level."""
    runs = []
    inputs_of_runs = [[level] for level in maps] if variant.per_level else [list(maps)]
    for values in inputs_of_runs:
        for step, weight in zip(steps, weights):
            values.append(_step(step, values, weight, vectors, constants))
        runs.append([values[output] for output in outputs])
    return Outputs([level for output in zip(*runs) for level in output])


def _safe_stride(step: Step, x: Tensor, weight: Tensor) -> tuple[int, ...]:
    """A map of one column needs no stride across it. With one, oneDNN's bfloat16 gradient of the weight is garbage."""
    trains_on_cpu = x.device.type == "cpu" and weight.requires_grad and torch.is_grad_enabled()
    is_centred = 2 * step.padding[1] == step.dilation[1] * (weight.shape[3] - 1)
    return (step.stride[0], 1) if trains_on_cpu and is_centred and x.shape[3] == 1 else step.stride


def _step(
    step: Step, values: list[Tensor], weight: Tensor, vectors: Sequence[Tensor], constants: Sequence[Tensor]
) -> Tensor:
    x = values[step.source].relu() if step.relu_first else values[step.source]
    convolved = F.conv2d(x, weight, None, _safe_stride(step, x, weight), step.padding, step.dilation, step.groups)
    y = widen(convolved)  # and rounded only once more, so that rounding decides no ReLU
    if step.bias is not None:
        y = y + vectors[step.bias][:, None, None]
    if step.frozen_norm is not None:
        gamma, beta, mean, variance = step.frozen_norm.tensors(constants)
        scale = gamma * (widen(variance) + step.frozen_norm.eps).rsqrt()
        y = torch.addcmul((beta - mean * scale)[:, None, None], y, scale[:, None, None])
    if step.group_norm is not None:
        gamma, beta = (vectors[index].to(y.dtype) for index in (step.group_norm.weight, step.group_norm.bias))
        y = y.contiguous() if is_exporting() else _centred(y, step.group_norm.groups)
        y = torch.group_norm(y, step.group_norm.groups, gamma, beta, step.group_norm.eps)
    if step.residual is not None:
        residual = values[step.residual]
        y = y + (F.interpolate(residual, y.shape[2:], mode="nearest") if step.resize_residual else residual)
    if step.max_pool is not None:  # a maximum commutes with ReLU
        y = F.max_pool2d(y, *step.max_pool)
    y = y.to(convolved.dtype)
    return y.relu() if step.relu else y


def _centred(y: Tensor, groups: int) -> Tensor:
    """On a channels-last map, PyTorch's GroupNorm would lose the variance of a group whose mean is large.

    Subtracting a constant from a group changes nothing else, and the middle row's mean is close enough.
    """
    grouped = y.unflatten(1, (groups, -1))
    centres = grouped.detach()[:, :, :, y.shape[2] // 2, None].mean((2, 4), keepdim=True)
    return y - centres.expand(-1, -1, grouped.shape[2], 1, 1).flatten(1, 2)
