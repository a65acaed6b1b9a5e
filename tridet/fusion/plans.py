"""Keeping what was read from a tree of modules for as long as nothing in it changes.

Users add hooks, replace parts and change settings at any time, so every forward pass must ask. Reading the tree again
would cost more than launching its kernels. Instead, a copy of each module's attributes is compared with the live ones,
which Python does in one call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from tridet.fusion.replaced import replaced_function
from tridet.fusion.swap import PLANS, is_foreign
from tridet.runtime.torch_internals import GLOBAL_HOOK_DICTS, KNOWS_MODULE_DICTS, child_modules, module_dicts

Plan = TypeVar("Plan")


def planned(owner: nn.Module, read: Callable[..., Plan], *options: Hashable) -> Plan:
    """`read(owner, *options)`, from the last call if it still holds. The plan must not refer to `owner` itself."""
    if torch.compiler.is_compiling() or not KNOWS_MODULE_DICTS:  # the compiler keeps its own guards
        return read(owner, *options)
    attributes = vars(owner)
    plans = attributes.get(PLANS)
    if plans is None or not plans.hold_for(owner):
        plans = attributes[PLANS] = _Plans(owner)
    key = (read, *options)
    if key not in plans.by_key:
        plans.by_key[key] = read(owner, *options)
    return plans.by_key[key]


class _Plans:
    """It refers to nothing that refers back to it, so a deleted model frees its memory at once."""

    def __init__(self, owner: nn.Module) -> None:
        self.by_key: dict[tuple[Any, ...], Any] = {}
        self.own_type = type(owner)
        self.own_attributes = {**_copy(vars(owner)), PLANS: _Anything()}
        self.parts = list(owner.modules())[1:]
        self.types = list(map(type, self.parts))
        self.classes = list({type(owner), *self.types})
        self.replaced = list(map(replaced_function, self.classes))

        known = [part for part in self.parts if not is_foreign(part)]
        self.live = [*map(vars, known)] + [child_modules(part) for part in self.parts if is_foreign(part)]
        self.copies = list(map(_copy, self.live))
        # The copies hold these very dicts, so what is in them is checked apart.
        inner = [*GLOBAL_HOOK_DICTS, *chain.from_iterable(map(module_dicts, (owner, *known)))]
        self.empty = [own for own in inner if not own]
        self.filled = [own for own in inner if own]
        self.names = list(chain.from_iterable(self.filled))
        self.contents = list(chain.from_iterable(map(dict.values, self.filled)))

    def hold_for(self, owner: nn.Module) -> bool:
        try:
            return (
                self.own_type is type(owner)
                and self.own_attributes == vars(owner)
                and self.copies == self.live
                and not any(self.empty)
                and self.names == list(chain.from_iterable(self.filled))
                and all(map(operator.is_, self.contents, chain.from_iterable(map(dict.values, self.filled))))
                and self.types == list(map(type, self.parts))
                and self.replaced == list(map(replaced_function, self.classes))
            )
        except (RuntimeError, ValueError):  # an attribute is another array now, which is neither equal nor unequal
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model reads its own."""
        return type(None), ()


def _copy(attributes: dict[str, Any]) -> dict[str, Any]:
    """With copies of public dicts too, such as a getter's `return_layers`."""
    copied = attributes.copy()  # in one step, since another thread's first call may add its plans meanwhile
    return {name: dict(value) if type(value) is dict and name[0] != "_" else value for name, value in copied.items()}


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True
