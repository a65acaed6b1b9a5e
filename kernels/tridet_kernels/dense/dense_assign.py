"""Dense assignment, in memory linear in boxes plus locations. `auction.py` explains how."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tridet_kernels.dense.assigners.conflicts import Auction, Batch, Rows
from tridet_kernels.dense.assigners.reach import Reach
from tridet_kernels.dense.distances import expected_distances
from tridet_kernels.dense.locations import as_head
from tridet_kernels.runtime.launch import Results


@functools.cache
def _assigner(rule: str) -> Callable[..., None]:
    return importlib.import_module(f"tridet_kernels.dense.assigners.{rule}").assign


def dense_assign(
    out: Results,
    logits: Sequence[torch.Tensor],
    distances: Sequence[torch.Tensor],
    objectness: Sequence[torch.Tensor],
    boxes: torch.Tensor,
    labels: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    *,
    levels: tuple[Any, ...],
    reach: tuple[float, float] | None,
    rule: str,
    **settings: Any,
) -> None:
    auction = Auction(
        predicted=boxes.new_empty((*out.labels.shape, 4)),
        claims=torch.zeros_like(out.labels),
        bids=torch.zeros_like(out.labels),
    )
    expected_distances([auction.predicted], distances, levels, first_bin=reach[0] if reach else 0.0)
    first_bin, last_bin = reach or (-math.inf, math.inf)
    strides = [level.unit for level in levels]
    limits = Reach(first_bin, last_bin, min(strides), max(strides))
    batch = Batch(tuple(logits), as_head(objectness), Rows(boxes, labels, starts, ends), levels, limits)
    _assigner(rule)(out, auction, batch, **settings)
