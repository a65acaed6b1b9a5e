"""Keeping what was read from a tree of modules for as long as nothing in it changes.

Users add hooks, replace parts and change settings at any time, so every forward pass must ask. Reading the tree again
would cost more than launching its kernels. Instead, a copy of each module's attributes is compared with the live ones,
which Python does in one call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from tridet.fusion.replaced import replaced_function
from tridet.fusion.swap import CACHE, is_custom
from tridet.runtime.torch_internals import GLOBAL_HOOK_DICTS, KNOWS_MODULE_DICTS, child_modules, module_dicts

Reading = TypeVar("Reading")


def read_cached(root: nn.Module, read: Callable[..., Reading], *options: Hashable) -> Reading:
    """`read(root, *options)`, from the last call if nothing has changed. The result must not refer to `root` itself."""
    if torch.compiler.is_compiling() or not KNOWS_MODULE_DICTS:  # the compiler keeps its own guards
        return read(root, *options)
    cache = vars(root).get(CACHE)
    if cache is None or not cache.is_current(root):
        cache = vars(root)[CACHE] = _Cache(root)
    key = (read, torch.is_grad_enabled(), *options)  # without gradients, a norm in evaluation mode counts as frozen
    if key not in cache.readings:
        cache.readings[key] = read(root, *options)
    return cache.readings[key]


class _Cache:
    """It refers to nothing that refers back to it, so a deleted model frees its memory at once."""

    def __init__(self, root: nn.Module) -> None:
        self.readings: dict[Hashable, Any] = {}
        self.root_type = type(root)
        self.root_attributes = _copy(vars(root)) | {CACHE: None}
        self.parts = list(root.modules())[1:]
        self.types = list(map(type, self.parts))
        self.classes = list({type(root), *self.types})
        self.replaced = list(map(replaced_function, self.classes))

        # A custom module is only called, so its children are all that matters, unless the root is from its library.
        reads_all = getattr(root, "reads_custom_parts", False)
        stock = [part for part in self.parts if reads_all or not is_custom(part)]
        unread = [part for part in self.parts if not reads_all and is_custom(part)]
        self.live = [*map(vars, stock), *map(child_modules, unread)]
        self.copies = list(map(_copy, self.live))
        # The copies hold the very dicts of children, parameters, buffers and hooks, so their contents are noted apart.
        inner = [*GLOBAL_HOOK_DICTS, *chain.from_iterable(map(module_dicts, (root, *stock)))]
        self.empty = [entries for entries in inner if not entries]
        self.filled = [entries for entries in inner if entries]
        self.names = list(chain.from_iterable(self.filled))
        self.contents = list(chain.from_iterable(map(dict.values, self.filled)))

    def is_current(self, root: nn.Module) -> bool:
        try:
            return (
                self.root_type is type(root)
                and self.root_attributes == vars(root) | {CACHE: None}
                and self.copies == self.live
                and not any(self.empty)
                and self.names == list(chain.from_iterable(self.filled))
                and all(map(operator.is_, self.contents, chain.from_iterable(map(dict.values, self.filled))))
                and self.types == list(map(type, self.parts))
                and self.replaced == list(map(replaced_function, self.classes))
            )
        except (RuntimeError, ValueError):  # an attribute is another array now, which is neither equal nor unequal
            return False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copied or pickled model gets None, and so reads its modules anew."""
        return type(None), ()


def _copy(attributes: Mapping[str, object]) -> dict[str, object]:
    """With copies of public dicts too, such as a getter's `return_layers`."""
    copied = dict(attributes)  # in one step, since another thread's first call may add its cache meanwhile
    return {name: dict(value) if type(value) is dict and name[0] != "_" else value for name, value in copied.items()}
