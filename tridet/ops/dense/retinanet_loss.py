"""RetinaNet's focal and box losses on matched anchors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.dense_config import ClassLoss
from tridet.core.precision import widen
from tridet.core.structures import TargetsLike, as_targets
from tridet.cpu.dense.class_loss import sum_class_losses
from tridet.ops.checks import check_anchor_head, check_tensor
from tridet.ops.layout import dense_layout
from tridet.ops.normalise import new_losses
from tridet.ops.op import Op
from tridet.reference.dense import retinanet_loss as reference
from tridet.reference.reduction import Losses

BOX_LOSSES = ("l1", "smooth_l1", "giou", "diou", "ciou")


def _losses(logits: Sequence[Tensor], *_: object, **__: object) -> Losses:
    image_weights = logits[0].new_empty(logits[0].shape[0], dtype=torch.float32)
    return new_losses(image_weights, 2, kept=image_weights)


_retinanet_loss = Op(
    "dense.retinanet_loss.retinanet_loss",
    reference.retinanet_loss,
    _losses,
    differentiable=("logits", "deltas"),
    saved=("logits", "deltas", "anchors", "matches", "boxes", "labels", "counts", "divisors", "kept"),
    cpu=functools.partial(reference.retinanet_loss, sum_class_losses=sum_class_losses),
)


def retinanet_loss(
    class_logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Tensor,
    matches: Tensor,
    targets: TargetsLike,
    box_loss: str = "l1",
    weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    alpha: float = 0.25,
    gamma: float = 2.0,
) -> dict[str, Tensor]:
    """Each image's sums over its number of positives, averaged over the images, as float32 scalars.

    Args:
        class_logits: Per level [B, anchors per cell * classes, H, W], NCHW or channels-last.
        deltas: Per level [B, anchors per cell * 4, H, W].
        anchors: [A, 4] from `anchor_grid`.
        matches: [B, A] from `match_boxes`. An anchor that is `IGNORED`, or whose box is, has no loss.
        box_loss: "l1", "smooth_l1", "giou", "diou" or "ciou".
        weights: Of the encoded x, y, width and height.

    Returns:
        `classification`, which a label without a class makes NaN, and `bbox_regression`.
    """
    per_cell = check_anchor_head("class_logits", class_logits, deltas)
    first = class_logits[0]
    if box_loss not in BOX_LOSSES or len(weights) != 4:
        raise ValueError(f"box_loss must be one of {BOX_LOSSES} and weights four numbers: {box_loss!r}, {weights}")
    length = per_cell * sum(level.shape[2] * level.shape[3] for level in deltas)
    check_tensor("anchors", anchors, (length, 4), first)
    check_tensor("matches", matches, (first.shape[0], length), first)
    boxes, labels, counts = as_targets(targets, first.shape[0], first.device)
    anchors = widen(anchors.detach()).contiguous()
    losses = _retinanet_loss(
        dense_layout(class_logits)[0],
        dense_layout(deltas)[0],
        anchors,
        matches.int().contiguous(),
        boxes.to(anchors.dtype),
        labels,
        counts,
        class_loss=ClassLoss.focal(alpha, gamma),
        box_loss=box_loss,
        weights=tuple([float(weight) for weight in weights]),
    )
    return dict(zip(("classification", "bbox_regression"), losses.values))
