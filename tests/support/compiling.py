"""Records kernel launches, and compiles them for GPUs that are not present.

Interpreting leaves `triton.language` patched, so the compiling happens in another process.
"""

import importlib
import inspect
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch

SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}


class Pointer(NamedTuple):
    dtype: torch.dtype
    aligned: bool


class Launch(NamedTuple):
    """A launch, reduced to what Triton compiles anew for."""

    module: str
    name: str
    arguments: tuple
    constants: tuple


class Compiled(NamedTuple):
    shared_bytes: int
    spill_bytes: int
    ptx: str
    triton: str  # the version that compiled it


def _map(function, value):
    if isinstance(value, tuple) and not isinstance(value, Pointer):
        items = [_map(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return function(value)


def _reduce(value):
    if isinstance(value, torch.Tensor):
        return Pointer(value.dtype, value.data_ptr() % 16 == 0)
    if type(value) is int and value != 1:
        return (16 if abs(value) < 2**31 else 2**32) + (value % 16 != 0)
    return 0.5 if isinstance(value, float) else value


def _rebuild(value):
    return torch.empty(32, dtype=value.dtype)[0 if value.aligned else 1 :] if isinstance(value, Pointer) else value


@contextmanager
def recording():
    """Yield a set that fills with the launches made inside the block. No kernel runs, so results hold anything."""
    from tridet_kernels.runtime.launch import Kernel

    launches = set()

    def record(kernel, grid, /, *arguments, **keywords):
        function = kernel.fn.fn
        signature = inspect.signature(function)
        reduced, constants = [], []
        for name, value in signature.bind_partial(*arguments, **keywords).arguments.items():
            annotation = str(signature.parameters[name].annotation)
            if annotation.endswith("constexpr"):
                constants.append((name, value))
            else:
                reduced.append((name, 17 if annotation.endswith(("int32", "int64")) else _map(_reduce, value)))
        launches.add(Launch(function.__module__, function.__name__, tuple(reduced), tuple(constants)))

    with patch.multiple(Kernel, launch=record, launch_at=lambda kernel, cache, *rest: record(kernel, *rest)):
        yield launches


def check_launch_caches(monkeypatch):
    """Make `launch_at` run nothing, and fail if one cache meets two variants. Returns the variants, by cache."""
    from tridet_kernels.runtime.launch import Kernel

    variants = {}

    def described(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return tuple(map(described, value)) if isinstance(value, tuple) else float if type(value) is float else value

    def check(kernel, cache, grid, *arguments):
        sizes = [hint in ("tl.int32", "tl.int64") for hint in kernel.fn.fn.__annotations__.values()]
        variant = [described(value) for value, is_size in zip(arguments, sizes) if not is_size]
        first, _ = variants.setdefault((kernel, id(cache)), (variant, cache))  # holding the cache keeps its id unique
        assert first == variant, kernel.fn.fn.__name__

    monkeypatch.setattr(Kernel, "launch_at", check)
    return variants


def launches_of(workload, setting):
    call = workload.build(setting)
    with recording() as launches:
        call()
    return launches


def all_kernels():
    import tridet_kernels
    from tridet_kernels.runtime.launch import KERNELS

    for module in pkgutil.walk_packages(tridet_kernels.__path__, "tridet_kernels."):
        importlib.import_module(module.name)
    return dict(sorted(KERNELS.items()))


@contextmanager
def compiler(*first_paths):
    """Yield a function from a launch, a target and a config's index to a `Compiled`, or to the compiler's message."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join([*first_paths, *sys.path])}
    command = [sys.executable, "-c", "from tests.support.compiling import serve; serve()"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def compile_launch(*job):
            pickle.dump(job, server.stdin)
            server.stdin.flush()
            return pickle.load(server.stdout)

        yield compile_launch


class AbsentGPU:
    """The little of a driver that Triton needs in order to compile."""

    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        nvidia = self.name.startswith("sm_")
        return GPUTarget("cuda", int(self.name[3:]), 32) if nvidia else GPUTarget("hip", self.name, 64)

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return 0


def _compile(launch, target, config):
    import triton

    triton.runtime.driver.set_active(AbsentGPU(target))
    kernel = getattr(importlib.import_module(launch.module), launch.name)
    keywords = dict(launch.constants) | kernel.configs[config].all_kwargs() | kernel.options
    compiled = kernel.fn.run(grid=(1,), warmup=True, **dict(_map(_rebuild, launch.arguments)), **keywords)
    if "cubin" not in compiled.asm:
        return Compiled(compiled.metadata.shared, 0, "", triton.__version__)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", cubin.name], text=True)
    spill_bytes = int(re.search(r"STACK:(\d+)", usage)[1])
    return Compiled(compiled.metadata.shared, spill_bytes, compiled.asm["ptx"], triton.__version__)


def serve():
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # the compilers print
        while sys.stdin.buffer.peek(1):
            try:
                result = _compile(*pickle.load(sys.stdin.buffer))
            except Exception as error:
                result = f"{str(error)[-600:]}\n{str(error.__cause__ or '')[-600:]}"
            pickle.dump(result, replies)
            replies.flush()
