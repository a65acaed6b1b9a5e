"""Predictions and labels on which a library's set loss is compared with tridet's."""

from __future__ import annotations

import torch
from torch import Tensor


class MadeUp:
    """A seeded source, which moves no global seed. Logits and boxes require gradients."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def logits(self, *shape: int) -> Tensor:
        return (1.5 * torch.randn(shape, generator=self.generator) - 1).to(self.device).requires_grad_()

    def boxes(self, *shape: int, largest: float = 0.7) -> Tensor:
        """Centres and sizes. Most pairs overlap."""
        centres, sizes = torch.rand(2, *shape, 2, generator=self.generator)
        boxes = torch.cat([0.3 + 0.4 * centres, 0.1 + (largest - 0.1) * sizes], -1)
        return boxes.to(self.device).requires_grad_()

    def classes(self, count: int, classes: int) -> Tensor:
        return torch.randint(classes, (count,), generator=self.generator).to(self.device)
