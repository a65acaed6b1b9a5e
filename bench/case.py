"""What a benchmark case is. Each module of `bench.cases` lists its cases in `CASES`."""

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
    """One piece of work at one size. Its contenders are tridet's `variants` and the peers that they are compared with.

    Args:
        build: `build(contender, s, **options)` makes seeded inputs and returns the call to time. It must be picklable.
        parameters: Those in `SETTING_KEYS` make the `Setting`, `s`. The others are `options`.
        gpu: The peers on a GPU, each with the target speed-up over it, or None. Empty to leave the case out.
        cpu: Likewise without a GPU.
        variants: The forms in which tridet does the work, such as an accelerated model and tridet's own.
        without_target: The `variants` that are timed beside the peers, but not held to the targets.
        stage: The stage of `python -m bench.run` that times it.
        headline: On a GPU, `pytest --benchmark-only` times it by default, and it moves to the first stage.
        cpu_headline: Without a GPU, `pytest --benchmark-only` times it by default.
        memory_target: On a GPU, the largest share of a peer's peak memory that tridet should need.
        graphs: Every contender replays CUDA graphs.
        min_bytes: The memory traffic that any implementation needs, for the share of copy bandwidth reached.
        seconds: The time planned for it on a GPU, with compiling, if it is not that of an op.
    """

    name: str
    build: Callable[..., Callable[[], object]]
    parameters: dict[str, Any]
    gpu: dict[str, float | None] = field(default_factory=dict)
    cpu: dict[str, float | None] = field(default_factory=dict)
    variants: tuple[str, ...] = ("tridet",)
    without_target: tuple[str, ...] = ()
    stage: str = "ops"
    headline: bool = False
    cpu_headline: bool = False
    memory_target: float | None = None
    graphs: bool = False
    min_bytes: int = 0
    seconds: int | None = None

    def peers(self, device):
        return self.gpu if device.type == "cuda" else self.cpu

    def is_headline(self, device):
        return self.headline if device.type == "cuda" else self.cpu_headline

    def make_call(self, contender, device):
        torch.manual_seed(0)
        options = dict(self.parameters)
        shared = {key: options.pop(key) for key in SETTING_KEYS if key in options}
        return self.build(contender, setting(device, **{"images": 1} | shared), **options)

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
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return [case for name in names for case in importlib.import_module(f"bench.cases.{name}").CASES]
