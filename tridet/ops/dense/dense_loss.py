"""The soft-target losses of FCOS's descendants."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tridet.core.dense_config import CLASS_LOSSES, DenseConfig
from tridet.core.levels import Level, count_locations
from tridet.core.structures import IGNORED, Assignment, FlatTargets, TargetsLike
from tridet.cpu.dense.class_loss import sum_class_losses
from tridet.ops.checks import check_floating, check_tensor
from tridet.ops.dense.dense_assign import assign
from tridet.ops.dense.group_rows import Rows
from tridet.ops.dense.inputs import HeadLike, Inputs, check_integers, checked_inputs
from tridet.ops.normalise import across_ranks, new_losses
from tridet.ops.op import Op
from tridet.reference.dense import dense_loss as reference
from tridet.reference.reduction import Losses


def _losses(
    logits: Sequence[Tensor],
    distances: Sequence[Tensor],
    *_: object,
    levels: Sequence[Level],
    l1_loss: bool,
    **__: object,
) -> Losses:
    box_weights = logits[0].new_empty((logits[0].shape[0], count_locations(levels)), dtype=torch.float32)
    return new_losses(box_weights, 3 if l1_loss or distances[0].shape[1] > 4 else 2, kept=box_weights)


_dense_loss = Op(
    "dense.dense_loss.dense_loss",
    reference.dense_loss,
    _losses,
    differentiable=("logits", "distances"),
    saved=(
        "logits",
        "distances",
        "boxes",
        "starts",
        "ends",
        "box_index",
        "location_labels",
        "quality",
        "class_weights",
        "divisors",
        "kept",
    ),
    cpu=functools.partial(reference.dense_loss, sum_class_losses=sum_class_losses),
)


def _checked_assignment(assignment: Assignment, inputs: Inputs) -> Assignment:
    first = inputs.logits[0]
    shape = (first.shape[0], count_locations(inputs.levels))
    if not all(hasattr(assignment, name) for name in Assignment._fields):
        raise TypeError(f"assignment needs box_index, labels and quality, got {type(assignment).__name__}")
    check_integers("assignment.box_index", assignment.box_index, shape, first)
    check_integers("assignment.labels", assignment.labels, shape, first)
    check_tensor("assignment.quality", assignment.quality, shape, first)
    check_floating("assignment.quality", assignment.quality)
    return Assignment(
        box_index=assignment.box_index.long().contiguous(),
        labels=assignment.labels.long().contiguous(),
        quality=assignment.quality.detach().to(inputs.rows.boxes.dtype).contiguous(),
    )


def dense_loss(
    class_logits: HeadLike,
    distances: HeadLike,
    targets: TargetsLike | FlatTargets | Rows,
    strides: Sequence[int],
    config: DenseConfig,
    process_group: ProcessGroup | None = None,
    *,
    assignment: Assignment | None = None,
    level_shapes: Sequence[Sequence[int]] | None = None,
    class_weights: Tensor | None = None,
    ignored: Tensor | None = None,
) -> dict[str, Tensor]:
    """Assign targets and compute the losses of `config`, as float32 scalars before any gains.

    The other arguments are those of `dense_assign`.

    Args:
        process_group: Normalise over all its ranks.
        assignment: Use this in place of `config.assigner`. Its labels say which locations are positives.
        class_weights: [classes]. Each multiplies its class's loss at every location, and no divisor.
        ignored: [B, L] bool: locations that have no loss, whatever their assignment.

    Returns:
        `classification`, which a label without a class makes NaN; `bbox_regression`; and `distribution` for a head
        with bins, or `l1` with `config.l1_loss`.
    """
    inputs = checked_inputs(class_logits, distances, targets, strides, config, level_shapes)
    first = inputs.logits[0]
    if config.l1_loss and inputs.distances[0].shape[1] > 4:
        raise ValueError(
            f"l1_loss is for distances without bins, but they have {inputs.distances[0].shape[1]} channels"
        )
    if class_weights is not None:
        check_tensor("class_weights", class_weights, first.shape[1:2], first)
        class_weights = class_weights.detach().to(torch.promote_types(first.dtype, torch.float32)).contiguous()
    assignment = assign(inputs, config) if assignment is None else _checked_assignment(assignment, inputs)
    labels = assignment.labels
    if ignored is not None:
        check_tensor("ignored", ignored, labels.shape, first)
        if ignored.dtype != torch.bool:
            raise TypeError(f"ignored must be bool, got {ignored.dtype}")
        labels = labels.masked_fill(ignored, IGNORED)
    losses = _dense_loss(
        inputs.logits,
        inputs.distances,
        *inputs.rows,
        assignment.box_index,
        labels,
        assignment.quality,
        class_weights,
        levels=inputs.levels,
        class_loss=CLASS_LOSSES[config.class_loss],
        class_divisor=config.class_divisor,
        box_loss=config.box_loss,
        box_weight=config.box_weight,
        distribution_gap=float(config.distribution_gap),
        first_bin=float(config.first_bin),
        l1_loss=config.l1_loss,
    )
    names = ("classification", "bbox_regression", "l1" if config.l1_loss else "distribution")
    return dict(zip(names, across_ranks(losses, process_group, reference.LEAST_DIVISOR)))
