"""Standing in for `torchvision.ops`: its submodules, and input that only PyTorch's own machinery can serve."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
import torchvision.ops
from torch.fx import Proxy

from tridet.runtime.torch_internals import in_jit_trace

Function = TypeVar("Function", bound=Callable[..., Any])


def drop_in(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function stands for torchvision's `original`, which is held here in case the user rebinds it.

    Quantized tensors and `torch.jit.trace` go to the original. `torch.fx` records the call as one node.
    """

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not torch.compiler.is_compiling():
                for value in (*arguments, *keywords.values()) if keywords else arguments[:2]:
                    if isinstance(value, torch.Tensor):
                        if value.is_quantized or in_jit_trace():
                            return original(*arguments, **keywords)
                    elif isinstance(value, Proxy):
                        return value.tracer.create_proxy("call_function", call, arguments, keywords)
            return function(*arguments, **keywords)

        return cast(Function, call)

    return declare


def mirror_submodules(package_name: str) -> None:
    """Give a package each public submodule of `torchvision.ops`, such as `boxes`, with its drop-ins in place.

    As in torchvision, a function hides a module of its name, which `from ... import` still reaches.
    """
    package = sys.modules[package_name]
    drop_ins = {name: getattr(package, name) for name in torchvision.ops.__all__}
    for _, name, _ in pkgutil.iter_modules(torchvision.ops.__path__):
        original = sys.modules.get(f"torchvision.ops.{name}")
        if original is None or name.startswith("_"):
            continue
        mirror = sys.modules.setdefault(f"{package_name}.{name}", ModuleType(f"{package_name}.{name}"))
        for attribute, value in vars(original).items():
            if not attribute.startswith("__"):
                setattr(mirror, attribute, drop_ins.get(attribute, value))
        vars(package).setdefault(name, mirror)
