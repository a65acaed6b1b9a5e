"""The keypoint losses of a dense head."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tridet.core.levels import Level, count_locations
from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.dense.group_rows import Rows
from tridet.ops.instances.mask_loss import assigned_boxes
from tridet.ops.normalise import new_losses
from tridet.ops.op import Op
from tridet.reference.instances import keypoint_loss as reference

_keypoint_loss = Op(
    "instances.keypoint_loss.keypoint_loss",
    reference.keypoint_loss,
    lambda predicted, *_, **__: new_losses(predicted, 2),
    differentiable=("predicted",),
    saved=("predicted", "keypoints", "sigmas", "box_index", "boxes", "starts", "ends", "divisors"),
)


def keypoint_loss(
    predicted: Tensor,
    keypoints: Tensor,
    sigmas: Tensor,
    box_index: Tensor,
    rows: Rows,
    levels: Sequence[Level],
    image_size: Sequence[int],
) -> Sequence[Tensor]:
    """The means over positives of one minus the object keypoint similarity, and of the visibilities' cross-entropy.

    Args:
        predicted: [B, K * 2 or K * 3, L]. A keypoint has x and y, in half strides from its cell's corner, and may have
            a visibility logit. Without that, the second loss is 0.
        keypoints: [T, K, 2 or 3], for each of `rows`: x and y as fractions of the image, and then 0 if it is hidden.
        sigmas: [K], each keypoint's standard deviation relative to the object's size, as in COCO.
        box_index: [B, L], of an `Assignment`.
        levels: Whose locations are cell centres.
        image_size: The height and width in which the boxes are given.

    Returns:
        Two float32 scalars, which are 0 without positives.
    """
    check_tensor("predicted", predicted, ("B", "C", count_locations(levels)))
    check_floating("predicted", predicted)
    check_tensor("sigmas", sigmas, ("K",), predicted)
    count = sigmas.shape[0]
    check_tensor("keypoints", keypoints, (rows.boxes.shape[0], count, "D"), predicted)
    if count == 0 or predicted.shape[1] not in (2 * count, 3 * count) or keypoints.shape[2] not in (2, 3):
        raise ShapeError(
            f"each of {count} keypoints needs 2 or 3 values, but predicted is {list(predicted.shape)} "
            f"and keypoints {list(keypoints.shape)}"
        )
    assigned = assigned_boxes(box_index, rows, predicted)
    truth = [values.detach().to(assigned[1].dtype).contiguous() for values in (keypoints, sigmas)]
    options = {"levels": tuple(levels), "image_size": tuple(image_size)}
    return _keypoint_loss(predicted.contiguous(), *truth, *assigned, **options).values
