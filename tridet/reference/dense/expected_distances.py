"""Distances from distributions (Li et al., 2020): a side has logits for whole strides, and predicts the mean."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.precision import widen


def _expected(level: Tensor, first_bin: float) -> Tensor:
    if level.shape[1] == 4:
        return level
    probabilities = level.flatten(2).unflatten(1, (4, -1)).softmax(2)
    bins = torch.arange(probabilities.shape[2], device=level.device) + first_bin
    return (probabilities * bins[:, None]).sum(2).unflatten(2, level.shape[2:])


def expected_distances(distances: Sequence[Tensor], *, first_bin: float = 0.0) -> list[Tensor]:
    """[B, 4, ...] for each [B, 4 * bins, ...]. Four channels are distances already."""
    return [_expected(widen(level), first_bin) for level in distances]
