"""The training-time assignment of FCOS and of a region proposal network, without a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tridet import ops
from tridet.structures import Targets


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
        found = ops.fcos_assign(targets, shapes, self.strides, self.config, padded_size=padded_size)
        lengths = [height * width for height, width in shapes]
        return Assigned(found.box_index, lengths, found.claims > 1, found.contested)


@dataclass(frozen=True)
class AnchorAssigner:
    """Anchors of `sizes[level]` at each ratio. The defaults are those of Faster R-CNN with an FPN."""

    strides: Sequence[int] = (4, 8, 16, 32, 64)
    sizes: Sequence[Sequence[float]] = ((32,), (64,), (128,), (256,), (512,))
    ratios: Sequence[float] = (0.5, 1.0, 2.0)
    high: float = 0.7
    low: float = 0.3
    low_quality: bool = True  # a box's best anchors are positives at any IoU
    ignore_border: bool = False

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.strides):
            raise ValueError(f"there are {len(self.strides)} strides but anchor sizes for {len(self.sizes)} levels")

    def __call__(self, targets: Targets, image_sizes: Tensor, padded_size: tuple[int, int]) -> Assigned:
        shapes = _level_shapes(padded_size, self.strides)
        cells = tuple(ops.cell_anchors(tuple(sizes), tuple(self.ratios)) for sizes in self.sizes)
        steps = tuple((padded_size[0] // height, padded_size[1] // width) for height, width in shapes)
        anchors = ops.anchor_grid(cells, shapes, steps, targets.boxes.device)
        borders = image_sizes if self.ignore_border else None
        matches = ops.match_boxes(anchors, targets, self.high, self.low, self.low_quality, image_sizes=borders)
        return Assigned(matches.long(), [height * width * len(cell) for (height, width), cell in zip(shapes, cells)])


def _level_shapes(padded_size: tuple[int, int], strides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    if len(strides) == 0 or min(strides) < 1:
        raise ValueError(f"strides must be positive, and at least one, got {list(strides)}")
    return tuple((-(-padded_size[0] // stride), -(-padded_size[1] // stride)) for stride in strides)
