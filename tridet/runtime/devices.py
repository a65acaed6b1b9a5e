"""Where a model runs, and in what precision."""

from __future__ import annotations

import os
from typing import Literal

import torch
from torch import nn

from tridet.runtime.backend import uses_triton

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_WORKERS = 4  # more threads spend their time waiting for the GIL, and load fewer images


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`name` as a device that exists. Under torchrun, plain `cuda` is this process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise ValueError(f"device must be auto, cpu, cuda, cuda:N or mps, got {name!r}")
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, int(index or os.environ.get("LOCAL_RANK", "0")))
        if device.index >= torch.cuda.device_count():
            advice = "; each process needs its own, so lower --nproc-per-node" if device.index and not index else ""
            raise ValueError(f"there is no {device}: PyTorch finds {torch.cuda.device_count()} CUDA GPUs{advice}")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise ValueError("there is no mps device here")
    try:
        uses_triton(torch.empty(0, device=device))
    except RuntimeError as error:  # a forced backend that cannot run there: say so before any work is done
        raise ValueError(str(error)) from None
    return device


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda":
        with torch.cuda.device(device):
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if precision != "auto" and precision not in _DTYPES:
        raise ValueError(f"precision must be auto, fp32, bf16 or fp16, got {precision!r}")
    return _DTYPES.get(precision, torch.float32)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def default_workers(device: torch.device) -> int:
    """On the CPU the model needs every core, and decoding is a small part of a step."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_MOST_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if device.type == "cuda" else 0
