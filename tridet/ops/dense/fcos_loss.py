"""FCOS's assignment and losses in one op."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tridet.core.dense_config import ClassLoss
from tridet.core.fcos_config import FCOSConfig
from tridet.core.levels import Level, count_locations
from tridet.core.structures import TargetsLike, as_targets
from tridet.cpu.dense.class_loss import sum_class_losses
from tridet.cpu.dense.fcos_assign import choose_boxes
from tridet.ops.checks import check_levels
from tridet.ops.layout import dense_layout
from tridet.ops.normalise import across_ranks, new_losses
from tridet.ops.op import DenseOp
from tridet.ops.shape_cache import remembered_by_shape
from tridet.reference.dense import fcos_loss as reference
from tridet.reference.reduction import Losses

NAMES = ("classification", "bbox_regression", "bbox_ctrness")


def _losses(
    logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    centerness_logits: Sequence[Tensor],
    *_: Tensor,
    levels: Sequence[Level],
    **__: object,
) -> Losses:
    box_index = logits[0].new_empty((logits[0].shape[0], count_locations(levels)), dtype=torch.int32)
    return new_losses(box_index, 3 if centerness_logits else 2, kept=box_index)


_fcos_loss = DenseOp(
    "dense.fcos_loss.fcos_loss",
    reference.fcos_loss,
    _losses,
    differentiable=("logits", "distances", "centerness_logits"),
    saved=("logits", "distances", "centerness_logits", "boxes", "labels", "counts", "divisors", "kept"),
    cpu=functools.partial(reference.fcos_loss, choose_boxes=choose_boxes, sum_class_losses=sum_class_losses),
)


def check_fcos_outputs(
    class_logits: Sequence[Tensor], distances: Sequence[Tensor], centerness_logits: Sequence[Tensor] | None
) -> None:
    check_levels("class_logits", class_logits)
    if class_logits[0].shape[1] == 0:
        raise ValueError("class_logits has no classes")
    check_levels("distances", distances, 4, class_logits)
    if centerness_logits is not None:
        check_levels("centerness_logits", centerness_logits, 1, class_logits)


@remembered_by_shape
def _checked_options(
    class_logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    centerness_logits: Sequence[Tensor] | None,
    strides: Sequence[int],
    config: FCOSConfig,
    padded_size: Sequence[int] | None,
    in_strides: bool,
) -> dict[str, object]:
    check_fcos_outputs(class_logits, distances, centerness_logits)
    return {
        "levels": config.levels([level.shape[2:] for level in class_logits], strides, padded_size, in_strides),
        "closed": config.closed_ranges,
        "class_loss": ClassLoss.focal(config.focal_alpha, config.focal_gamma),
        "box_loss": config.box_loss,
        "weighted": config.weight_box_loss,
    }


def fcos_loss(
    class_logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    centerness_logits: Sequence[Tensor] | None,
    targets: TargetsLike,
    strides: Sequence[int],
    config: FCOSConfig,
    process_group: ProcessGroup | None = None,
    *,
    padded_size: Sequence[int] | None = None,
    in_strides: bool = False,
) -> dict[str, Tensor]:
    """Assign targets and compute FCOS's losses, as float32 scalars. A label without a class makes the first NaN.

    Args:
        class_logits: Per level [B, classes, H, W], NCHW or channels-last.
        distances: Per level [B, 4, H, W]: left, top, right and bottom, in pixels.
        centerness_logits: Per level [B, 1, H, W], or None for a head without center-ness.
        targets: torchvision's list of dicts, or `Targets`. A box labelled `IGNORED` is a region to ignore.
        process_group: Normalise over the positives of all its ranks.
        padded_size, in_strides: See `FCOSConfig.levels`.

    Returns:
        `classification`, `bbox_regression` and, given its logits, `bbox_ctrness`.
    """
    options = _checked_options(class_logits, distances, centerness_logits, strides, config, padded_size, in_strides)
    first = class_logits[0]
    boxes, labels, counts = as_targets(targets, first.shape[0], first.device)
    losses = _fcos_loss(
        dense_layout(class_logits)[0],
        dense_layout(distances)[0],
        [level.contiguous() for level in centerness_logits or ()],
        boxes if first.dtype == torch.float64 else boxes.float(),
        labels,
        counts,
        **options,
    )
    return dict(zip(NAMES, across_ranks(losses, process_group)))
