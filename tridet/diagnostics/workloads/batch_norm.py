"""Live batch norm, as YOLO and ResNet use it."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet.diagnostics.workloads.declaration import Call, Setting, differentiated, workload
from tridet.ops.layers.batch_norm import batch_norm_act


def _vectors(setting: Setting, channels: int, *means: float) -> list[Tensor]:
    """Parameters and buffers stay float32 under autocast."""
    return [setting.randn(channels, mean=mean, std=0.1).detach().float() for mean in means]


@workload()
def live_batch_norm(setting: Setting) -> Call:
    channels = 256 if setting.large else 24
    [x] = setting.maps(channels, [8], mean=3, std=2)
    weight, bias, *start = _vectors(setting, channels, 1, 0, 0, 1)
    parameters = weight.requires_grad_(), bias.requires_grad_()

    def op() -> list[Tensor]:
        mean, variance = (vector.clone() for vector in start)
        batches = torch.zeros((), dtype=torch.int64, device=x.device)
        output = batch_norm_act(x, mean, variance, *parameters, True, num_batches_tracked=batches)
        return [output, mean, variance, batches]

    return differentiated(setting, op, x, *parameters, mean=0.25, std=0.25)


@workload(layouts=(True,))
def batch_norm_with_residual(setting: Setting) -> Call:
    """In evaluation mode. The residual lies so far from zero that rounding decides no ReLU."""
    channels = 256 if setting.large else 24
    [x] = setting.maps(channels, [8])
    [noise] = setting.maps(channels, [8])
    residual = (8 * noise.sign() + noise).detach().requires_grad_()
    vectors = _vectors(setting, channels, 0, 1, 0.5, 0)
    mean, variance, weight, bias = vectors

    def op() -> Tensor:
        return batch_norm_act(x, mean, variance, weight, bias, activation="relu", residual=residual)

    return differentiated(setting, op, x, residual)
