"""How every kernel is declared, configured and launched."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

INTERPRETING: bool = triton.knobs.runtime.interpret
# A launch of fewer programs leaves multiprocessors idle under any config, so timing it would tune on noise.
TUNING_PROGRAMS = 256
MEASURED = Path(__file__).with_name("measured")
KERNELS: dict[str, Kernel] = {}

Grid = tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]]


class Kernel:
    """A JIT function and its configs. Launch it as `kernel[grid](*arguments, **constants)`.

    Run-time arguments are positional, and the first is the tensor (or tuple of tensors) whose dtype and device
    matter. Constants are keywords. The tuning key is those two, which arguments are None, and whether the
    launch is small or large.
    """

    def __init__(self, fn: Any, configs: Sequence[triton.Config], in_place: Sequence[str], exact: bool) -> None:
        self.fn, self.configs, self.in_place = fn, list(configs), in_place
        self.options = {"enable_fp_fusion": False} if exact else {}
        self.default = self.configs[0].all_kwargs()
        self.tuned: dict[tuple[Any, ...], dict[str, Any]] = {}

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return functools.partial(self.launch, grid)

    def launch(self, grid: Grid, *arguments: Any, **constants: Any) -> None:
        shape = grid(self.default) if callable(grid) else grid
        programs = functools.reduce(int.__mul__, shape)
        if programs == 0:
            return
        if INTERPRETING:
            from tridet_kernels.interpreter import repaired

            with repaired():
                self.fn.run(*arguments, grid=shape, warmup=False, **constants, **self.default, **self.options)
            return
        first = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
        with torch.cuda.device(first.get_device()):  # Triton launches on the current device, wherever the data is
            config = self.choose(first, programs, grid, arguments, constants)
            self.fn.run(*arguments, grid=grid, warmup=False, **constants, **config, **self.options)

    def choose(
        self, first: torch.Tensor, programs: int, grid: Grid, arguments: tuple[Any, ...], constants: dict[str, Any]
    ) -> dict[str, Any]:
        """The config for this launch, tuning first if it is the first large one of its kind."""
        if programs < TUNING_PROGRAMS or len(self.configs) == 1 or torch.are_deterministic_algorithms_enabled():
            return self.default
        absent = tuple([index for index, value in enumerate(arguments) if value is None])
        key = (first.device, first.dtype, ("absent", absent), *constants.items())
        if key not in self.tuned:
            shipped = measured_configs(first.device).get(self.fn.__name__, {}).get(variant_name(key))
            if shipped is not None and shipped in [config.all_kwargs() for config in self.configs]:
                self.tuned[key] = shipped
            elif torch.cuda.is_current_stream_capturing():
                return self.default
            else:
                self.tuned[key] = self._autotune(variant_name(key), grid, arguments, constants)
        return self.tuned[key]

    def _autotune(
        self, variant: str, grid: Grid, arguments: tuple[Any, ...], constants: dict[str, Any]
    ) -> dict[str, Any]:
        tuner = triton.autotune(self.configs, ["variant"], cache_results=True)(_Trial(self.fn))
        # An in-place kernel is tuned on copies: the tuner's own `restore_value` cannot see inside tuples.
        copies = [
            _copied(value) if name in self.in_place else value for name, value in zip(self.fn.arg_names, arguments)
        ]
        tuner.run(*copies, grid=grid, warmup=False, variant=variant, **constants, **self.options)
        return dict(tuner.best_config.all_kwargs())


def _copied(value: Any) -> Any:
    return tuple(map(torch.clone, value)) if isinstance(value, tuple) else value.clone()


class _Trial:
    """A JIT function with one more argument, `variant`, since Triton's tuner cannot see dtypes inside tuples."""

    def __init__(self, fn: Any) -> None:
        self.fn, self.arg_names = fn, [*fn.arg_names, "variant"]

    def run(self, *arguments: Any, variant: str, **keywords: Any) -> Any:
        return self.fn.run(*arguments, **keywords)


def kernel(*configs: triton.Config, in_place: Sequence[str] = (), exact: bool = False) -> Callable[[Any], Kernel]:
    """Declare a kernel. Parameters annotated `tl.int32` or `tl.int64` never cause a recompile.

    Args:
        configs: Candidates for tuning. The first is the default.
        in_place: Tensor parameters that the kernel both reads and writes.
        exact: Do not fuse multiply and add. For kernels whose comparisons pick an index.
    """

    def declare(function: Any) -> Kernel:
        annotations = inspect.get_annotations(function)
        sizes = [name for name, annotation in annotations.items() if str(annotation).endswith(("int32", "int64"))]
        compiled = triton.jit(function, do_not_specialize=sizes)
        KERNELS[function.__name__] = Kernel(compiled, configs or [triton.Config({})], in_place, exact)
        return KERNELS[function.__name__]

    return declare


def warps(*counts: int) -> list[triton.Config]:
    """Configs that differ only in their number of warps."""
    return [triton.Config({}, num_warps=count) for count in counts]


def cdiv(size: int, block: int) -> int:
    """Blocks needed to cover `size`. On the host, `triton.cdiv` costs microseconds a call."""
    return (size + block - 1) // block


def power_of_two(size: int) -> int:
    """The least one that is at least `size`."""
    return 1 << (size - 1).bit_length()


def variant_name(key: tuple[Any, ...]) -> str:
    _, dtype, *constants = key
    return " ".join([str(dtype), *(f"{name}={value}" for name, value in constants)])


def measured_file(device: torch.device) -> Path:
    """Where the package keeps the configs measured on this model of GPU."""
    return MEASURED / (torch.cuda.get_device_name(device).replace(" ", "-").replace("/", "-") + ".json")


@functools.cache
def measured_configs(device: torch.device) -> dict[str, dict[str, dict[str, Any]]]:
    """Shipped configs by kernel and variant; empty for a GPU on which none were measured."""
    path = measured_file(device)
    return json.loads(path.read_bytes()) if path.exists() else {}


def tuned_configs() -> dict[str, dict[str, dict[str, Any]]]:
    """The configs that this process has settled on, in the form of `measured_configs`."""
    return {
        name: {variant_name(key): config for key, config in declared.tuned.items()}
        for name, declared in KERNELS.items()
        if declared.tuned
    }
