"""Live batch norm with its activation and residual, forward and backward, at YOLO's and ResNet's sizes."""

import math

import torch
import torch.nn.functional as F

from bench.case import HALF, Case
from tridet.ops.layers.batch_norm import batch_norm_act


def pytorch(x, mean, variance, weight, bias, training, momentum, eps, activation, residual):
    """In place where YOLO and ResNet work in place."""
    y = F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    if residual is not None:
        y += residual
    return getattr(F, activation)(y, inplace=True)


def build(contender, s, channels, activation, residual):
    shape = s.images, channels, *s.image_size
    function = batch_norm_act if contender == "tridet" else pytorch
    function = torch.compile(function) if contender == "compiled" else function
    x, upstream = s.randn(*shape), s.randn(*shape).detach()
    added = s.randn(*shape) if residual else None
    mean, variance, weight, bias = (torch.ones(channels, device=s.device) for _ in range(4))
    inputs = [x, weight.requires_grad_(), bias.requires_grad_(), *([added] if residual else [])]
    arguments = x, mean, variance, weight, bias, True, 0.1, 1e-5, activation, added
    return lambda: torch.autograd.grad(function(*arguments), inputs, upstream)


def case(shape, activation, residual=False, channels_last=True, over_pytorch=None):
    passes = 11 if residual else 8  # over the map, if none of it stays in the cache
    sizes = {"images": shape[0], "channels": shape[1], "size": shape[2:]}
    return Case(
        "batch_norm_act",
        build,
        {**sizes, **HALF, "channels_last": channels_last, "activation": activation, "residual": residual},
        gpu={"PyTorch": over_pytorch, "compiled": None},
        min_bytes=passes * 2 * math.prod(shape),
    )


# Only the last is large enough to pay without graphs, so only it has a target.
CASES = [
    case((16, 32, 160, 160), "silu", channels_last=False),
    case((16, 32, 160, 160), "silu"),
    case((16, 256, 200, 336), "relu", residual=True, over_pytorch=1.3),
]
