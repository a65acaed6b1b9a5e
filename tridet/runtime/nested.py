"""Tensors in any nesting of tuples, named tuples, lists and dicts. PyTorch's own functions for this are private."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors_in(nest: object) -> list[Tensor]:
    """The tensors, in order."""
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, (tuple, list)):
        return [tensor for item in nest for tensor in tensors_in(item)]
    return [nest] if isinstance(nest, Tensor) else []


def map_tensors(function: Callable[[Tensor], object], nest: Any) -> Any:
    """The same nesting, with `function(tensor)` in place of each tensor."""
    if isinstance(nest, dict):
        return {key: map_tensors(function, item) for key, item in nest.items()}
    if isinstance(nest, (tuple, list)):
        items = [map_tensors(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest) if isinstance(nest, Tensor) else nest
