"""Finding out whether the user has replaced a method of a stock class, or a torchvision function that it calls.

Fused code stands in for that class, and so would pass over the replacement in silence. The functions are found by
following the names in the methods' code, so no list of them can fall behind torchvision.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

_TRUSTED = {"torch", "torchvision", "tridet"}  # tridet's drop-ins give the same results
_NOT_IN_FORWARD = {"__init__", "__repr__", "_load_from_state_dict"}
# tridet calls these itself, where torchvision would.
_STILL_CALLED = {"maskrcnn_loss", "maskrcnn_inference", "keypointrcnn_loss", "keypointrcnn_inference"}


class _Search:
    """The first replacement that a class's methods can reach, and what was read to find it."""

    def __init__(self, kind: type) -> None:
        self.read: dict[tuple[int, str], Mapping[str, Any]] = {}  # the namespace of each name that was looked up
        self.classes: list[Mapping[str, Any]] = []
        self.seen: set[object] = set()
        self.found = next(self._in_class(kind), None)
        self.getters = [namespace.get for namespace in self.read.values()]
        self.names = [name for _, name in self.read]
        self.state = self.current_state()

    def current_state(self) -> list[Any]:
        """What those names stand for now, and the sizes of the classes, to which a method may have been added."""
        return [*map(operator.call, self.getters, self.names), *map(len, self.classes)]

    def _in_class(self, kind: type) -> Iterator[str]:
        for base in kind.__mro__:
            if _package(base.__module__) not in ("torch", "torchvision") or base is nn.Module or base in self.seen:
                continue
            self.seen.add(base)
            self.classes.append(vars(base))
            for name, value in vars(base).items():
                used = name not in _NOT_IN_FORWARD if _package(base.__module__) == "torchvision" else "forward" in name
                if used and callable(value):
                    self.read[id(base), name] = vars(base)
                    yield from self._in_value(name, value, f"{base.__name__}.{name}")

    def _in_value(self, name: str, value: Any, label: str) -> Iterator[str]:
        if isinstance(value, FunctionType):
            if not is_stock(name, value):
                yield label
            elif _package(value.__module__) == "torchvision":
                yield from self._in_function(inspect.unwrap(value))
        elif isinstance(value, type | ModuleType):
            package = _package(value.__module__ if isinstance(value, type) else value.__name__)
            if package not in _TRUSTED and package not in sys.stdlib_module_names:
                yield label
            elif isinstance(value, type) and package == "torchvision":
                yield from self._in_class(value)
        elif not isinstance(value, int | float | str | None) and type(value).__module__ != "typing":
            yield label

    def _in_function(self, function: FunctionType) -> Iterator[str]:
        if function in self.seen:
            return
        self.seen.add(function)
        names = sorted(set(_names(function.__code__)) - _STILL_CALLED)
        namespaces = [function.__globals__]
        for namespace in namespaces:  # grows by the modules that it names, as in `box_ops.batched_nms`
            for name in [name for name in names if name in namespace]:
                self.read[id(namespace), name] = namespace
                value = namespace[name]
                yield from self._in_value(name, value, name)
                if isinstance(value, ModuleType) and value.__name__.startswith("torchvision."):
                    namespaces += [vars(value)] if all(vars(value) is not known for known in namespaces) else []


@torch.compiler.assume_constant_result
def is_stock(name: str, function: object) -> bool:
    """Whether it is the function of that name from PyTorch, torchvision or tridet, and not a wrapper around it."""
    if not isinstance(function, FunctionType):
        return False
    return function.__name__ == name and _package(function.__globals__.get("__name__", "")) in _TRUSTED


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _package(module: str) -> str:
    return module.partition(".")[0]


_searches: dict[type, _Search] = {}


@torch.compiler.assume_constant_result
def replaced_function(kind: type) -> str | None:
    """The name of a replaced method of `kind` or of a replaced function that it calls, if there is one."""
    search = _searches.get(kind)
    if search is None or search.state != search.current_state():
        search = _searches[kind] = _Search(kind)
    return search.found
