"""The losses of DETR and its descendants, for all sets and the denoising queries at once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tridet.core.set_config import SetBins, SetConfig
from tridet.core.structures import Assignment
from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.dense.inputs import check_integers
from tridet.ops.op import Op
from tridet.ops.sets.inputs import (
    SetInputs,
    SetsLike,
    SetTargets,
    checked_inputs,
    count_sets,
    with_dense_rows,
)
from tridet.ops.sets.set_assign import match
from tridet.reference.sets import count_pairs
from tridet.reference.sets import set_loss as reference
from tridet.reference.sets.bin_losses import BinOptions, bin_offsets
from tridet.reference.sets.class_loss import ClassOptions
from tridet.reference.sets.count_pairs import Pairs

LEAST_BINS = 5
MOST_BINS = 127


class LossTable(NamedTuple):
    names: list[str]
    values: Tensor  # [len(names), S]


def _loss_names(bins: bool, cardinality: bool, denoising: bool) -> list[str]:
    names = ["classification", "l1", "giou"]
    if bins:
        names += ["distribution", "distillation"]
    if cardinality:
        names.append("cardinality_error")
    return names + [f"denoising_{name}" for name in names] if denoising else names


def _pairs(
    box_index: Tensor, *_: object, denoising_groups: int, denoising_size: int, dtype: torch.dtype, **__: object
) -> Pairs:
    sets, images, queries = box_index.shape
    shared_index = box_index.new_empty((images, 2 * denoising_groups * denoising_size + queries))
    return Pairs(shared_index, box_index.new_empty((2, sets, 4), dtype=dtype))


def _table(*inputs: Any, bin_options: BinOptions | None, cardinality: bool, **_: object) -> Tensor:
    box_index, shared_index, counts = inputs[-3:]
    names = _loss_names(bin_options is not None, cardinality, shared_index.shape[1] > box_index.shape[2])
    return counts.new_empty((len(names), box_index.shape[0]))


_count_pairs = Op("sets.count_pairs.count_pairs", count_pairs.count_pairs, _pairs)
_set_loss = Op("sets.set_loss.set_loss", reference.set_loss, _table, differentiable=("logits", "boxes", "bin_logits"))


def _checked_box_index(assignment: Assignment | Tensor, inputs: SetInputs) -> Tensor:
    box_index: Any = getattr(assignment, "box_index", assignment)
    first = inputs.logits[0]
    check_integers("assignment.box_index", box_index, (inputs.sets, first.shape[-3], inputs.queries), first)
    return box_index.long().contiguous()


def _checked_bins(bins: SetBins, inputs: SetInputs) -> tuple[Tensor, list[Tensor], BinOptions]:
    if not isinstance(bins, SetBins):
        raise TypeError(f"bins must be a SetBins, got {type(bins).__name__}")
    first = inputs.logits[0]
    shape = (first.shape[-3], 2 * inputs.denoising.groups * inputs.denoising.size + inputs.queries)
    check_tensor("bins.logits", bins.logits, ("L", *shape, "4 * bins"), first)
    layers, _, _, width = bins.logits.shape
    if width % 8 != 4 or not LEAST_BINS <= width // 4 <= MOST_BINS:
        raise ShapeError(f"each of 4 sides needs an odd number of {LEAST_BINS} to {MOST_BINS} bins, got {width} in all")
    whole_sets = 0  # those before the first that lacks the denoising queries
    for part in inputs.logits:
        if part.shape[-2] != shape[1]:
            break
        whole_sets += count_sets([part])
    if not 1 <= layers <= whole_sets:
        raise ShapeError(
            f"bins.logits has {layers} layers, but the first {whole_sets} sets have its {shape[1]} queries"
        )
    per_layer = isinstance(bins.references, Tensor) and bins.references.dim() == 4
    check_tensor("bins.references", bins.references, (layers, *shape, 4) if per_layer else (*shape, 4), first)
    check_tensor("bins.teacher", bins.teacher, (*shape, width), first)
    check_tensor("bins.teacher_class_logits", bins.teacher_class_logits, (*shape, first.shape[-1]), first)
    for name, tensor in zip(SetBins._fields, bins[:4]):
        check_floating(f"bins.{name}", tensor)
    reg_scale, up, temperature = [float(number) for number in bins[4:]]
    if not all(0 < number < math.inf for number in (reg_scale, up, temperature)):
        raise ValueError(f"the bins' reg_scale, up and temperature must be finite and above 0, got {bins[4:]}")
    options = BinOptions(bin_offsets(width // 4, up * reg_scale), reg_scale, temperature)
    return with_dense_rows(bins.logits), [with_dense_rows(tensor.detach()) for tensor in bins[1:4]], options


def set_loss_table(
    logits: SetsLike,
    boxes: SetsLike,
    targets: SetTargets,
    config: SetConfig,
    process_group: dist.ProcessGroup | None = None,
    *,
    assignment: Assignment | Tensor | None = None,
    denoising: tuple[int, int] | None = None,
    bins: SetBins | None = None,
    image_sizes: Tensor | None = None,
    cardinality: bool = False,
    abstaining_set: int = -1,
    no_object_label: bool = False,
) -> LossTable:
    """`set_loss` as one tensor, which takes gains in one launch, and with what it takes to repeat other libraries.

    Args:
        cardinality: Add a row without a gradient: the mean error in an image's number of predicted objects.
        abstaining_set: This set has no vote in the union.
        no_object_label: With softmax and no denoising, a box may have the last logit's label. Its query then learns
            the box, and "no object" as the unmatched queries do.
    """
    inputs = checked_inputs(logits, boxes, targets, config, denoising, image_sizes)
    bin_logits, bin_targets, bin_options = (None, [], None) if bins is None else _checked_bins(bins, inputs)
    box_index = match(inputs, config) if assignment is None else _checked_box_index(assignment, inputs)
    loss = config.class_loss
    softmax = loss.kind == "softmax"
    true_boxes, labels, starts, ends = inputs.rows
    shared_index, counts = _count_pairs(
        box_index,
        labels,
        starts,
        ends,
        classes=inputs.logits[0].shape[-1] - softmax,
        groups=config.groups,
        denoising_groups=inputs.denoising.groups,
        denoising_size=inputs.denoising.size,
        union=config.union,
        abstaining_set=abstaining_set,
        divisor=config.divisor,
        no_object_weight=float(loss.alpha) if softmax else None,
        no_object_label=softmax and no_object_label,
        dtype=true_boxes.dtype,
    )
    if process_group is not None:
        dist.all_reduce(counts, group=process_group)
    values = _set_loss(
        inputs.logits,
        inputs.boxes,
        bin_logits,
        bin_targets,
        *inputs.rows,
        inputs.image_sizes,
        box_index,
        shared_index,
        counts,
        class_loss=ClassOptions(loss.kind, float(loss.alpha), float(loss.gamma), loss.detach),
        bin_options=bin_options,
        union=config.union,
        iou_eps=float(config.iou_eps),
        clamp=config.clamp_boxes,
        ranks=1.0 if process_group is None else float(dist.get_world_size(process_group)),
        cardinality=cardinality,
    )
    return LossTable(_loss_names(bins is not None, cardinality, shared_index.shape[1] > inputs.queries), values)


def set_loss(
    logits: SetsLike,
    boxes: SetsLike,
    targets: SetTargets,
    config: SetConfig,
    process_group: dist.ProcessGroup | None = None,
    *,
    assignment: Assignment | Tensor | None = None,
    denoising: tuple[int, int] | None = None,
    bins: SetBins | None = None,
    image_sizes: Tensor | None = None,
) -> dict[str, Tensor]:
    """Match queries to boxes and compute the losses of `config`, each as float32 [S], before any gains.

    The other arguments are those of `set_assign`.

    Args:
        process_group: Normalise over all its ranks.
        assignment: Use its `box_index`, or such a tensor, in place of matching.
        bins: D-FINE's distributions, for the first sets.

    Returns:
        `classification`, which a label without a class makes NaN; `l1`; `giou`; and with `bins`, `distribution` and
        `distillation`. With denoising queries, each comes again as `denoising_classification` and so on. A set that
        has no bins, or no denoising queries, has 0 there.
    """
    names, values = set_loss_table(
        logits,
        boxes,
        targets,
        config,
        process_group,
        assignment=assignment,
        denoising=denoising,
        bins=bins,
        image_sizes=image_sizes,
    )
    return dict(zip(names, values.unbind()))
