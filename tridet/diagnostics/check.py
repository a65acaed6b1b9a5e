"""What is installed, and whether every kernel equals its reference here."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Sequence

import torch

from tridet.diagnostics.workload import Setting, Workload
from tridet.runtime.backend import why_no_kernels
from tridet.version import __version__


def environment(device: torch.device) -> dict[str, str]:
    """Versions, the device, and the backend that ops take on it."""
    report = {"tridet": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("torchvision", "triton", "pycocotools"):
        try:
            report[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            report[name] = "not installed"
    on_gpu = device.type == "cuda"
    report["device"] = f"{device} ({torch.cuda.get_device_name(device)})" if on_gpu else str(device)
    forced = os.environ.get("TRIDET_BACKEND")
    obstacle = why_no_kernels(device) if on_gpu else "there is no GPU"
    report["backend"] = f"torch, since {obstacle}" if obstacle else "triton"
    if forced:
        report["backend"] = f"{forced} (TRIDET_BACKEND)"
    return report


def settings_to_check(workload: Workload, device: torch.device, thorough: bool) -> list[Setting]:
    """Compiled kernels run in every dtype and layout, and `thorough` adds training sizes.

    The interpreter is slow, so it runs the last dtype and layout alone unless `thorough`.
    """
    settings = workload.settings(device)
    if device.type == "cuda":
        return settings + (workload.settings(device, large=True) if thorough else [])
    return settings if thorough else settings[-1:]


def failures(workload: Workload, settings: Sequence[Setting]) -> list[str]:
    """One line for each setting in which the kernels raise, or differ from the reference."""
    lines = []
    for setting in settings:
        try:
            workload.compare(setting)
        except Exception as error:  # a compiler can fail in any way, and the other kernels are still worth checking
            lines.append(f"{setting}: {type(error).__name__}: {' '.join(str(error).split())}")
    return lines
