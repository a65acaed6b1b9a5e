"""Overriding an object's methods in a way that its copies and pickles do not inherit.

Ultralytics pickles whole networks, and its checkpoints must open where tridet is not installed.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

OWN_ATTRIBUTE = "_tridet"  # begins the names of what tridet keeps on a swapped object


class Traceless:
    """The base of each set of overrides. A copy or a pickle of a swapped object has the stock class."""

    stock_class: ClassVar[Any]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        state: Any = self.__getstate__()
        state = {name: value for name, value in state.items() if not name.startswith(OWN_ATTRIBUTE)}
        return object.__new__, (self.stock_class,), state


@functools.cache
def _subclass(stock: type, overrides: type[Traceless], below: type) -> type:
    attributes = {"stock_class": stock, "__module__": overrides.__module__}
    layer = type(below.__name__, (overrides, below), attributes)
    return layer if below is stock else type(stock.__name__, (stock, layer), attributes)


def swap(part: object, overrides: type[Traceless], below: type | None = None) -> None:
    """Put `overrides` just before the base class `below` in the order of `part`'s classes, or before them all."""
    if not isinstance(part, Traceless):
        part.__class__ = _subclass(type(part), overrides, below or type(part))


def unswap(part: object, overrides: type[Traceless]) -> None:
    if isinstance(part, overrides):
        for name in [name for name in vars(part) if name.startswith(OWN_ATTRIBUTE)]:
            del vars(part)[name]
        part.__class__ = part.stock_class


def is_ultralytics(definition: object) -> bool:
    """Whether a class or a function was defined by Ultralytics."""
    return str(getattr(definition, "__module__", "")).startswith("ultralytics.")
