"""Speeding a module up in place, by making it an instance of a subclass that only overrides methods.

Module-level subclasses survive pickling, copying, hooks and DistributedDataParallel, and change nothing global.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tridet.fusion.executor.network import Network
from tridet.fusion.replaced import replaced_function
from tridet.runtime.torch_internals import child_modules, has_hooks

CACHE = "_tridet_cache"  # the attribute in which a module keeps what tridet has read from it


class Swapped:
    """A base of every such subclass, whose last base is the stock class."""

    def networks(self) -> list[Network]:
        """The networks of fused convolutions that its `forward` would run now."""
        return []

    def normed_weights(self) -> list[Tensor]:
        """The weights of the other convolutions that it would fuse now, with `batch_norm_act`, at any size."""
        return []


def _unswapped(kind: type) -> type:
    """The stock class. A class that was derived from a swapped one, as by FSDP2, is derived anew from the stock one."""
    if not issubclass(kind, Swapped):
        return kind
    if Swapped in kind.__bases__:
        return kind.__bases__[-1]
    return type(kind.__name__, tuple(map(_unswapped, kind.__bases__)), dict(vars(kind)))


def swap(module: nn.Module, *subclasses: type[Swapped]) -> None:
    """Give `module` the one of `subclasses` that derives from its very class, unless the user replaced a method."""
    for subclass in subclasses:
        if type(module) is subclass.__bases__[-1] and not has_replaced_methods(module):
            module.__class__ = subclass  # type: ignore[assignment]


def unswap_all(root: nn.Module) -> None:
    for module in root.modules():
        vars(module).pop(CACHE, None)
        if isinstance(module, Swapped):
            module.__class__ = _unswapped(type(module))


def has_replaced_methods(module: object, *ignored: str) -> bool:
    """Whether a method was replaced on this instance. `Module.compile` does not count."""
    kind = type(module)
    if torch.compiler.is_compiling():
        # PyTorch 2.11 cannot list an instance's dict. `getattr` comes first, since it makes the compiler guard a name.
        names = [name for name in _methods(kind) if callable(getattr(module, name)) and name in module.__dict__]
    else:
        attributes = vars(module).copy()  # another thread's first call may add its cache meanwhile
        names = [name for name, value in attributes.items() if callable(value) and hasattr(kind, name)]
    return any(name != "_compiled_call_impl" and name not in ignored for name in names)


@torch.compiler.assume_constant_result
def _methods(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if not name.startswith("__") and callable(getattr(kind, name)))


def stock_class(part: object) -> type:
    """The class that `part` had before it was swapped. A class that someone else derived later counts as it is."""
    kind = type(part)
    return kind.__bases__[-1] if isinstance(part, Swapped) and Swapped in kind.__bases__ else kind


def is_intercepted(module: nn.Module) -> bool:
    """Whether anything would notice if `module` were not called."""
    return has_hooks(module) or "forward" in module.__dict__


def can_bypass(module: nn.Module, *types: type) -> bool:
    """Whether `module` is exactly one of the stock `types`, unchanged and not hooked, so fused code may stand in."""
    return (
        stock_class(module) in types
        and not is_intercepted(module)
        and "_conv_forward" not in module.__dict__
        and replaced_function(type(module)) is None
    )


def is_custom(module: object) -> bool:
    """Whether its class is from neither PyTorch, torchvision nor tridet, so that nothing can be assumed of it."""
    return not type(module).__module__.startswith(("torch.", "torchvision.", "tridet."))


def holds_custom(module: nn.Module) -> bool:
    """Whether it is or holds a custom module, which may `view` its input in a way that only NCHW allows."""
    children = child_modules(module).values()
    return is_custom(module) or any(holds_custom(child) for child in children if child is not None)
