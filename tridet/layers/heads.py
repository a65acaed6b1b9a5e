"""A head that all pyramid levels share."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn


def run_levels(modules: Sequence[nn.Module], levels: Sequence[Tensor]) -> list[Tensor]:
    for module in modules:
        levels = [module(level) for level in levels]
    return list(levels)
