"""The table of cases, and what their contenders share."""

import torch
import torchvision

from tridet import ops


def drop_in(name, contender):
    """The function of that name in tridet, in torchvision, or in torchvision under `torch.compile`."""
    function = getattr(ops if contender == "tridet" else torchvision.ops, name)
    return torch.compile(function) if contender == "compiled" else function


def autocast(s):
    """The autocast under which a model would give inputs of this setting's dtype."""
    if s.dtype == torch.float32:
        return torch.autocast(s.device.type, enabled=False)
    return torch.autocast(s.device.type, s.dtype)


def from_harness(stage, contender, s, **options):
    """Build from a function of `bench.harness`, which returns both tridet's call and torchvision's."""
    ours, theirs = stage(s, **options)
    return autocast(s)(ours if contender == "tridet" else theirs)
