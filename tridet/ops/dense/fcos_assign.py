"""FCOS target assignment."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.fcos_config import FCOSConfig
from tridet.core.levels import Level, count_locations
from tridet.core.structures import TargetsLike, as_targets
from tridet.cpu.dense import fcos_assign as cpu
from tridet.ops.op import Op
from tridet.reference.dense import fcos_assign as reference
from tridet.reference.dense.fcos_assign import FCOSAssignment

__all__ = ["FCOSAssignment", "fcos_assign"]


def _assignment(
    boxes: Tensor, labels: Tensor, counts: Tensor, *, levels: Sequence[Level], **_: object
) -> FCOSAssignment:
    shape = (boxes.shape[0], count_locations(levels))
    return FCOSAssignment(
        box_index=labels.new_empty(shape),
        labels=labels.new_empty(shape),
        distances=boxes.new_empty((*shape, 4)),
        centerness=boxes.new_empty(shape),
        claims=labels.new_empty(shape),
        contested=labels.new_empty(shape, dtype=torch.bool),
    )


_fcos_assign = Op("dense.fcos_assign.fcos_assign", reference.fcos_assign, _assignment, cpu=cpu.fcos_assign)


def fcos_assign(
    targets: TargetsLike,
    level_shapes: Sequence[Sequence[int]],
    strides: Sequence[int],
    config: FCOSConfig,
    *,
    padded_size: Sequence[int] | None = None,
) -> FCOSAssignment:
    """Give each location of each level the smallest box that claims it, then the one of lowest index.

    A box labelled `IGNORED` claims nothing. The locations inside it that no other box claims are `IGNORED`.

    Args:
        targets: torchvision's list of dicts, or `Targets`.
        level_shapes: Height and width of each level's map.
        strides: Each level's stride in pixels.
        padded_size: See `FCOSConfig.levels`.
    """
    levels = config.levels(level_shapes, strides, padded_size)
    return _fcos_assign(*as_targets(targets), levels=levels, closed=config.closed_ranges)
