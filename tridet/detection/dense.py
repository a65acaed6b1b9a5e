"""Detections of the one-stage detectors, for a whole batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tridet import ops
from tridet.core.fcos_config import FCOSConfig
from tridet.core.structures import Detections
from tridet.ops.dense.fcos_loss import check_fcos_outputs
from tridet.ops.detections.candidates import Candidates, Scoring, dense_candidates
from tridet.ops.detections.nms import keep_detections

# An untrained distribution head predicts this many strides on each side. The task-aligned and dynamic-k rules need
# first boxes that overlap the objects well, and with even odds on every bin they would be too large for small ones.
_INITIAL_DISTANCE = 1.5
_NEGATIVE_BIN_ODDS = 0.01  # against the bin of 0 strides. Only thin boxes need a negative distance.


def initial_bin_logits(bins: int, first_bin: int) -> Tensor:
    """[4 * bins]: for each side, a geometric distribution whose mean is about `_INITIAL_DISTANCE`."""
    distances = torch.arange(first_bin, first_bin + bins)
    log_ratio = math.log(_INITIAL_DISTANCE / (1 + _INITIAL_DISTANCE))
    return torch.where(distances < 0, math.log(_NEGATIVE_BIN_ODDS), log_ratio * distances).repeat(4)


def fcos_candidates(
    class_logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    centerness_logits: Sequence[Tensor] | None,
    image_sizes: Tensor,
    strides: Sequence[int],
    config: FCOSConfig,
    *,
    padded_size: Sequence[int] | None = None,
    in_strides: bool = False,
    signed: bool = False,
) -> Candidates:
    """Threshold, top-k, decoding and clipping. The arguments are those of `ops.fcos_loss`.

    With `signed`, distances may be negative, and a box that they turn inside out is dropped.
    """
    check_fcos_outputs(class_logits, distances, centerness_logits)
    shapes = [level.shape[2:] for level in class_logits]
    levels = config.levels(shapes, strides, padded_size, in_strides)
    # A location as an anchor whose side is the unit of the distances
    cells = [((level.offset - level.unit / 2,) * 2 + (level.offset + level.unit / 2,) * 2,) for level in levels]
    anchors = ops.anchor_grid(cells, shapes, [(level.step_y, level.step_x) for level in levels], class_logits[0].device)
    return dense_candidates(
        class_logits,
        distances,
        anchors,
        image_sizes,
        centerness_logits=centerness_logits,
        min_size=0.0 if signed else -math.inf,
        per_level=config.candidates_per_level,
        scoring=Scoring(config.score_threshold, config.threshold_on, square_root=config.sqrt_score),
    )


def fcos_detections(
    class_logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    centerness_logits: Sequence[Tensor] | None,
    image_sizes: Tensor,
    strides: Sequence[int],
    config: FCOSConfig,
    **options: Any,
) -> Detections:
    """`fcos_candidates`, and then NMS."""
    candidates = fcos_candidates(class_logits, distances, centerness_logits, image_sizes, strides, config, **options)
    return keep_detections(candidates, config.nms_threshold, config.max_detections)


def retinanet_detections(
    class_logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Tensor,
    image_sizes: Tensor,
    *,
    score_threshold: float,
    candidates_per_level: int,
    nms_threshold: float,
    max_detections: int,
    weights: Sequence[float],
) -> Detections:
    """The same steps for the outputs that `ops.retinanet_loss` takes."""
    candidates = dense_candidates(
        class_logits,
        deltas,
        anchors,
        image_sizes,
        per_level=candidates_per_level,
        scoring=Scoring(score_threshold, threshold_on="class"),
        weights=weights,
    )
    return keep_detections(candidates, nms_threshold, max_detections)
