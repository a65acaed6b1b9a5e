"""NMS for a whole batch of a head that has decoded its own boxes and scores, as YOLO's has."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from tridet.cpu.detections.nms import survivors
from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.detections.nms import as_limit, as_threshold
from tridet.ops.op import Op
from tridet.reference.detections import flat_nms as reference
from tridet.reference.detections.flat_nms import FlatDetections

_flat_nms = Op(
    "detections.flat_nms.flat_nms",
    reference.flat_nms,
    reference.empty_detections,
    cpu=functools.partial(reference.flat_nms, survivors=survivors),
    reads_values=True,
)


def flat_nms(
    outputs: Tensor,
    classes: int,
    score_threshold: float,
    iou_threshold: float,
    max_output: int,
    *,
    max_candidates: int,
    class_offset: float,
    multi_label: bool = False,
    allowed: Tensor | None = None,
) -> FlatDetections:
    """Each image's detections, with fixed shapes. The kernels never read from the device.

    Args:
        outputs: [B, 4 + classes + extras, L]: a box's centre and size, each class's score, and values to carry along.
        score_threshold: A candidate's score exceeds this. A location with a NaN score has no candidate.
        max_output: The most detections to keep per image.
        max_candidates: Only this many of an image's best candidates enter NMS.
        class_offset: Boxes are compared after moving them by this times their class, along both axes. So 0 lets all
            classes suppress each other, and a value beyond the image's size keeps them apart.
        multi_label: Every class of a location may be a candidate, and not only its best.
        allowed: [classes] bool. Candidates of the other classes are dropped.
    """
    check_tensor("outputs", outputs, ("B", "C", "L"))
    check_floating("outputs", outputs)
    _, channels, length = outputs.shape
    if not 1 <= classes <= channels - 4 or not 1 <= classes * length < 2**31:
        raise ShapeError(f"outputs of {list(outputs.shape)} need 4 + {classes} channels, and 1 to 2^31 scores an image")
    if allowed is not None:
        check_tensor("allowed", allowed, (classes,), outputs)
        allowed = allowed.to(torch.bool).contiguous()
    if max_candidates < 1:
        raise ValueError(f"max_candidates must be at least 1, got {max_candidates}")
    candidates = min(max_candidates, length * classes if multi_label else length)
    return _flat_nms(
        outputs.detach().contiguous(),
        allowed,
        classes=classes,
        score_threshold=float(score_threshold),
        iou_threshold=as_threshold(iou_threshold),
        multi_label=multi_label,
        class_offset=float(class_offset),
        candidates=candidates,
        limit=min(as_limit(max_output), candidates),
    )
