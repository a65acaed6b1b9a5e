"""The `Conv` blocks of a network: a convolution, a batch norm and an activation."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from tridet.fusion import conv_norm_act
from tridet.fusion.swap import unswap_all
from tridet.patch.derived import Override, apply_override
from tridet.patch.ultralytics.release import is_ultralytics
from tridet.runtime.torch_internals import child_modules

_PARTS = {"conv", "bn", "act"}


class FastConv(Override):
    survives_copying = False

    def forward(self: Any, x: Tensor) -> Tensor:
        parts: Any = child_modules(self)
        return conv_norm_act(x, parts["conv"], parts["bn"], parts["act"])

    def __delattr__(self, name: str) -> None:
        """Ultralytics' `fuse()` deletes the norm, which leaves nothing for tridet to do."""
        unswap_all(self)
        delattr(self, name)


def _is_plain_block(module: nn.Module) -> bool:
    """Whether it has the stock `forward`, which uses the three parts and nothing else."""
    forward = type(module).forward
    if getattr(forward, "__qualname__", None) != "Conv.forward" or "forward" in vars(module):
        return False
    is_stock = is_ultralytics(type(module)) and is_ultralytics(forward)
    return is_stock and set(forward.__code__.co_names) == _PARTS == set(child_modules(module))


def plain_blocks(network: nn.Module) -> list[nn.Module]:
    return list(filter(_is_plain_block, network.modules()))


def has_fast_blocks(network: nn.Module) -> bool:
    return any(isinstance(module, FastConv) for module in network.modules())


def accelerate(network: nn.Module) -> None:
    for block in plain_blocks(network):
        apply_override(block, FastConv)
