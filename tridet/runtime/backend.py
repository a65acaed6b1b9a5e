"""The choice between an op's kernels and its PyTorch forms."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

BACKENDS = ("triton", "torch", "reference")
HAS_TRITON = importlib.util.find_spec("triton") is not None
OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (7, 0)

# The names of the open `backend` blocks, latest first. Those of two threads may end in any order.
_forced: list[str | None] = [None]
_kernels_run_on: dict[torch.device, bool] = {}


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a backend in every thread of this process, over `TRIDET_BACKEND`.

    Args:
        name: `"triton"` for the kernels; `"torch"` for what runs where they cannot; `"reference"` for the plain
            formulas alone, which the other two are tested against and which can be slow.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
    _forced.insert(0, name)
    try:
        yield
    finally:
        _forced.remove(name)


def backend_for(tensor: Tensor) -> str:
    """The backend of an op on `tensor`, whatever its dtype."""
    forced = _forced[0] or os.environ.get("TRIDET_BACKEND")
    if not forced:
        return "triton" if tensor.is_cuda and _can_run_kernels(tensor.device) else "torch"
    if forced not in BACKENDS:
        raise ValueError(f"TRIDET_BACKEND must be one of {BACKENDS}, got {forced!r}")
    if forced == "triton" and not HAS_TRITON:
        raise RuntimeError("the Triton backend is forced, but Triton is not installed")
    if forced == "triton" and not tensor.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            f"the Triton backend is forced, but the tensors are on {tensor.device}: "
            "move them to a GPU, or set TRITON_INTERPRET=1 before starting Python"
        )
    return forced


def uses_triton(tensor: Tensor) -> bool:
    """Whether an op on `tensor` runs its kernel. There are no kernels for float64."""
    return tensor.dtype != torch.float64 and backend_for(tensor) == "triton"


@torch.compiler.assume_constant_result
def _can_run_kernels(device: torch.device) -> bool:
    """Decided once for each GPU, before any kernel is tried, so that a kernel that fails is never hidden."""
    if device not in _kernels_run_on:
        obstacle = why_no_kernels(device)
        _kernels_run_on[device] = obstacle is None
        if obstacle:
            warnings.warn(f"tridet runs PyTorch's ops on {device}, not its faster kernels: {obstacle}", stacklevel=1)
    return _kernels_run_on[device]


def why_no_kernels(device: torch.device) -> str | None:
    """What keeps Triton from compiling for and launching on this GPU, if anything does."""
    if not HAS_TRITON:
        return "Triton is not installed"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
        return "Triton {} is older than {}.{}".format(triton.__version__, *OLDEST_TRITON)
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip is None and capability < OLDEST_CAPABILITY:
        return "its compute capability is {}.{}, and Triton needs {}.{}".format(*capability, *OLDEST_CAPABILITY)
    if os.name != "posix":  # Triton's build for Windows brings its own compiler
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and found no {' or '.join(compilers)}; install one, or name it in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers, and found no Python.h; install them, for instance as python3-dev"
    return None
