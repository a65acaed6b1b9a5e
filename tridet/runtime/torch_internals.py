"""Telling `torch.export` from `torch.compile`."""

from __future__ import annotations

import torch


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, asked outside the tracer: PyTorch 2.11's says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()
