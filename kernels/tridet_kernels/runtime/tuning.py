"""Choosing a kernel's config: one measured on this model of GPU and shipped, or else the fastest here."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from tridet_kernels.runtime.triton_internals import Config, Grid, fastest_config

MEASURED = Path(__file__).with_name("measured")


def keywords_of(config: triton.Config) -> Config:
    return config.kwargs | {"num_warps": config.num_warps, "num_ctas": config.num_ctas, "num_stages": config.num_stages}


class Tunable:
    """A JIT function, its candidate configs, and the ones chosen so far. `launch.kernel` describes the arguments."""

    def __init__(self, function: Any, configs: Sequence[triton.Config], in_place: Sequence[str], exact: bool) -> None:
        hints = {name: str(hint) for name, hint in inspect.get_annotations(function).items()}
        sizes = [name for name, hint in hints.items() if hint.endswith(("int32", "int64"))]
        self.fn = triton.jit(function, do_not_specialize=sizes)
        self.name: str = function.__name__
        self.parameters = list(inspect.signature(function).parameters)
        self.constants = {name for name, hint in hints.items() if hint.endswith("constexpr")}
        self.configs = list(configs)
        self.in_place = in_place
        self.options = {"enable_fp_fusion": not exact}
        self.default = keywords_of(self.configs[0])
        self.tuned: dict[tuple[torch.device, str], Config] = {}  # by device and variant


def choose(kernel: Tunable, first: torch.Tensor, grid: Grid, arguments: dict[str, Any]) -> Config | None:
    """The config for large launches of this variant: this dtype, these constants and these absent arguments.

    Returns None if that needs timings while a CUDA graph is being captured, when none can be taken.
    """
    fixed = [f"{name}={value}" for name, value in arguments.items() if name in kernel.constants or value is None]
    variant = " ".join([str(first.dtype), *fixed])
    key = first.device, variant
    if key not in kernel.tuned:
        shipped = measured_configs(first.device).get(kernel.name, {}).get(variant)
        if shipped and shipped in [keywords_of(config) for config in kernel.configs]:
            kernel.tuned[key] = shipped
        elif not torch.cuda.is_current_stream_capturing():
            # An in-place kernel is tuned on copies: the tuner's `restore_value` cannot see inside tuples.
            copies = {name: _copied(arguments[name]) for name in kernel.in_place}
            keywords = arguments | copies | kernel.options
            fastest = fastest_config(kernel.fn, kernel.configs, variant, grid, keywords, first.is_cuda)
            kernel.tuned[key] = keywords_of(fastest)
    return kernel.tuned.get(key)


def _copied(value: Any) -> Any:
    if isinstance(value, tuple):
        copies = map(_copied, value)
        return value._make(copies) if hasattr(value, "_make") else tuple(copies)
    return value.clone() if isinstance(value, torch.Tensor) else value


def measured_file(device: torch.device) -> Path:
    """Where the package keeps the configs measured on this model of GPU."""
    return MEASURED / (torch.cuda.get_device_name(device).replace(" ", "-").replace("/", "-") + ".json")


@functools.cache
def measured_configs(device: torch.device) -> dict[str, dict[str, Config]]:
    """Shipped configs by kernel and variant; empty for a GPU on which none were measured."""
    path = measured_file(device)
    return json.loads(path.read_bytes()) if path.exists() else {}
