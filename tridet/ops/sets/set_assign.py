"""Hungarian matching for every set, image and group of queries at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.set_config import SetConfig
from tridet.core.structures import Assignment
from tridet.ops.op import Op
from tridet.ops.sets.inputs import SetInputs, SetsLike, SetTargets, checked_inputs, count_sets
from tridet.reference.sets import set_assign as reference
from tridet.reference.sets.set_assign import Costs, PairTargets


def _box_index(logits: Sequence[Tensor], *_: object, queries: int, **__: object) -> Tensor:
    return logits[0].new_empty((count_sets(logits), logits[0].shape[-3], queries), dtype=torch.int64)


def _targets(_boxes: Sequence[Tensor], box_index: Tensor, true_boxes: Tensor, *_: object, **__: object) -> PairTargets:
    return PairTargets(torch.empty_like(box_index), true_boxes.new_empty(box_index.shape))


_set_assign = Op("sets.set_assign.set_assign", reference.set_assign, _box_index, reads_values=True)
_pair_targets = Op("sets.set_assign.pair_targets", reference.pair_targets, _targets)


def match(inputs: SetInputs, config: SetConfig) -> Tensor:
    """[S, B, Q]: each matched query's box, or -1."""
    numbers = (*config.cost_weights, config.cost_alpha, config.cost_gamma, config.iou_eps)
    return _set_assign(
        [part.detach() for part in inputs.logits],
        [part.detach() for part in inputs.boxes],
        *inputs.rows,
        inputs.image_sizes,
        queries=inputs.queries,
        groups=config.groups,
        class_cost=config.class_cost,
        costs=Costs(*[float(number) for number in numbers]),
        non_finite_cost=config.non_finite_cost,
        clamp=config.clamp_boxes,
    )


def set_assign(
    logits: SetsLike,
    boxes: SetsLike,
    targets: SetTargets,
    config: SetConfig,
    *,
    denoising: tuple[int, int] | None = None,
    image_sizes: Tensor | None = None,
) -> Assignment:
    """Match each set's queries to each image's boxes, at the least total cost. There is no gradient.

    A set is one layer's predictions, or the encoder's proposals.

    Args:
        logits: [S, B, Q, classes]; [B, Q, classes] for one set; or a list of such, whose sets follow each other.
            Transposed or sliced stacks are read where they lie.
        boxes: In the same form, with 4 numbers: centre and size, as fractions of the image.
        targets: torchvision's list of dicts, `Targets` or `FlatTargets`, with boxes in the predictions' format.
        denoising: `(G, M)`: G groups of 2 M denoising queries come before the Q that are matched. Slot j < M of a
            group learns box j, if there is one. A tensor of the list that has only Q queries has no such groups.
        image_sizes: [B, 2] heights and widths. They say that the targets' boxes are xyxy pixels.

    Returns:
        [S, B, Q] each: `box_index` among the image's own boxes, their `labels`, and the pairs' IoU as `quality`.
    """
    inputs = checked_inputs(logits, boxes, targets, config, denoising, image_sizes)
    box_index = match(inputs, config)
    true_boxes, labels, starts, _ = inputs.rows
    parts = [part.detach() for part in inputs.boxes]
    paired = _pair_targets(
        parts,
        box_index,
        true_boxes,
        labels,
        starts,
        inputs.image_sizes,
        iou_eps=float(config.iou_eps),
        clamp=config.clamp_boxes,
    )
    return Assignment(box_index, paired.labels, paired.quality)
