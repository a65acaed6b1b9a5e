"""Counting the convolutions that fused code would run, and explaining why it would not run the others."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FeaturePyramidNetwork

from tridet.fusion.swap import Swapped, can_bypass, is_custom, stock_class
from tridet.runtime.replay import is_replayed

LIVE_NORM = "live batch norm, which is fused only under CUDA graphs and on large maps"
_FUSED_WHOLE = (BasicBlock, Bottleneck, FeaturePyramidNetwork, RPNHead)  # one obstacle stops all their convolutions


class Coverage(NamedTuple):
    """How many of a part's convolutions tridet runs."""

    fused: int
    total: int
    reasons: dict[str, int]  # why the others are not fused, and to how many each reason applies


def fused_weights(model: nn.Module) -> set[int]:
    """The ids of the weights in the very code that the model's modules would run now.

    A model in evaluation mode is taken to run without gradients. Live norms count only inside `replayed()`.
    """
    swapped = [module for module in model.modules() if isinstance(module, Swapped)]
    with torch.set_grad_enabled(model.training):
        weights = [weight for module in swapped for network in module.networks() for weight in network.weights]
        weights += [weight for module in swapped for weight in module.normed_weights()]
    return set(map(id, weights))


def coverage(part: nn.Module, fused: set[int], reason: str | None = None) -> Coverage:
    """`fused` comes from `fused_weights`. A `reason` stands for all the convolutions that are not fused."""
    reasons: Counter[str] = Counter()
    total = 0
    for path, module in part.named_modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            total += 1
            if fused.isdisjoint(map(id, module.parameters(recurse=False))):
                reasons[reason or _why_not_fused(part, path)] += 1
    return Coverage(total - reasons.total(), total, dict(reasons))


def _why_not_fused(part: nn.Module, path: str) -> str:
    names = path.split(".")
    holders = [part.get_submodule(".".join(names[:depth])) for depth in range(len(names))]
    block = next((holder for holder in holders if isinstance(holder, _FUSED_WHOLE)), holders[-1])
    if any(map(is_custom, [*holders, *block.modules()])):
        return "a custom module"
    if any(isinstance(module, nn.SyncBatchNorm) for module in block.modules()):
        return "SyncBatchNorm"
    if not all(can_bypass(module, stock_class(module)) for module in block.modules()):
        return "a hook or a replaced method"
    if not is_replayed() and any(isinstance(module, nn.BatchNorm2d) for module in block.modules()):
        return LIVE_NORM
    return f"a {stock_class(block).__name__} that has no fused form"
