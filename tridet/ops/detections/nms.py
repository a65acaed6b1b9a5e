"""Non-maximum suppression: torchvision's two functions, and a padded one that never reads the device."""

from __future__ import annotations

import math

import torch
import torchvision.ops
from torch import Tensor

from tridet.core.precision import widen
from tridet.core.structures import Detections, Proposals
from tridet.cpu.detections import nms as cpu
from tridet.ops.checks import check_tensor
from tridet.ops.detections.candidates import Candidates
from tridet.ops.drop_in import drop_in
from tridet.ops.op import Op
from tridet.reference.detections import nms as reference
from tridet.reference.detections.nms import Kept


def _empty_kept(boxes: Tensor, scores: Tensor, groups: Tensor | None, *_: object, limit: int, **__: object) -> Kept:
    shape = (*scores.shape[:-1], limit)
    indices = boxes.new_empty(shape, dtype=torch.int64)
    kept_groups = None if groups is None else indices.new_empty(shape)
    counts = indices.new_empty(shape[:-1])
    return Kept(boxes.new_empty((*shape, 4)), scores.new_empty(shape), kept_groups, indices, counts)


def _empty_proposals(boxes: Tensor, logits: Tensor, *, limit: int, **_: object) -> Proposals:
    images = logits.shape[0]
    counts = boxes.new_empty(images, dtype=torch.int64)
    return Proposals(boxes.new_empty((images, limit, 4)), logits.new_empty((images, limit)), counts)


_greedy_nms = Op("detections.nms.greedy_nms", reference.greedy_nms, _empty_kept, cpu=cpu.greedy_nms, reads_values=True)
_level_nms = Op(
    "detections.level_nms.level_nms", reference.level_nms, _empty_proposals, cpu=cpu.level_nms, reads_values=True
)


def _prepared(values: Tensor) -> Tensor:
    if values.requires_grad:
        values = values.detach()
    return values if values.dtype == torch.float32 and values.is_contiguous() else widen(values).contiguous()


def _checked(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, leading: tuple[str, ...]
) -> tuple[Tensor, Tensor, Tensor | None]:
    check_tensor("boxes", boxes, (*leading, 4))
    shape = boxes.shape[:-1]
    check_tensor("scores", scores, shape, boxes)
    if groups is not None:
        check_tensor("idxs" if len(leading) == 1 else "groups", groups, shape, boxes)
        if groups.is_floating_point():  # only equality matters, and equal numbers have equal bits but for -0
            groups = (groups.detach() + 0.0).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[groups.itemsize])
        groups = groups.long().contiguous()
    return _prepared(boxes), _prepared(scores), groups


def as_threshold(iou_threshold: float) -> float:
    """The threshold, made finite by clamping it to a range that holds every IoU."""
    if not -math.inf <= iou_threshold <= math.inf:
        raise ValueError(f"iou_threshold must be a number, got {iou_threshold}")
    return min(max(float(iou_threshold), -1.0), 2.0)


def as_limit(max_output: int) -> int:
    if isinstance(max_output, float) or max_output < 1:
        raise ValueError(f"max_output must be a whole number from 1 up, got {max_output!r}")
    return max_output


def _nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float) -> Tensor:
    boxes, scores, groups = _checked(boxes, scores, groups, ("N",))
    threshold = as_threshold(iou_threshold)
    if boxes.shape[0] == 0:
        return boxes.new_empty(0, dtype=torch.int64)
    kept = _greedy_nms(boxes, scores, groups, None, threshold=threshold, limit=boxes.shape[0], padded=False)
    if torch.compiler.is_compiling():
        return kept.indices[kept.indices >= 0]
    return kept.indices[: kept.counts.item()]


@drop_in(torchvision.ops.nms)
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Drop each box whose IoU with a better, kept box exceeds `iou_threshold`.

    Args:
        boxes: [N, 4] in xyxy.
        scores: [N]. Ties go to the lowest index, and NaN ranks last.

    Returns:
        The kept boxes' indices, best first.
    """
    return _nms(boxes, scores, None, iou_threshold)


@drop_in(torchvision.ops.batched_nms)
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which only boxes with the same one of the [N] `idxs` suppress each other."""
    if isinstance(boxes, Tensor) and boxes.shape == (0,):  # as `torch.tensor([])` makes it, and torchvision accepts
        return boxes.new_empty(0, dtype=torch.int64)
    return _nms(boxes, scores, idxs, iou_threshold)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    *,
    groups: Tensor | None = None,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`batched_nms` for each image of a batch, with fixed shapes. Its kernels never read from the device.

    Args:
        boxes: [B, N, 4].
        scores: [B, N].
        max_output: The most boxes to keep per image. The work stops there.
        groups: [B, N], such as classes or levels.
        counts: [B]. Boxes from `counts[i]` on are padding.

    Returns:
        [B, max_output] indices, best first and padded with -1, and [B]: how many are not padding.
    """
    boxes, scores, groups = _checked(boxes, scores, groups, ("B", "N"))
    if counts is not None:
        check_tensor("counts", counts, boxes.shape[:1], boxes)
        counts = counts.long().contiguous()
    threshold = as_threshold(iou_threshold)
    kept = _greedy_nms(boxes, scores, groups, counts, threshold=threshold, limit=as_limit(max_output), padded=False)
    return kept.indices, kept.counts


def keep_detections(candidates: Candidates, iou_threshold: float, max_output: int) -> Detections:
    """NMS within each class, on [B, N] candidates. The survivors are padded to `max_output` or to N."""
    boxes, scores, labels = candidates
    limit = min(as_limit(max_output), max(1, scores.shape[1]))
    kept = _greedy_nms(boxes, scores, labels, None, threshold=as_threshold(iou_threshold), limit=limit, padded=True)
    return Detections(kept.boxes, kept.scores, kept.groups, kept.counts)


def keep_proposals(candidates: Candidates, levels: int, iou_threshold: float, max_output: int) -> Proposals:
    """NMS within each level, on `dense_candidates` whose scores are logits. The proposals get probabilities."""
    boxes, logits, _ = candidates
    limit = min(as_limit(max_output), logits.shape[1])
    return _level_nms(boxes, logits, levels=levels, threshold=as_threshold(iou_threshold), limit=limit)
