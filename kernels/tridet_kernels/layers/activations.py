"""Activations by name, and their gradients. Each keeps a NaN."""

from __future__ import annotations

import triton
import triton.language as tl

from tridet_kernels.layers.epilogue import apply_relu


@triton.jit
def _relu6(y: tl.tensor) -> tl.tensor:
    return tl.where(y > 6, 6.0, apply_relu(y))


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        y = apply_relu(y)
    elif ACTIVATION == "relu6":
        y = _relu6(y)
    elif ACTIVATION == "silu":
        y = y * tl.sigmoid(y)
    elif ACTIVATION == "hardswish":
        y = y * _relu6(y + 3) * (1 / 6)
    return y


@triton.jit
def activation_gradient(upstream: tl.tensor, y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient of the activation's input, `y`. At the kinks it is PyTorch's."""
    if ACTIVATION == "relu":
        upstream = tl.where(y <= 0, 0.0, upstream)
    elif ACTIVATION == "relu6":
        upstream = tl.where((y <= 0) | (y >= 6), 0.0, upstream)
    elif ACTIVATION == "silu":
        sigmoid = tl.sigmoid(y)
        upstream = upstream * sigmoid * (1 + y * (1 - sigmoid))
    elif ACTIVATION == "hardswish":
        upstream = tl.where(y <= -3, 0.0, tl.where(y >= 3, upstream, upstream * (y * (1 / 3) + 0.5)))
    return upstream
