"""The choice between an op's two implementations."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

BACKENDS = ("triton", "torch")
HAS_TRITON = importlib.util.find_spec("triton") is not None


class _Choice:
    forced: str | None = None


_choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force `"triton"` (the kernels) or `"torch"` (the references) in this process, over `TRIDET_BACKEND`."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be 'triton' or 'torch', got {name!r}")
    previous, _choice.forced = _choice.forced, name
    try:
        yield
    finally:
        _choice.forced = previous


def uses_triton(tensor: Tensor) -> bool:
    """Whether an op on `tensor` runs its kernel. float64 always takes the reference."""
    forced = _choice.forced or os.environ.get("TRIDET_BACKEND")
    if forced == "torch" or tensor.dtype == torch.float64:
        return False
    if not forced:
        return tensor.is_cuda and HAS_TRITON
    if forced != "triton":
        raise ValueError(f"TRIDET_BACKEND must be 'triton' or 'torch', got {forced!r}")
    if not HAS_TRITON:
        raise RuntimeError("the Triton backend is forced, but Triton is not installed")
    if not tensor.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            f"the Triton backend is forced, but the tensors are on {tensor.device}: "
            "move them to a GPU, or set TRITON_INTERPRET=1 before starting Python"
        )
    return True
