"""All that a graph assumes of a module, and a quick way to tell that it still holds.

A graph has the modules' settings built in, and holds their tensors' addresses. Users change both at any time.
"""

from __future__ import annotations

import inspect
import operator
import weakref
from itertools import chain
from typing import Any

from torch import Tensor, nn

from tridet.fusion.replaced import replaced_function
from tridet.runtime.torch_internals import (
    BATCH_NORMS,
    GLOBAL_HOOK_DICTS,
    child_modules,
    dict_version,
    has_hooks,
    module_dicts,
)

# The packages whose modules are known to do the same on the host at every call, and never to read the device.
KNOWN_PACKAGES = ("torch.nn.modules.", "torchvision.", "tridet.")
_OWN_ATTRIBUTE = "_tridet"  # begins the names of tridet's caches, which come and go without changing any result
_OF_PARAMETERS = Tensor.numel, operator.attrgetter("requires_grad")  # which may change while the address stays


class _Same:
    """Equal to one object alone. A tensor would compare its values."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


class Snapshot:
    """Copies of the attributes of a module, of those under it, and of their helpers, such as matchers and box coders.

    It does not refer to the root, so a deleted model frees its graphs at once.
    """

    def __init__(self, root: nn.Module, packages: tuple[str, ...]) -> None:
        self._packages = packages
        self._root = weakref.ref(root)
        self._seen = {id(root)}
        self._parts: list[Any] = []  # modules and helpers
        self._live: list[Any] = []  # dicts and lists
        self._copies: list[Any] = []
        self._tensors: list[Tensor] = []
        self._root_attributes = self._copy_attributes(root)
        self._empty = [entries for entries in self._live if not entries]
        self._copies = [copy for copy in self._copies if copy]
        self._live = [entries for entries in self._live if entries]
        self._dicts = [entries for entries in self._live if isinstance(entries, dict)]
        self._children = [child_modules(part) for part in (root, *self._parts) if isinstance(part, nn.Module)]
        self._orders = list(map(list, self._children))  # which comparing dicts ignores
        self._versions: list[object] = []  # of those dicts, when they were last found equal to their copies
        self._lists = [entries for entries in self._live if isinstance(entries, list)]
        self._list_copies = [copy for copy in self._copies if isinstance(copy, list)]
        self._types = list(map(type, (root, *self._parts)))
        self._classes = list(set(self._types))
        self._replaced = list(map(replaced_function, self._classes))

        self._all_parameters = [tensor for tensor in self._tensors if isinstance(tensor, nn.Parameter)]
        self.parameters = [parameter for parameter in self._all_parameters if parameter.requires_grad]
        self.addresses = self._addresses()
        self.obstacle = self._find_obstacle(root)
        # These keep the memory that graphs read, so that no other tensor can ever have one of the addresses.
        self.aliases = [] if self.obstacle else [tensor.detach() for tensor in self._tensors]
        norms = [part for part in self._parts if isinstance(part, BATCH_NORMS) and part.training]
        self.statistics = [buffer for norm in norms for buffer in norm.buffers()]  # which a call changes

    def is_current(self, root: nn.Module) -> bool:
        try:
            return (
                self._root() is root
                and self._root_attributes == vars(root)
                and self._has_same_entries()
                and not any(self._empty)
                and self._types == [type(root), *map(type, self._parts)]
                and not self.has_moved()
                and self._replaced == list(map(replaced_function, self._classes))
            )
        except (RuntimeError, ValueError):  # an attribute is another array now, which is neither equal nor unequal
            return False

    def _has_same_entries(self) -> bool:
        """Comparing versions takes a fraction of the time, and is enough unless something was assigned."""
        versions = list(map(dict_version, self._dicts))
        if versions == self._versions:
            return self._list_copies == self._lists
        if self._copies != self._live or self._orders != list(map(list, self._children)):
            return False
        self._versions = versions
        return True

    def has_moved(self) -> bool:
        """Whether a tensor has other memory now, or was frozen or thawed."""
        return self.addresses != self._addresses()

    def _addresses(self) -> list[list[object]]:
        parameters = self._all_parameters
        return [list(map(Tensor.data_ptr, self._tensors)), *[list(map(read, parameters)) for read in _OF_PARAMETERS]]

    def _copy_attributes(self, part: object) -> dict[str, object]:
        if isinstance(part, nn.Module):
            for entries in chain(module_dicts(part), GLOBAL_HOOK_DICTS):
                self._note(entries)
        return {name: self._copy_attribute(name, value) for name, value in vars(part).copy().items()}

    def _copy_attribute(self, name: str, value: object) -> object:
        if name.startswith(_OWN_ATTRIBUTE):
            return _Anything()
        return value if name.endswith(("_hooks", "_kwargs", "_called")) else self._note(value)

    def _note(self, value: object) -> object:
        """What stands for `value` in the copy of its holder. What it holds in turn is copied apart."""
        is_new = id(value) not in self._seen
        if isinstance(value, Tensor):
            self._seen.add(id(value))
            self._tensors += [value] if is_new else []
            return value if value.numel() > 1 else _Same(value)  # comparing two larger ones raises, which says as much
        if isinstance(value, tuple):
            return tuple(map(self._note, value))
        if is_new and (isinstance(value, (dict, list, nn.Module)) or self._is_helper(value)):
            self._seen.add(id(value))
            self._watch(value)
        return value

    def _is_helper(self, value: object) -> bool:
        package = type(value).__module__
        return package.startswith(self._packages) and not package.startswith("tridet.") and hasattr(value, "__dict__")

    def _watch(self, value: Any) -> None:
        copy: object
        if isinstance(value, dict):
            copy = {key: self._note(item) for key, item in value.items()}
        elif isinstance(value, list):
            copy = list(map(self._note, value))
        else:
            self._parts.append(value)
            value, copy = vars(value), self._copy_attributes(value)
        self._live.append(value)
        self._copies.append(copy)

    def _find_obstacle(self, root: nn.Module) -> str | None:
        """What a graph could not stand in for."""
        paths = {id(module): path for path, module in root.named_modules()}
        for part in self._parts:
            if isinstance(part, nn.Module) and (reason := self._why_not_replayable(part)):
                return f"its {paths.get(id(part), type(part).__name__)} {reason}"
        if name := next(filter(None, self._replaced), None):
            return f"{name} was replaced"
        if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in self._tensors):
            return "it holds a subclass of Tensor, such as a sharded parameter"
        if len({tensor.device for tensor in chain(root.parameters(), root.buffers())}) > 1:
            return "it is on several devices"
        return None

    def _why_not_replayable(self, module: nn.Module) -> str | None:
        kind = type(module)
        if has_hooks(module):
            return "has hooks"
        if not kind.__module__.startswith(self._packages):
            return "is custom"
        methods = [value for name, value in vars(module).items() if callable(value) and hasattr(kind, name)]
        if not all(_is_known_method(method, module) for method in methods):
            return "is compiled, or has a replaced method"
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            return "waits for other processes"
        if isinstance(module, BATCH_NORMS) and module.training and module.momentum is None:
            return "reads its count of batches, having no momentum"
        return None


def _is_known_method(method: Any, module: nn.Module) -> bool:
    """Whether it is tridet's, or another of the module's own, as when Ultralytics fuses a convolution."""
    is_bound = inspect.ismethod(method) and method.__self__ is module
    is_own = is_bound and getattr(type(module), method.__name__, None) is method.__func__
    return is_own or str(getattr(method, "__module__", "")).startswith("tridet.")
