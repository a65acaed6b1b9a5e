"""Choosing a kernel's config: one measured on this model of GPU and shipped, or else the fastest here."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

Config = dict[str, Any]
Grid = tuple[int, ...] | Callable[[Config], tuple[int, ...]]
MEASURED = Path(__file__).with_name("measured")
# The GPU's cycles of waiting before each timed launch. Without them, the host's time to launch would decide the race.
_HEAD_START = 500_000


class Tunable:
    """A JIT function, its candidate configs, and the ones chosen so far. `launch.kernel` describes the arguments."""

    def __init__(self, fn: Any, configs: Sequence[triton.Config], in_place: Sequence[str], exact: bool) -> None:
        self.fn = fn
        self.configs = list(configs)
        self.in_place = in_place
        self.options = {"enable_fp_fusion": not exact}
        self.default: Config = self.configs[0].all_kwargs()
        self.tuned: dict[tuple[torch.device, str], Config] = {}  # by device and variant


def choose(kernel: Tunable, first: torch.Tensor, grid: Grid, arguments: dict[str, Any]) -> Config | None:
    """The config for large launches of this variant: this dtype, these constants and these absent arguments.

    Returns None if that needs timings while a CUDA graph is being captured, when none can be taken.
    """
    constants = {parameter.name for parameter in kernel.fn.params if parameter.is_constexpr}
    fixed = [f"{name}={value}" for name, value in arguments.items() if name in constants or value is None]
    variant = " ".join([str(first.dtype), *fixed])
    key = first.device, variant
    if key not in kernel.tuned:
        shipped = measured_configs(first.device).get(kernel.fn.__name__, {}).get(variant)
        if shipped is not None and shipped in [config.all_kwargs() for config in kernel.configs]:
            kernel.tuned[key] = shipped
        elif not torch.cuda.is_current_stream_capturing():
            kernel.tuned[key] = _fastest(kernel, first, variant, grid, arguments)
    return kernel.tuned.get(key)


def _fastest(kernel: Tunable, first: torch.Tensor, variant: str, grid: Grid, arguments: dict[str, Any]) -> Config:
    tuner = triton.autotune(kernel.configs, ["variant"], cache_results=True)(_Trial(kernel.fn, first.is_cuda))
    # An in-place kernel is tuned on copies: the tuner's own `restore_value` cannot see inside tuples.
    copies = {name: _copied(arguments[name]) for name in kernel.in_place}
    tuner.run(grid=grid, warmup=False, variant=variant, **arguments | copies, **kernel.options)
    return dict(tuner.best_config.all_kwargs())


def _copied(value: Any) -> Any:
    if isinstance(value, tuple):
        copies = map(_copied, value)
        return value._make(copies) if hasattr(value, "_make") else tuple(copies)
    return value.clone() if isinstance(value, torch.Tensor) else value


class _Trial:
    """A JIT function with one more argument, `variant`, since Triton's tuner cannot see dtypes inside tuples."""

    def __init__(self, fn: Any, on_gpu: bool) -> None:
        self.fn = fn
        self.on_gpu = on_gpu
        self.arg_names = [*fn.arg_names, "variant"]

    def run(self, *, variant: str, **keywords: Any) -> Any:
        if self.on_gpu:
            torch.cuda._sleep(_HEAD_START)
        return self.fn.run(**keywords)


def measured_file(device: torch.device) -> Path:
    """Where the package keeps the configs measured on this model of GPU."""
    return MEASURED / (torch.cuda.get_device_name(device).replace(" ", "-").replace("/", "-") + ".json")


@functools.cache
def measured_configs(device: torch.device) -> dict[str, dict[str, Config]]:
    """Shipped configs by kernel and variant; empty for a GPU on which none were measured."""
    path = measured_file(device)
    return json.loads(path.read_bytes()) if path.exists() else {}
