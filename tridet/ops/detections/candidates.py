"""From a head's outputs to the boxes that enter NMS."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from tridet.core.structures import Proposals
from tridet.cpu.detections import dense_candidates as cpu
from tridet.ops.checks import check_anchor_head, check_floating, check_levels, check_tensor
from tridet.ops.layout import dense_layout
from tridet.ops.op import Op
from tridet.ops.rois.arguments import as_coordinates
from tridet.reference.detections import dense_candidates as dense_reference
from tridet.reference.detections import roi_candidates as roi_reference
from tridet.reference.detections.dense_candidates import Candidates, Scoring
from tridet.runtime.torch_internals import is_exporting

MIN_DETECTION_SIZE = 1e-2  # as in torchvision's box head


def _empty(boxes: Tensor, image_sizes: Tensor, length: int) -> Candidates:
    shape = (image_sizes.shape[0], length)
    return Candidates(boxes.new_empty((*shape, 4)), boxes.new_empty(shape), image_sizes.new_empty(shape))


def _empty_dense_candidates(
    anchors: Tensor, image_sizes: Tensor, logits: Sequence[Tensor], *_: object, limit: int, **__: object
) -> Candidates:
    return _empty(anchors, image_sizes, len(logits) * limit)


def _empty_roi_candidates(proposals: Tensor, image_sizes: Tensor, *_: object, slots: int, **__: object) -> Candidates:
    return _empty(proposals, image_sizes, proposals.shape[1] * slots)


_dense_candidates = Op(
    "detections.dense_candidates.dense_candidates",
    dense_reference.dense_candidates,
    _empty_dense_candidates,
    cpu=cpu.dense_candidates,
    reads_values=True,
)
_roi_candidates = Op("detections.roi_candidates.roi_candidates", roi_reference.roi_candidates, _empty_roi_candidates)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def dense_candidates(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Tensor,
    image_sizes: Tensor,
    *,
    scoring: Scoring,
    per_level: int,
    centerness_logits: Sequence[Tensor] | None = None,
    min_size: float = -math.inf,
    weights: Sequence[float] | None = None,
) -> Candidates:
    """Each level's top `per_level` pairs of anchor and class, decoded and clipped. Ties go to the lowest index.

    Args:
        logits: Per level [B, anchors per cell * classes, H, W].
        deltas: Per level [B, anchors per cell * 4, H, W].
        centerness_logits: Per level [B, 1, H, W]. A score is then the class's probability times the center-ness.
        weights: Of R-CNN's encoding. None takes the deltas as distances from an anchor's centre, in its widths.

    Returns:
        Equally many slots for each level, best first within it.
    """
    per_cell = check_anchor_head("logits", logits, deltas)
    first = logits[0]
    if centerness_logits is not None:
        check_levels("centerness_logits", centerness_logits, 1, logits)
        if per_cell > 1:
            raise ValueError(f"center-ness needs one anchor per cell, got {per_cell}")
    if per_level < 1:
        raise ValueError(f"the candidates per level must be at least 1, got {per_level}")
    cells = [level.shape[2] * level.shape[3] for level in logits]
    pairs = [count * first.shape[1] for count in cells]
    if any(count >= 2**31 for count in pairs):
        raise ValueError(f"a level must have fewer than 2^31 logits per image, got {max(pairs)}")
    check_tensor("anchors", anchors, (per_cell * sum(cells), 4), first)
    check_tensor("image_sizes", image_sizes, (first.shape[0], 2), first)
    logits, logits_last = dense_layout([_detached(level) for level in logits])
    deltas, deltas_last = dense_layout([_detached(level) for level in deltas])
    return _dense_candidates(
        as_coordinates(anchors, deltas[0]),
        image_sizes.long().contiguous(),
        logits,
        deltas,
        None if centerness_logits is None else [_detached(level).contiguous() for level in centerness_logits],
        scoring=scoring,
        limit=per_level if is_exporting() else min(per_level, max(pairs)),  # exported sizes may be unknown
        min_size=float(min_size),
        weights=None if weights is None else tuple([float(weight) for weight in weights]),
        logits_last=logits_last,
        deltas_last=deltas_last,
    )


def roi_candidates(
    logits: Tensor,
    deltas: Tensor,
    proposals: Proposals,
    image_sizes: Tensor,
    threshold: float,
    weights: Sequence[float],
    first_label: int = 0,
) -> Candidates:
    """The pairs of proposal and class whose softmax score exceeds `threshold`, decoded and clipped.

    Args:
        logits: [B * R, 1 + classes], background first.
        deltas: [B * R, 4 * (1 + classes)].
        proposals: R for each image, with padding.
        first_label: The first class's label.
    """
    boxes, counts = proposals.boxes, proposals.counts
    check_tensor("proposals", boxes, ("B", "R", 4))
    images, rows, _ = boxes.shape
    check_tensor("logits", logits, (images * rows, "K"), boxes)
    check_tensor("deltas", deltas, (images * rows, 4 * logits.shape[1]), boxes)
    check_tensor("counts", counts, (images,), boxes)
    check_tensor("image_sizes", image_sizes, (images, 2), boxes)
    check_floating("logits", logits)
    # Scores add up to 1, so at most 1 / threshold of a proposal's classes can pass.
    slots = int(min(logits.shape[1] - 1, 1.001 / threshold if threshold > 0 else math.inf))
    return _roi_candidates(
        as_coordinates(boxes, deltas),
        image_sizes.long().contiguous(),
        counts.long().contiguous(),
        _detached(logits).contiguous(),
        _detached(deltas).contiguous(),
        slots=slots,
        threshold=float(threshold),
        min_size=MIN_DETECTION_SIZE,
        weights=tuple([float(weight) for weight in weights]),
        first_label=first_label,
    )
