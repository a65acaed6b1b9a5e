"""ATSS, task-aligned and dynamic-k assignment."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.dense_config import DenseConfig, DynamicK
from tridet.core.levels import Level, count_locations
from tridet.core.structures import Assignment, FlatTargets, TargetsLike
from tridet.cpu.dense.dense_assign import assign_image
from tridet.ops.dense.inputs import HeadLike, Inputs, as_head, checked_inputs
from tridet.ops.op import Op
from tridet.reference.dense import dense_assign as reference
from tridet.reference.dense.reach import Reach


def _assignment(
    logits: Sequence[Tensor], distances: Sequence[Tensor], *_: object, levels: Sequence[Level], **__: object
) -> Assignment:
    first = distances[0]
    shape = (first.shape[0], count_locations(levels))
    return Assignment(
        box_index=first.new_empty(shape, dtype=torch.int64),
        labels=first.new_empty(shape, dtype=torch.int64),
        quality=first.new_empty(shape, dtype=torch.promote_types(first.dtype, torch.float32)),
    )


_dense_assign = Op(
    "dense.dense_assign.dense_assign",
    reference.dense_assign,
    _assignment,
    cpu=functools.partial(reference.dense_assign, assign_image=assign_image),
    reads_values=True,
)


def assign(inputs: Inputs, config: DenseConfig, objectness: Sequence[Tensor] = ()) -> Assignment:
    logits, distances, objectness = (
        [level.detach() for level in head] for head in (inputs.logits, inputs.distances, objectness)
    )
    bins = distances[0].shape[1] // 4
    reach = Reach(float(config.first_bin), float(config.first_bin + bins - 1)) if config.full_reach else None
    assigner = config.assigner
    # PyTorch 2.11 cannot compile `vars(assigner)`.
    options = {name: getattr(assigner, name) for name in type(assigner).__dataclass_fields__}
    return _dense_assign(logits, distances, objectness, *inputs.rows, levels=inputs.levels, reach=reach, **options)


def dense_assign(
    class_logits: HeadLike,
    distances: HeadLike,
    targets: TargetsLike | FlatTargets,
    strides: Sequence[int],
    config: DenseConfig,
    *,
    level_shapes: Sequence[Sequence[int]] | None = None,
    objectness: HeadLike | None = None,
) -> Assignment:
    """Choose each location's box and soft target by the rule of `config.assigner`. There is no gradient.

    A box without a class or without a finite area claims nothing. The locations inside a box labelled `IGNORED` that
    no other box wins are `IGNORED`. Where a predicted box is not finite, the quality is NaN.

    Args:
        class_logits: Per level [B, classes, H, W], NCHW or channels-last; or one flat [B, classes, L].
        distances: In the same form, left, top, right and bottom in strides: 4 channels, or 4 * bins logits with each
            side's bins adjacent.
        targets: torchvision's list of dicts, `Targets` or `FlatTargets`.
        level_shapes: For flat heads, each level's height and width.
        objectness: For SimOTA's class cost, logits in the same form with 1 channel.

    Returns:
        `box_index` counts among the image's own boxes, in the order given.
    """
    inputs = checked_inputs(class_logits, distances, targets, strides, config, level_shapes)
    assigner = config.assigner
    if objectness is None:
        return assign(inputs, config)
    if not isinstance(assigner, DynamicK) or assigner.class_cost != "bce":
        raise ValueError(f'only DynamicK(class_cost="bce") uses objectness, but the assigner is {assigner}')
    return assign(inputs, config, as_head("objectness", objectness, 1, inputs.logits))
