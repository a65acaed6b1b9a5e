"""The training-time assignment of FCOS, its descendants and a region proposal network, without a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from tridet import ops
from tridet.core.structures import BACKGROUND, Targets
from tridet.detection.dense import initial_bin_logits
from tridet.detection.rpn import RPNConfig, match_anchors

_INITIAL_LOGIT = -4.6  # an untrained head gives each class a probability of 0.01
_ELONGATED = 4  # the least ratio of a thin box's sides


class Assigned(NamedTuple):
    """For each of L locations or anchors, level by level."""

    box_index: Tensor  # [B, L]; negative unless it is a positive
    level_lengths: list[int]
    ambiguous: Tensor | None = None  # [B, L] claimed by several boxes
    contested: Tensor | None = None  # [B, L] claimed by boxes of different classes


@dataclass(frozen=True)
class FCOSAssigner:
    """FCOS's locations at these strides. A single stride takes boxes of every size."""

    strides: Sequence[int] = (8, 16, 32, 64, 128)
    config: ops.FCOSConfig = field(default_factory=ops.FCOSConfig)

    def __call__(self, targets: Targets, image_sizes: Tensor, padded_size: tuple[int, int]) -> Assigned:
        shapes = _level_shapes(padded_size, self.strides)
        assignment = ops.fcos_assign(targets, shapes, self.strides, self.config, padded_size=padded_size)
        lengths = [height * width for height, width in shapes]
        return Assigned(assignment.box_index, lengths, assignment.claims > 1, assignment.contested)


@dataclass(frozen=True)
class DenseAssigner:
    """A rule of `ops.dense_assign`. Those that follow the predictions are given an untrained head's.

    A location does not count for a box that is longer than `longest_side`, since the head cannot predict that box. Nor
    does it for one that slips between the finest level's locations, although the task-aligned rule assigns it some.
    """

    strides: Sequence[int] = (8, 16, 32, 64, 128)
    config: ops.DenseConfig = field(default_factory=ops.DenseConfig)
    bins: int = 16

    @property
    def longest_side(self) -> int:
        """In pixels, of a box whose ends are sure to be within the bins of some location."""
        last_bin = self.config.first_bin + self.bins - 1
        return (2 * last_bin - 1) * max(self.strides)

    def __call__(self, targets: Targets, image_sizes: Tensor, padded_size: tuple[int, int]) -> Assigned:
        shapes = _level_shapes(padded_size, self.strides)
        lengths = [height * width for height, width in shapes]
        logits = torch.full((len(image_sizes), 1, sum(lengths)), _INITIAL_LOGIT, device=image_sizes.device)
        bin_logits = initial_bin_logits(self.bins, self.config.first_bin).to(logits.device)
        distances = bin_logits[:, None].expand(len(logits), -1, sum(lengths))
        one_class = targets._replace(labels=targets.labels.clamp(max=0))
        assignment = ops.dense_assign(logits, distances, one_class, self.strides, self.config, level_shapes=shapes)
        learnable = self._is_learnable(targets.boxes).gather(1, assignment.box_index.clamp(min=0))
        return Assigned(assignment.box_index.masked_fill((assignment.box_index >= 0) & ~learnable, BACKGROUND), lengths)

    def _is_learnable(self, boxes: Tensor) -> Tensor:
        starts, ends = boxes.split(2, -1)
        learnable = ends - starts <= self.longest_side
        if isinstance(self.config.assigner, ops.TaskAligned):
            [finest] = self.config.levels([(1, 1)], [min(self.strides)])
            next_location = ((starts - finest.offset) // finest.unit + 1) * finest.unit + finest.offset
            learnable &= next_location < ends
        return learnable.all(-1)


@dataclass(frozen=True)
class AnchorAssigner:
    """A region proposal network's anchors at these strides."""

    strides: Sequence[int] = (4, 8, 16, 32, 64)
    config: RPNConfig = field(default_factory=RPNConfig)

    def __call__(self, targets: Targets, image_sizes: Tensor, padded_size: tuple[int, int]) -> Assigned:
        shapes, cells = _level_shapes(padded_size, self.strides), self.config.cell_anchors(self.strides)
        anchors = ops.anchor_grid(
            cells, shapes, self.config.steps(shapes, self.strides, padded_size), image_sizes.device
        )
        matches = match_anchors(anchors, targets, image_sizes, self.config)
        return Assigned(matches.long(), [height * width * len(cells[0]) for height, width in shapes])


Assigner = FCOSAssigner | DenseAssigner | AnchorAssigner


class DetectorConfig(Protocol):
    """What is needed of a model's config, which also has either `fcos` or `rpn`."""

    @property
    def min_size(self) -> int: ...
    @property
    def max_size(self) -> int: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    def with_size(self, min_size: int, max_size: int | None) -> Self: ...


def assigner_of(config: Any, single_level: int | None = None) -> Assigner:
    """The assigner of a model's config. `single_level` is the stride of one level that takes boxes of every size."""
    strides = config.strides if single_level is None else (single_level,)
    if getattr(config, "dense", None) is not None:
        return DenseAssigner(strides, config.dense, config.dense.bins)
    if hasattr(config, "fcos"):
        return FCOSAssigner(strides, config.fcos)
    sizes = config.rpn.anchor_sizes if single_level is None else (sum(config.rpn.anchor_sizes, ()),)
    return AnchorAssigner(strides, replace(config.rpn, anchor_sizes=sizes))


def too_long(longer_side: Any, assigner: Assigner) -> Any:
    """Whether a box is beyond the reach of the head's bins."""
    return longer_side > (assigner.longest_side if isinstance(assigner, DenseAssigner) else math.inf)


def is_elongated(shorter_side: Any, longer_side: Any) -> Any:
    return longer_side >= _ELONGATED * shorter_side


def too_small(shorter_side: Any, strides: Sequence[int]) -> Any:
    """Whether a box may slip through the finest grid, or share its few cells with a neighbour."""
    return shorter_side < 2 * min(strides)


def _level_shapes(padded_size: tuple[int, int], strides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    if len(strides) == 0 or min(strides) < 1:
        raise ValueError(f"strides must be positive, and at least one, got {list(strides)}")
    return tuple((-(-padded_size[0] // stride), -(-padded_size[1] // stride)) for stride in strides)
