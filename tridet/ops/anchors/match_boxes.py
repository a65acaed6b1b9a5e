"""Matching anchors or proposals to the ground truth of a whole batch."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet.core.precision import widen
from tridet.core.structures import Targets, TargetsLike, as_targets
from tridet.cpu.anchors import match_boxes as cpu
from tridet.ops.checks import check_tensor
from tridet.ops.op import Op
from tridet.reference.anchors import match_boxes as reference


def _matches(anchors: Tensor, boxes: Tensor, *_: object, **__: object) -> Tensor:
    return boxes.new_empty((boxes.shape[0], anchors.shape[-2]), dtype=torch.int32)


_match_boxes = Op(
    "anchors.match_boxes.match_boxes", reference.match_boxes, _matches, cpu=cpu.match_boxes, reads_values=True
)


def checked_anchors(anchors: Tensor, targets: TargetsLike) -> tuple[Tensor, Targets]:
    """Dense [A, 4] or [B, A, 4] anchors and their targets, both in float32, or in float64 if the anchors are."""
    targets = as_targets(targets)
    per_image = isinstance(anchors, Tensor) and anchors.dim() == 3
    check_tensor("anchors", anchors, (targets.boxes.shape[0], "A", 4) if per_image else ("A", 4), targets.boxes)
    anchors = widen(anchors.detach() if anchors.requires_grad else anchors).contiguous()
    if targets.boxes.dtype != anchors.dtype:
        targets = Targets(targets.boxes.to(anchors.dtype), targets.labels, targets.counts)
    return anchors, targets


def match_boxes(
    anchors: Tensor,
    targets: TargetsLike,
    high: float,
    low: float,
    low_quality: bool = False,
    *,
    counts: Tensor | None = None,
    image_sizes: Tensor | None = None,
    boxes_appended: bool = False,
) -> Tensor:
    """Give each anchor the ground-truth box of highest IoU, the first in a tie. Memory is linear in both.

    A box labelled `IGNORED` is a region to ignore, and no anchor is matched to it. An anchor that would be background
    is ignored if at least half of it lies in such a region, or if their IoU reaches `low`.

    Args:
        anchors: [A, 4] for all images, or [B, A, 4].
        high: An anchor is matched from this IoU up.
        low: An anchor is background under this IoU, and ignored from here to `high`.
        low_quality: Also match the anchors that overlap some box more than any other anchor does.
        counts: [B]. Anchors from `counts[i]` on are padding, and ignored.
        image_sizes: [B, 2] heights and widths. Anchors that cross an image's border are ignored.
        boxes_appended: The anchors end with the padded `targets.boxes`, to which `counts` does not apply. Padding and
            regions among those are ignored.

    Returns:
        [B, A] int32: an index into that image's boxes, -1 for background, or -2 for ignored.
    """
    anchors, (boxes, labels, box_counts) = checked_anchors(anchors, targets)
    if not low <= high:
        raise ValueError(f"the low IoU threshold must not exceed the high one, got {low} and {high}")
    if counts is not None:
        check_tensor("counts", counts, box_counts.shape, anchors)
        counts = counts.long().contiguous()
    if image_sizes is not None:
        check_tensor("image_sizes", image_sizes, (boxes.shape[0], 2), anchors)
        image_sizes = image_sizes.long().contiguous()
    if boxes_appended and anchors.shape[-2] < boxes.shape[1]:
        raise ValueError(f"{anchors.shape[-2]} anchors cannot end with {boxes.shape[1]} boxes")
    matcher = reference.Matcher(float(high), float(low), bool(low_quality), boxes_appended)
    return _match_boxes(anchors, boxes, labels, box_counts, counts, image_sizes, matcher=matcher)
