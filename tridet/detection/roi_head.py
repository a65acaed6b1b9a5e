"""The second stage's logic: which proposals it trains on, and its detections."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from tridet import ops
from tridet.core.structures import Detections, Proposals, Targets
from tridet.ops.detections.candidates import roi_candidates
from tridet.ops.detections.nms import keep_detections
from tridet.runtime.settings import FRACTION, NOT_NEGATIVE, POSITIVE


@dataclass(frozen=True)
class RoIConfig:
    """The defaults are torchvision's."""

    # Head
    pooling: Literal["align", "pool"] = "align"  # RoIPool takes a single level
    output_size: int = field(default=7, metadata=POSITIVE)
    sampling_ratio: int = field(default=2, metadata={"ge": -1})
    aligned: bool = False
    width: int = field(default=1024, metadata=POSITIVE)  # of the two fully connected layers
    dropout: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    # The weights of the encoded x, y, width and height
    weights: tuple[float, float, float, float] = field(default=(10.0, 10.0, 5.0, 5.0), metadata=POSITIVE)
    # Training
    high: float = field(default=0.5, metadata=FRACTION)  # a proposal is positive from this IoU up
    low: float = field(default=0.5, metadata=FRACTION)  # and negative under this IoU
    samples: int = field(default=512, metadata=POSITIVE)  # per image
    positive_fraction: float = field(default=0.25, metadata=FRACTION)
    beta: float = field(default=1 / 9, metadata=NOT_NEGATIVE)  # where smooth L1 turns linear
    # Inference
    score_threshold: float = field(default=0.05, metadata=FRACTION)
    nms_threshold: float = field(default=0.5, metadata=FRACTION)
    max_detections: int = field(default=100, metadata=POSITIVE)

    def __post_init__(self) -> None:
        if self.pooling not in ("align", "pool"):
            raise ValueError(f"pooling must be 'align' or 'pool', got {self.pooling!r}")
        if min(self.output_size, self.width, self.samples, self.max_detections) < 1:
            raise ValueError("the RoI head's output_size, width, samples and max_detections must be at least 1")


def sample_proposals(proposals: Proposals, targets: Targets, config: RoIConfig, first_label: int = 0) -> ops.Samples:
    """Draw from the proposals and the ground-truth boxes. See `ops.sample_boxes` for `first_label`."""
    candidates = torch.cat([proposals.boxes, targets.boxes], 1)
    matches = ops.match_boxes(
        candidates, targets, high=config.high, low=config.low, counts=proposals.counts, boxes_appended=True
    )
    return ops.sample_boxes(
        candidates, matches, targets, config.samples, config.positive_fraction, config.weights, first_label=first_label
    )


def box_detections(
    class_logits: Tensor,
    deltas: Tensor,
    proposals: Proposals,
    image_sizes: Tensor,
    config: RoIConfig,
    first_label: int = 0,
) -> Detections:
    """Softmax, threshold, decoding, clipping and NMS, from the box head's row for each proposal."""
    candidates = roi_candidates(
        class_logits, deltas, proposals, image_sizes, config.score_threshold, config.weights, first_label
    )
    return keep_detections(candidates, config.nms_threshold, config.max_detections)
