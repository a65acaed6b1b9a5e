"""The `Conv` blocks of a network: a convolution, a batch norm and an activation."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor, nn

from tridet.fusion import conv_norm_act
from tridet.fusion.coverage import LIVE_NORM, Coverage
from tridet.fusion.normed import can_fuse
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


def fast_blocks(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, FastConv)]


def coverage(blocks: list[Any], is_captured: bool) -> Coverage:
    """How many of the blocks run on the op in training, at any size."""
    reasons: Counter[str] = Counter()
    for block in blocks:
        if not can_fuse(block.bn, block.act):
            reasons["a hook, or a norm or an activation that has no fused form"] += 1
        elif not is_captured:
            reasons[LIVE_NORM] += 1
    return Coverage(len(blocks) - reasons.total(), len(blocks), dict(reasons))


def accelerate(network: nn.Module) -> None:
    for block in plain_blocks(network):
        apply_override(block, FastConv)
