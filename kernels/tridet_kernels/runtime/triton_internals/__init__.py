"""Every use of Triton's private API. Triton's public launch path takes several times as long as a small kernel runs.

Private calls can change their meaning and keep their names, so they are made only on the versions that tridet has been
tested with. On any other, `IS_KNOWN` is false and kernels take the public path in their default configs.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import triton

Config = dict[str, Any]  # a `triton.Config` as a launch's keywords
Grid = tuple[int, ...] | Callable[[Config], tuple[int, ...]]

NEWEST_KNOWN = (3, 8)
# The GPU's cycles of waiting before each timed launch. Without them, the host's time to launch would decide the race.
_HEAD_START = 500_000
_COMPILING = "tridet is compiling its kernels, which can take a minute. Triton keeps them on disk for later runs."


def _private(path: str, fallback: Any = None) -> Any:
    """`triton.<path>`, or `fallback` if this version has no such name."""
    try:
        return operator.attrgetter(path)(triton)
    except AttributeError:
        return fallback


_NEEDED = ("JITFunction.create_binder", "compiler.CompiledKernel.run", "knobs.compilation.scope", "runtime.driver")
_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
IS_KNOWN = _VERSION <= NEWEST_KNOWN and all(_private(name) is not None for name in _NEEDED)
INTERPRETING: bool = _private("knobs.runtime.interpret", os.environ.get("TRITON_INTERPRET") == "1")
_driver = _private("runtime.driver")


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger("tridet").warning(message)


def repaired_interpreter() -> contextlib.AbstractContextManager[None]:
    """A context in which the interpreter computes what a GPU computes, if this version has the names to repair."""
    try:
        from tridet_kernels.runtime.triton_internals import interpreter

        return interpreter.repaired(interpreter.repairs())
    except (ImportError, AttributeError):
        say_once(f"tridet cannot repair the interpreter of Triton {triton.__version__}, which may get bfloat16 wrong.")
        return contextlib.nullcontext()


# The rest may be used only if `IS_KNOWN`.


def current_device() -> Any:
    return _driver.active.get_current_device()


def make_binder(fn: Any) -> Callable[..., tuple[dict[str, Any], list[Any], Any]]:
    """A function from a call to its arguments by name, and to all about them that Triton compiles anew for."""
    return fn.create_binder()[-1]


class Binary:
    """A kernel compiled for the current device, one config and one kind of arguments."""

    def __init__(self, fn: Any, arguments: dict[str, Any], config: Config, options: dict[str, Any]) -> None:
        self._compiled = fn.run(grid=(1,), warmup=True, **arguments, **config, **options)  # unloads its code if freed
        self._run = self._compiled.run  # loads the code, and so sets `function`
        self._handles = self._compiled.function, self._compiled.packed_metadata, None, None, None
        self.config = config
        self.device = current_device()
        # For NVIDIA, Triton looks only at a tensor's dtype and alignment. For AMD it uses 32-bit offsets under 2 GiB.
        self.fits_any_size: bool = _driver.active.get_current_target().backend == "cuda"

    def launch(self, shape: Sequence[int], values: Iterable[Any]) -> None:
        """Launch on `device`, which must be the current one, with a value for each of the kernel's parameters."""
        self._run(*(*shape, 1, 1)[:3], _driver.active.get_current_stream(self.device), *self._handles, *values)

    def launch_if_current(self, x: int, y: int, values: Iterable[Any]) -> bool:
        """Launch only if `device` is the current one, and say whether it is."""
        active = _driver.active
        if active.get_current_device() != self.device:
            return False
        self._run(x, y, 1, active.get_current_stream(self.device), *self._handles, *values)
        return True


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Tell the user at the first kernel that is not in Triton's disk cache."""

    def announce(cache_hit: bool, **_: object) -> None:
        if not cache_hit:
            say_once(_COMPILING)

    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = triton.knobs.compilation.listener or announce
        yield


def fastest_config(
    fn: Any, configs: Sequence[triton.Config], variant: str, grid: Grid, keywords: dict[str, Any], on_gpu: bool
) -> triton.Config:
    """Time each config, unless Triton's disk cache has the times for this `variant`."""
    tuner = triton.autotune(configs, ["variant"], cache_results=True)(_Trial(fn, on_gpu))
    tuner.run(grid=grid, warmup=False, variant=variant, **keywords)
    return tuner.best_config


class _Trial:
    """A JIT function with one more argument, `variant`, since Triton's tuner cannot see dtypes inside tuples."""

    def __init__(self, fn: Any, on_gpu: bool) -> None:
        self.fn = fn
        self.arg_names = [*fn.arg_names, "variant"]
        self.sleep = getattr(torch.cuda, "_sleep", None) if on_gpu else None  # private, and only makes timings fairer

    def run(self, *, variant: str, **keywords: Any) -> Any:
        if self.sleep is not None:
            self.sleep(_HEAD_START)
        return self.fn.run(**keywords)
