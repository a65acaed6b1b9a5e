"""The loss of masks that are linear combinations of prototypes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.dense.group_rows import Rows
from tridet.ops.dense.inputs import check_integers
from tridet.ops.layout import dense_layout
from tridet.ops.normalise import new_losses
from tridet.ops.op import Op
from tridet.reference.instances import mask_loss as reference

MOST_PROTOTYPES = 128

_mask_loss = Op(
    "instances.mask_loss.mask_loss",
    reference.mask_loss,
    lambda coefficients, *_, **__: new_losses(coefficients, 1),
    differentiable=("coefficients", "prototypes"),
    saved=("coefficients", "prototypes", "masks", "box_index", "boxes", "starts", "ends", "divisors"),
)


def assigned_boxes(box_index: Tensor, rows: Rows, head: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The checked `box_index`, boxes, starts and ends that go with a flat [B, C, L] head."""
    images, _, length = head.shape
    check_integers("box_index", box_index, (images, length), head)
    check_tensor("boxes", rows.boxes, ("T", 4), head)
    check_tensor("starts", rows.starts, (images,), head)
    boxes = rows.boxes.to(torch.promote_types(head.dtype, torch.float32)).contiguous()
    return box_index.long().contiguous(), boxes, rows.starts, rows.ends


def mask_loss(
    coefficients: Tensor,
    prototypes: Tensor,
    masks: Tensor,
    box_index: Tensor,
    rows: Rows,
    image_size: Sequence[int],
    *,
    indexed: bool,
) -> Tensor:
    """The mean over positives of a mask's cross-entropy, summed inside the ground-truth box and divided by its area.

    Args:
        coefficients: [B, C, L]. A location's mask logits are its coefficients times the prototypes.
        prototypes: [B, C, H, W], NCHW or channels-last. They span the image.
        masks: [T, H, W], one for each of `rows`. If `indexed`, [B, H, W] in which i + 1 marks an image's box i.
        box_index: [B, L], of an `Assignment`.
        image_size: The height and width in which the boxes are given.

    Returns:
        A float32 scalar, which is 0 without positives.
    """
    check_tensor("coefficients", coefficients, ("B", "C", "L"))
    images, channels, _ = coefficients.shape
    check_tensor("prototypes", prototypes, (images, channels, "H", "W"), coefficients)
    check_floating("coefficients", coefficients)
    check_floating("prototypes", prototypes)
    if not 1 <= channels <= MOST_PROTOTYPES:
        raise ShapeError(f"there must be 1 to {MOST_PROTOTYPES} prototypes, got {channels}")
    check_tensor("masks", masks, (images if indexed else rows.boxes.shape[0], *prototypes.shape[2:]), coefficients)
    dtype = torch.promote_types(coefficients.dtype, prototypes.dtype)
    coefficients = coefficients.to(dtype).contiguous()
    (prototypes,), _ = dense_layout([prototypes.to(dtype)])
    assigned = assigned_boxes(box_index, rows, coefficients)
    options = {"image_size": tuple(image_size), "indexed": indexed}
    return _mask_loss(coefficients, prototypes, masks.detach().contiguous(), *assigned, **options).values[0]
