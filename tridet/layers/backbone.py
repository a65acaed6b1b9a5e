"""Fusing whatever is recognised under a torchvision backbone."""

from __future__ import annotations

from torch import nn


def fuse(backbone: nn.Module) -> dict[str, str]:
    return {}
