"""Filling Triton's disk cache ahead of time. A kernel compiles and tunes at its first large launch, so launch each."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch

from tridet.diagnostics.workload import Workload
from tridet.runtime.backend import backend, why_no_kernels


def check_tunable(device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"tuning needs a GPU; on the {device.type} tridet runs PyTorch's ops, which need none")
    if obstacle := why_no_kernels(device):
        raise ValueError(f"there is nothing to tune: {obstacle}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise ValueError("the interpreter cannot be tuned: unset TRITON_INTERPRET")
    from tridet_kernels.runtime.triton_internals import IS_KNOWN

    if not IS_KNOWN:
        raise ValueError("there is nothing to tune: tridet has not met this Triton, so kernels take default configs")


def tune(workload: Workload, device: torch.device) -> None:
    with backend("triton"):
        for setting in workload.settings(device, large=True):
            workload.build(setting)()


def tuned_configs() -> dict[str, dict[str, dict[str, Any]]]:
    """The configs that this process has settled on, by kernel and variant."""
    from tridet_kernels.runtime.launch import KERNELS

    return {
        name: {variant: config for (_, variant), config in kernel.tuned.items()}
        for name, kernel in KERNELS.items()
        if kernel.tuned
    }


def export(folder: Path, device: torch.device) -> Path:
    """Write `tuned_configs` in the form and under the name in which tridet_kernels/runtime/measured ships them."""
    from tridet_kernels.runtime.tuning import measured_file

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / measured_file(device).name
    path.write_text(json.dumps(tuned_configs(), indent=1, sort_keys=True) + "\n", encoding="utf-8")
    return path
