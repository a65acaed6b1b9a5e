"""How every kernel is declared, compiled and launched."""

from __future__ import annotations

import functools
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import driver

from tridet_kernels.runtime import tuning
from tridet_kernels.runtime.tuning import Config, Grid

INTERPRETING: bool = triton.knobs.runtime.interpret
# A launch of fewer programs leaves multiprocessors idle under any config, so timing it would tune on noise.
TUNING_PROGRAMS = 256
KERNELS: dict[str, Kernel] = {}
_deterministic = torch.are_deterministic_algorithms_enabled

# An op's named tuples, which are defined in `tridet` and so cannot be imported here: its results, and its gradients.
Results = Any
Gradients = Any


class Binary(NamedTuple):
    """A kernel compiled for one device, one config and one kind of arguments."""

    config: Config
    run: Callable[..., None]
    handles: tuple[Any, ...]  # what `run` takes between the stream and the kernel's arguments
    device: Any


# The binaries for one place in a program, at which every launch of a kernel has the same kind of arguments.
LaunchCache = dict[Any, Any]
Site = LaunchCache


class Kernel(tuning.Tunable):
    """A JIT function and its configs. Launch it as `kernel[grid](*arguments, **keywords)`.

    The first parameter is the tensor, or tuple of tensors, whose dtype and device matter. `grid` may be a function of
    the config. Triton's own launch path takes several times as long as a small kernel, so it is used only to compile.
    """

    def __init__(self, fn: Any, configs: Sequence[triton.Config], in_place: Sequence[str], exact: bool) -> None:
        super().__init__(fn, configs, in_place, exact)
        self._blocks: Config = self.configs[0].kwargs
        self._block_values = tuple(self._blocks.values())  # a binary has its own built in, and ignores these
        self._binaries: dict[tuple[Any, ...], Binary] = {}

    def __getitem__(self, grid: Grid) -> Callable[..., object]:
        return functools.partial(self.launch, grid)

    @functools.cached_property
    def _bind(self) -> Callable[..., Any]:
        """Triton's function from a call to its arguments by name, and to all about them that it compiles anew for."""
        return self.fn.create_binder()[-1]

    def launch(self, grid: Grid, /, *arguments: Any, **keywords: Any) -> Binary | None:
        """Returns the binary, if it would serve a like launch again."""
        shape = grid(self.default) if callable(grid) else grid
        programs = math.prod(shape)
        if programs == 0:
            return None
        if INTERPRETING:
            from tridet_kernels.runtime.interpreter import repaired

            with repaired():
                self.fn.run(*arguments, grid=shape, warmup=False, **keywords, **self.default, **self.options)
            return None
        named, specialization, _ = self._bind(*arguments, **keywords, **self._blocks)
        values = named.values()
        first = next(iter(values))
        if isinstance(first, tuple):
            first = first[0]
        active, index = driver.active, first.get_device()
        device = active.get_current_device()
        if index >= 0 and index != device:  # Triton launches on the current device, wherever the data is
            with torch.cuda.device(index):
                self.launch(grid, *arguments, **keywords)
            return None
        tunable = programs >= TUNING_PROGRAMS and not _deterministic()
        key = (device, tunable, *specialization)
        binary = self._binaries.get(key)
        config, run, handles, _ = binary or self._compile(key, tunable, first, grid, named)
        if config is not self.default and callable(grid):
            shape = grid(config)
        run(*(*shape, 1, 1)[:3], active.get_current_stream(device), *handles, *values)
        return binary or self._binaries.get(key)

    def launch_at(self, cache: LaunchCache, grid: tuple[int, int], *arguments: Any) -> None:
        """`launch`, without looking at the arguments again, which takes half of its time.

        The caller guarantees that all launches with one `cache` agree in their constants, absent arguments and tuple
        lengths, and in their tensors' device, dtypes and alignment. The grid cannot depend on the config.
        """
        x, y = grid
        key = self, x * y >= TUNING_PROGRAMS and not _deterministic()
        binary = cache.get(key)
        if binary is not None and x and (active := driver.active).get_current_device() == binary.device:
            stream = active.get_current_stream(binary.device)
            binary.run(x, y, 1, stream, *binary.handles, *arguments, *self._block_values)
        elif binary := self.launch(grid, *arguments):
            cache[key] = binary

    def _compile(
        self, key: tuple[Any, ...], tunable: bool, first: torch.Tensor, grid: Grid, named: dict[str, Any]
    ) -> Binary:
        arguments = {name: value for name, value in named.items() if name not in self._blocks}
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.listener = triton.knobs.compilation.listener or _announce
            chosen = tuning.choose(self, first, grid, arguments) if tunable and self.configs[1:] else self.default
            config = chosen or self.default
            compiled = self.fn.run(grid=grid, warmup=True, **arguments, **config, **self.options)
        run = compiled.run  # loads the code, and so sets `function`
        binary = Binary(config, run, (compiled.function, compiled.packed_metadata, None, None, None), device=key[0])
        if chosen is not None:
            self._binaries[key] = binary
        return binary


def _announce(cache_hit: bool, **_: object) -> None:
    if not cache_hit:
        _say_compiling()


@functools.cache
def _say_compiling() -> None:
    logging.getLogger("tridet").warning(
        "tridet is compiling its kernels, which can take a minute. Triton keeps them on disk for later runs."
    )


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
