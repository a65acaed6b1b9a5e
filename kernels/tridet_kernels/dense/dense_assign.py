"""Dense assignment, in memory linear in boxes plus locations. `assigners/conflicts.py` explains how."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tridet_kernels.dense.assigners import atss, dynamic_k, task_aligned
from tridet_kernels.dense.assigners.conflicts import Rows, RuleInputs, Scratch
from tridet_kernels.dense.assigners.reach import Reach
from tridet_kernels.dense.distances import expected_distances
from tridet_kernels.dense.locations import Level, as_head
from tridet_kernels.runtime.launch import Results

RULES = {"atss": atss, "task_aligned": task_aligned, "dynamic_k": dynamic_k}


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
    levels: tuple[Level, ...],
    reach: tuple[float, float] | None,
    rule: str,
    **settings: Any,
) -> None:
    scratch = Scratch(
        predicted=boxes.new_empty((*out.labels.shape, 4)),
        claims=torch.zeros_like(out.labels),
        priorities=torch.zeros_like(out.labels),
    )
    first_bin, last_bin = reach or (-math.inf, math.inf)
    expected_distances([scratch.predicted], distances, levels, first_bin=first_bin if reach else 0.0)
    strides = [level.unit for level in levels]
    limits = Reach(first_bin, last_bin, min(strides), max(strides))
    inputs = RuleInputs(tuple(logits), as_head(objectness), Rows(boxes, labels, starts, ends), levels, limits)
    RULES[rule].assign(out, scratch, inputs, **settings)
