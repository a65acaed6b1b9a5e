"""How every kernel is declared, compiled and launched."""

from __future__ import annotations

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
import triton

from tridet_kernels.runtime import triton_internals, tuning
from tridet_kernels.runtime.triton_internals import INTERPRETING, Binary, Config, Grid, current_device

# A launch of fewer programs leaves multiprocessors idle under any config, so timing it would tune on noise.
TUNING_PROGRAMS = 256
KERNELS: dict[str, Kernel] = {}
_deterministic = torch.are_deterministic_algorithms_enabled
# Held while compiling, tuning or interpreting. Triton does all three in global state that it does not guard.
_triton_lock = threading.RLock()
_UNKNOWN_TRITON = f"tridet has not met Triton {triton.__version__}, so it launches kernels more slowly, and untuned."

# An op's named tuples, which are defined in `tridet` and so cannot be imported here: its results, and its gradients.
Results = Any
Gradients = Any

# The binaries for one place in a program, at which every launch of a kernel has the same kind of arguments.
LaunchCache = dict[Any, Any]  # a caller may also keep further caches in it, under its own keys


class Kernel(tuning.Tunable):
    """A JIT function and its configs. Launch it as `kernel[grid](*arguments, **keywords)`.

    The first parameter is the tensor, or tuple of tensors, whose dtype and device matter. `grid` may be a function of
    the config.
    """

    def __init__(self, function: Any, configs: Sequence[triton.Config], in_place: Sequence[str], exact: bool) -> None:
        super().__init__(function, configs, in_place, exact)
        self._blocks: Config = self.configs[0].kwargs
        self._block_values = tuple(self._blocks.values())  # a binary has its own built in, and ignores these
        self._binaries: dict[tuple[Any, ...], Binary] = {}
        self._caches: dict[Hashable, LaunchCache] = defaultdict(dict)
        self._bind: Callable[..., Any] = self._bind_first

    def __getitem__(self, grid: Grid) -> Callable[..., object]:
        return functools.partial(self.launch, grid)

    def launch(self, grid: Grid, /, *arguments: Any, **keywords: Any) -> Binary | None:
        """Launch, compiling first if need be. Returns the binary if another launch of this kind may reuse it."""
        shape = grid(self.default) if callable(grid) else grid
        programs = math.prod(shape)
        if programs == 0:
            return None
        if INTERPRETING or not triton_internals.IS_KNOWN:
            self._launch_publicly(shape, arguments, keywords)
            return None
        named, specialization, _ = self._bind(*arguments, **keywords, **self._blocks)
        values = named.values()
        first = next(iter(values))
        if isinstance(first, tuple):
            first = first[0]
        index = first.get_device()
        device = current_device()
        if index >= 0 and index != device:  # Triton launches on the current device, wherever the data is
            with torch.cuda.device(index):
                self.launch(grid, *arguments, **keywords)
            return None
        tunable = programs >= TUNING_PROGRAMS and not _deterministic()
        key = (device, tunable, *specialization)
        cached = self._binaries.get(key)
        binary = cached or self._compile(key, tunable, first, grid, named)
        if binary.config is not self.default and callable(grid):
            shape = grid(binary.config)
        binary.launch(shape, values)
        return cached or self._binaries.get(key)

    def launch_at(self, cache: LaunchCache, grid: tuple[int, int], *arguments: Any) -> None:
        """`launch`, without looking at the arguments again, which takes half of its time.

        The caller guarantees that all launches with one `cache` agree in their constants, absent arguments and tuple
        lengths, and in their tensors' device, dtypes and alignment. The grid cannot depend on the config.
        """
        x, y = grid
        key = self, x * y >= TUNING_PROGRAMS and not _deterministic()
        binary = cache.get(key)
        if binary is not None and x and binary.launch_if_current(x, y, arguments + self._block_values):
            return
        binary = self.launch(grid, *arguments)
        if binary is not None and binary.fits_any_size:
            cache[key] = binary

    def launch_as(self, kind: Hashable, programs: int, *arguments: Any) -> None:
        """`launch_at`, with one cache for each `kind`, which must tell apart all that `launch_at` asks to agree."""
        self.launch_at(self._caches[kind], (programs, 1), *arguments)

    def _launch_publicly(self, shape: tuple[int, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Through Triton's own launch path, in the default config."""
        first = arguments[0] if arguments else keywords[self.parameters[0]]
        if not INTERPRETING:
            triton_internals.say_once(_UNKNOWN_TRITON)
        device = torch.cuda.device_of(first[0] if isinstance(first, tuple) else first)
        with _triton_lock, triton_internals.repaired_interpreter() if INTERPRETING else device:
            self.fn[shape](*arguments, **keywords, **self.default, **self.options)

    def _bind_first(self, *arguments: Any, **keywords: Any) -> Any:
        """Making the binder starts Triton's driver, so it waits for the first launch."""
        with _triton_lock:
            self._bind = triton_internals.make_binder(self.fn)
        return self._bind(*arguments, **keywords)

    def _compile(
        self, key: tuple[Any, ...], tunable: bool, first: torch.Tensor, grid: Grid, named: dict[str, Any]
    ) -> Binary:
        arguments = {name: value for name, value in named.items() if name not in self._blocks}
        with _triton_lock, triton_internals.announcing_compilation():
            if key in self._binaries:  # another thread had the lock first
                return self._binaries[key]
            chosen = tuning.choose(self, first, grid, arguments) if tunable and self.configs[1:] else self.default
            binary = Binary(self.fn, arguments, chosen or self.default, self.options)
            if chosen is not None:
                self._binaries[key] = binary
        return binary


def kernel(*configs: triton.Config, in_place: Sequence[str] = (), exact: bool = False) -> Callable[[Any], Kernel]:
    """Declare a kernel. Parameters annotated `tl.int32` or `tl.int64` never cause a recompile.

    Args:
        configs: Candidates for tuning. The first is the default.
        in_place: Tensor parameters that the kernel both reads and writes.
        exact: Do not fuse multiply and add. For kernels whose comparisons pick an index.
    """

    def declare(function: Any) -> Kernel:
        KERNELS[function.__name__] = Kernel(function, configs or [triton.Config({})], in_place, exact)
        return KERNELS[function.__name__]

    return declare


def kind_of(tensors: Iterable[torch.Tensor]) -> tuple[Hashable, ...]:
    """For `launch_as`: what Triton compiles anew for, of each tensor. One that was just allocated is always aligned."""
    return tuple([(tensor.dtype, tensor.data_ptr() % 16) for tensor in tensors])


def warps(*counts: int) -> list[triton.Config]:
    """Configs that differ only in their number of warps."""
    return [triton.Config({}, num_warps=count) for count in counts]


def cdiv(size: int, block: int) -> int:
    """Blocks needed to cover `size`. On the host, `triton.cdiv` costs microseconds a call."""
    return (size + block - 1) // block


def power_of_two(size: int) -> int:
    """The least one that is at least `size`."""
    return 1 << (size - 1).bit_length()
