"""A cache for argument checks whose outcome depends on the tensors' shapes alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

_MOST_REMEMBERED = 256

Result = TypeVar("Result")


def remembered_by_shape(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function that checks lists of tensors and reads only their shapes, dtypes and devices."""
    results: dict[Hashable, Result] = {}

    @functools.wraps(function)
    def remembered(*arguments: Any) -> Result:
        if torch.compiler.is_compiling():
            return function(*arguments)
        try:
            key = tuple(map(_described, arguments))
            result = results.get(key)
        except (AttributeError, TypeError):  # bad input, which `function` names; or an argument without a key
            return function(*arguments)
        if result is None:
            if len(results) >= _MOST_REMEMBERED:
                results.clear()
            result = results[key] = function(*arguments)
        return result

    return remembered


def _described(argument: Any) -> Hashable:
    """A lone tensor or a list of scalar ones, such as strides, is read for its values, and so has no key."""
    is_list = isinstance(argument, (list, tuple))
    first = argument[0] if is_list and argument else argument
    if not isinstance(first, Tensor):
        return tuple(argument) if is_list else argument
    if not is_list or first.numel() == 1:
        raise TypeError("its values may matter")
    return tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in argument])
