"""Showing a Python function to `torch.compile`, `torch.export` and dispatch modes, as one op of `torch.ops.tridet`.

Every such op has the same schema. Its tensors, ints and floats travel as three flat lists, so that sizes may be
symbolic, and a JSON string says how they nest and holds the remaining constants.

A tracer only predicts each tensor's strides, and PyTorch's convolutions do not always keep to the prediction. Since
the traced code has chosen layouts by it, the predicted strides travel too, and a tensor that lacks them is copied.
"""

from __future__ import annotations

import functools
import json
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tridet.ops.layout import with_strides
from tridet.runtime.nested import map_tensors, tensors_in

_library = torch.library.Library("tridet", "FRAGMENT")
_SCHEMA = "(str nesting, Tensor[] tensors, SymInt[] ints, float[] floats) -> Tensor[]"


class TracedFunction:
    """Calls `function` through the op `torch.ops.tridet.<name>`.

    Args:
        allocate: Takes the same arguments, and returns empty results of the right shapes, strides and dtypes.
        opaque: Tracers call `allocate` in place of `function`. Otherwise only Dynamo stays out: autograd, and the
            tracers after Dynamo, see what `function` does.
    """

    def __init__(self, name: str, function: Callable[..., Any], allocate: Callable[..., Any], opaque: bool) -> None:
        _library.define(name + _SCHEMA)
        _library.impl(name, _unpacking(function), f"Composite{'Explicit' if opaque else 'Implicit'}Autograd")
        if opaque:
            torch.library.register_fake(f"tridet::{name}", _unpacking(allocate), lib=_library)
        self.op = getattr(torch.ops.tridet, name).default
        self.allocate = allocate

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        flat: dict[str, list[Any]] = {"tensor": [], "int": [], "float": []}
        nesting = _pack((arguments, list(options.items())), flat)
        results = self.op(nesting, flat["tensor"], flat["int"], flat["float"])
        remaining = iter(results)
        return map_tensors(lambda _: next(remaining), self.allocate(*arguments, **options))


def _pack(value: Any, flat: dict[str, list[Any]]) -> str:
    """Append the tensors and numbers in `value` to `flat`, and describe the rest. Dynamo cannot trace `json.dumps`."""
    if value is None:
        return "null"
    if isinstance(value, (bool, torch.SymBool)):
        return "true" if value else "false"
    if isinstance(value, str):
        return f'["str", "{value}"]'
    if isinstance(value, torch.dtype):
        return f'["dtype", "{value}"]'
    if isinstance(value, (tuple, list)):
        kind = " ".join(["named", *value._fields]) if hasattr(value, "_fields") else "tuple"
        return "[" + ", ".join([f'"{kind}"', *[_pack(item, flat) for item in value]]) + "]"
    if isinstance(value, Tensor):
        flat["tensor"].append(value)
        flat["int"] += value.stride()
        return '["tensor"]'
    kind = "int" if isinstance(value, (int, torch.SymInt)) else "float"
    flat[kind].append(value)
    return f'["{kind}"]'


def _unpack(description: Any, flat: dict[str, Iterator[Any]]) -> Any:
    if not isinstance(description, list):
        return description
    kind, *contents = description
    if kind == "tensor":
        tensor = next(flat["tensor"])
        return with_strides(tensor, [next(flat["int"]) for _ in tensor.shape])
    if kind in flat:
        return next(flat[kind])
    if kind == "str":
        return contents[0]
    if kind == "dtype":
        return getattr(torch, contents[0].removeprefix("torch."))
    items = [_unpack(item, flat) for item in contents]
    return tuple(items) if kind == "tuple" else _named_tuple(kind)(*items)


_parse = functools.lru_cache(1024)(json.loads)


@functools.cache
def _named_tuple(kind: str) -> Any:
    return namedtuple("Named", kind.split()[1:])


def _unpacking(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def call(nesting: str, tensors: list[Tensor], ints: list[int], floats: list[float]) -> list[Tensor]:
        flat: dict[str, Iterator[Any]] = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}
        arguments, options = _unpack(_parse(nesting), flat)
        return tensors_in(function(*arguments, **dict(options)))

    return call
