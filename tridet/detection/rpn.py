"""The region proposal network's logic: anchors, losses and proposals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tridet import ops
from tridet.core.structures import Proposals, Targets
from tridet.ops.anchors.anchor_grid import CellAnchors
from tridet.ops.detections.candidates import Scoring, dense_candidates
from tridet.ops.detections.nms import keep_proposals
from tridet.runtime.settings import FRACTION, NOT_NEGATIVE, POSITIVE


@dataclass(frozen=True)
class RPNConfig:
    """The defaults are torchvision's, for a pyramid of five levels."""

    # Anchors: each level's sizes, and the ratios of height to width
    anchor_sizes: tuple[tuple[float, ...], ...] = field(
        default=((32,), (64,), (128,), (256,), (512,)), metadata=POSITIVE
    )
    anchor_ratios: tuple[float, ...] = field(default=(0.5, 1.0, 2.0), metadata=POSITIVE)
    locations: Literal["cell", "anchor"] = "anchor"  # cell centres, or torchvision's anchor centres
    # The weights of the encoded x, y, width and height
    weights: tuple[float, float, float, float] = field(default=(1.0, 1.0, 1.0, 1.0), metadata=POSITIVE)
    # Training
    high: float = field(default=0.7, metadata=FRACTION)  # an anchor is positive from this IoU up
    low: float = field(default=0.3, metadata=FRACTION)  # and negative under this IoU
    low_quality: bool = True  # each ground-truth box's best anchors are positive at any IoU
    ignore_border: bool = False  # anchors that cross the image's border are not trained
    samples: int = field(default=256, metadata=POSITIVE)  # per image
    positive_fraction: float = field(default=0.5, metadata=FRACTION)
    beta: float = field(default=1 / 9, metadata=NOT_NEGATIVE)  # where smooth L1 turns linear
    # Proposals
    train_pre_nms: int = field(default=2000, metadata=POSITIVE)  # per level
    train_post_nms: int = field(default=2000, metadata=POSITIVE)  # per image
    test_pre_nms: int = field(default=1000, metadata=POSITIVE)
    test_post_nms: int = field(default=1000, metadata=POSITIVE)
    nms_threshold: float = field(default=0.7, metadata=FRACTION)
    score_threshold: float = field(default=0.0, metadata=FRACTION)
    min_size: float = field(default=1e-3, metadata=NOT_NEGATIVE)

    def __post_init__(self) -> None:
        if self.locations not in ("cell", "anchor"):
            raise ValueError(f"locations must be 'cell' or 'anchor', got {self.locations!r}")
        if min(self.samples, self.train_pre_nms, self.train_post_nms, self.test_pre_nms, self.test_post_nms) < 1:
            raise ValueError("the RPN's samples and its limits on proposals must be at least 1")

    def cell_anchors(self, strides: Sequence[int]) -> tuple[CellAnchors, ...]:
        """Each level's anchors at its first cell."""
        sizes = self.anchor_sizes
        if len(sizes) != len(strides) or any(not isinstance(s, Sequence) or len(s) != len(sizes[0]) for s in sizes):
            raise ValueError(f"anchor_sizes needs {len(strides)} equally long tuples, one per level, got {sizes}")
        offsets = [stride // 2 if self.locations == "cell" else 0 for stride in strides]
        return tuple(
            tuple(tuple(edge + offset for edge in box) for box in ops.cell_anchors(level_sizes, self.anchor_ratios))
            for level_sizes, offset in zip(sizes, offsets)
        )

    def steps(
        self, shapes: Sequence[Sequence[int]], strides: Sequence[int], padded_size: Sequence[int]
    ) -> list[tuple[int, int]]:
        """Pixels between each level's rows, and between its columns."""
        return [(s, s) for s in strides] if self.locations == "cell" else torchvision_steps(shapes, padded_size)


def torchvision_steps(shapes: Sequence[Sequence[int]], padded_size: Sequence[int]) -> list[tuple[int, int]]:
    return [(padded_size[0] // height, padded_size[1] // width) for height, width in shapes]


def match_anchors(anchors: Tensor, targets: Targets, image_sizes: Tensor, config: RPNConfig) -> Tensor:
    borders = image_sizes if config.ignore_border else None
    return ops.match_boxes(anchors, targets, config.high, config.low, config.low_quality, image_sizes=borders)


def rpn_losses(
    head_at: Callable[[Tensor], tuple[Tensor, Tensor]],
    anchors: Tensor,
    anchors_per_cell: int,
    targets: Targets,
    image_sizes: Tensor,
    config: RPNConfig,
    process_group: ProcessGroup | None = None,
) -> dict[str, Tensor]:
    """`head_at` takes [B, S] cells and gives the head's objectness and deltas there, as rows."""
    matches = match_anchors(anchors, targets, image_sizes, config)
    samples = ops.sample_boxes(anchors, matches, targets, config.samples, config.positive_fraction, config.weights)
    cells = torch.div(samples.indices, anchors_per_cell, rounding_mode="floor")
    return ops.rpn_loss(*head_at(cells), samples, config.beta, process_group)


def rpn_proposals(
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Tensor,
    image_sizes: Tensor,
    config: RPNConfig,
    training: bool,
    limit: int | None = None,
) -> Proposals:
    """Each level's top-k anchors, decoded, after NMS within each level."""
    candidates = dense_candidates(
        objectness,
        deltas,
        anchors,
        image_sizes,
        per_level=config.train_pre_nms if training else config.test_pre_nms,
        scoring=Scoring(config.score_threshold, threshold_on="objectness"),
        min_size=config.min_size,
        weights=config.weights,
    )
    limit = limit or (config.train_post_nms if training else config.test_post_nms)
    return keep_proposals(candidates, len(objectness), config.nms_threshold, limit)
