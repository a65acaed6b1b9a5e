"""What a benchmark case is. Each module of `bench.cases` lists its own in `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from bench.harness.inputs import setting

SETTING_KEYS = ("images", "size", "dtype", "channels_last", "boxes")
HALF = {"dtype": torch.bfloat16, "channels_last": True}  # what a GPU's convolutions give
OP_SECONDS = 3
COMPILED_OP_SECONDS = 6


@dataclass(frozen=True)
class Case:
    """One piece of work at one size, done in each of tridet's `ways` and by each peer. All these are contenders.

    Args:
        build: `build(contender, s, **options)` makes seeded inputs and returns the call to time. It must be picklable.
        parameters: Those in `SETTING_KEYS` make the `Setting`, `s`. The others are `options`.
        gpu: The peers on a GPU, each with the least speed-up wanted over it, or None. Empty to leave the case out.
        cpu: Likewise without a GPU.
        without_target: Those of the `ways` that are timed beside the peers, but not held to their speed-ups.
        stage: The stage of `python -m bench.run` that times it.
        headline: On a GPU, `pytest --benchmark-only` times it by default, and it moves to the first stage.
        cpu_headline: Without a GPU, `pytest --benchmark-only` times it by default.
        memory: On a GPU, the largest share wanted of the peers' peak memory.
        graphs: Every contender replays CUDA graphs.
        least_bytes: What any implementation must move, for the share of copy bandwidth reached.
        seconds: The time planned for it on a GPU, with compiling, if it is not that of an op.
    """

    name: str
    build: Callable[..., Callable[[], object]]
    parameters: dict[str, Any]
    gpu: dict[str, float | None] = field(default_factory=dict)
    cpu: dict[str, float | None] = field(default_factory=dict)
    ways: tuple[str, ...] = ("tridet",)
    without_target: tuple[str, ...] = ()
    stage: str = "ops"
    headline: bool = False
    cpu_headline: bool = False
    memory: float | None = None
    graphs: bool = False
    least_bytes: int = 0
    seconds: int | None = None

    def peers(self, device):
        return self.gpu if device.type == "cuda" else self.cpu

    def is_headline(self, device):
        return self.headline if device.type == "cuda" else self.cpu_headline

    def make_call(self, contender, device):
        torch.manual_seed(0)
        options = dict(self.parameters)
        chosen = {key: options.pop(key) for key in SETTING_KEYS if key in options}
        return self.build(contender, setting(device, **{"images": 1} | chosen), **options)

    @property
    def size(self):
        """The parameters, as text."""
        return ", ".join(_describe(key, value) for key, value in self.parameters.items() if value is not False)

    @property
    def title(self):
        """The name of its group of benchmarks. CUDA graphs are only ever compared with CUDA graphs."""
        return f"{self.name}, {self.size}" + (", CUDA graphs" if self.graphs else "")

    @property
    def planned_seconds(self):
        return self.seconds or OP_SECONDS + COMPILED_OP_SECONDS * ("compiled" in self.gpu)


def _describe(key, value):
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple):
        value = "x".join(map(str, value))
    return key.replace("_", " ") + ("" if value is True else f" {value}")


def all_cases():
    package = importlib.import_module("bench.cases")
    modules = [importlib.import_module(f"bench.cases.{found.name}") for found in pkgutil.iter_modules(package.__path__)]
    return [case for module in modules for case in module.CASES]
