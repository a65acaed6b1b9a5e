"""The arguments of `set_assign` and `set_loss`: checked, and with predictions and targets each in one form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.core.set_config import SetConfig
from tridet.core.structures import FlatTargets, Targets, TargetsLike, checked_target, upload
from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.dense.group_rows import Rows
from tridet.ops.dense.inputs import flat_rows, padded_rows

MOST_ROWS = 2**24  # strides reach the kernels as float32, counted in rows

SetsLike = Tensor | Sequence[Tensor]
SetTargets = TargetsLike | FlatTargets | Rows


class Denoising(NamedTuple):
    groups: int
    size: int  # a group has twice as many queries


class SetInputs(NamedTuple):
    logits: list[Tensor]  # parts of [s, B, q, classes] or [B, q, classes]
    boxes: list[Tensor]
    rows: Rows
    image_sizes: Tensor | None
    denoising: Denoising
    sets: int
    queries: int  # those that are matched


def count_sets(parts: Sequence[Tensor]) -> int:
    return sum([part.shape[0] if part.dim() == 4 else 1 for part in parts])


def with_dense_rows(part: Tensor) -> Tensor:
    """The [..., B, Q, C] tensor, copied unless each image's [Q, C] is dense, and whole rows from the next."""
    if part.is_contiguous():
        return part
    *outer, row_stride, column_stride = part.stride()
    width = part.shape[-1]
    fits = row_stride == width and column_stride == 1
    extent = part.shape[-2] * width
    axes = list(zip(outer, part.shape))
    for stride, size in axes if outer[0] < outer[-1] else axes[::-1]:  # from the inner axis to the outer
        if size > 1:
            fits = fits and extent <= stride < MOST_ROWS * width and stride % width == 0
            extent = stride * size
    return part if fits else part.contiguous()


def _as_parts(name: str, value: SetsLike) -> list[Tensor]:
    """A list of floating tensors of one dtype."""
    parts: list[Any] = list(value) if isinstance(value, (list, tuple)) else [value]
    if not parts:
        raise ValueError(f"{name} is an empty list")
    dtype = None
    for part in parts:
        if not isinstance(part, Tensor):
            raise TypeError(f"{name} must be a tensor or a list of tensors, got {type(part).__name__}")
        if part.dim() not in (3, 4) or part.numel() == 0:
            raise ShapeError(f"{name} must be [S, B, Q, ·] or [B, Q, ·], and not empty, got {list(part.shape)}")
        check_floating(name, part)
        dtype = part.dtype if dtype in (None, part.dtype) else torch.promote_types(dtype, part.dtype)
    return [with_dense_rows(part if part.dtype == dtype else part.to(dtype)) for part in parts]


def _joined_rows(targets: Sequence[dict[str, Tensor]], images: int, device: torch.device) -> Rows:
    if len(targets) != images:
        raise ValueError(f"there are {images} images but targets for {len(targets)}")
    boxes, labels = zip(*[checked_target(index, target) for index, target in enumerate(targets)])
    offsets = [0]
    for image_boxes in boxes:
        offsets.append(offsets[-1] + image_boxes.shape[0])
    all_boxes = torch.cat(boxes) if offsets[-1] else boxes[0].new_zeros((1, 4))
    all_labels = torch.cat(labels) if offsets[-1] else labels[0].new_zeros(1)
    if all_boxes.device != device or all_labels.device != device:
        raise ValueError(f"the targets are on {all_boxes.device} and {all_labels.device}, expected {device}")
    # Two rows of even length, so that both are aligned for any number of images.
    bounds = upload([offsets[:-1] + [0] * (images % 2), offsets[1:] + [0] * (images % 2)], torch.int64, device)
    return Rows(all_boxes.detach(), all_labels.long(), bounds[0, :images], bounds[1, :images])


def _as_rows(targets: SetTargets, like: Tensor) -> Rows:
    if isinstance(targets, Rows):
        return targets
    if isinstance(targets, FlatTargets):
        return flat_rows(targets, like.detach()[0] if like.dim() == 4 else like)
    if isinstance(targets, Targets):
        return padded_rows(targets, like.detach()[0] if like.dim() == 4 else like)
    if not isinstance(targets, Sequence):
        raise TypeError(f"targets must be a list of dicts, Targets or FlatTargets, got {type(targets).__name__}")
    return _joined_rows(targets, like.shape[-3], like.device)  # type: ignore[arg-type]


def _checked_denoising(denoising: tuple[int, int] | None) -> Denoising:
    if denoising is None:
        return Denoising(0, 0)
    if not isinstance(denoising, (tuple, list)) or len(denoising) != 2:
        raise TypeError(f"denoising must be (groups, size), got {denoising!r}")
    if not all(isinstance(number, (int, torch.SymInt)) and number >= 0 for number in denoising):
        raise ValueError(f"denoising's groups and size must be integers of at least 0, got {denoising}")
    return Denoising(*denoising)


def checked_inputs(
    logits: SetsLike,
    boxes: SetsLike,
    targets: SetTargets,
    config: SetConfig,
    denoising: tuple[int, int] | None,
    image_sizes: Tensor | None,
) -> SetInputs:
    if not isinstance(config, SetConfig):
        raise TypeError(f"config must be a SetConfig, got {type(config).__name__}")
    logit_parts = _as_parts("logits", logits)
    box_parts = _as_parts("boxes", boxes)
    if len(logit_parts) != len(box_parts):
        raise ValueError(f"logits has {len(logit_parts)} tensors, but boxes {len(box_parts)}")
    first = logit_parts[0]
    images, _, classes = first.shape[-3:]
    for logit_part, box_part in zip(logit_parts, box_parts):
        check_tensor("logits", logit_part, ("S", images, "Q", classes)[-logit_part.dim() :], first)
        check_tensor("boxes", box_part, (*logit_part.shape[:-1], 4), first)
    if config.class_loss.kind == "softmax" and classes < 2:
        raise ShapeError("softmax needs a logit for each class and a last one for no object, but there is only one")

    denoising = _checked_denoising(denoising)
    leading = 2 * denoising.groups * denoising.size
    lengths = [part.shape[-2] for part in logit_parts]
    queries = max(lengths) - leading
    if queries < 1 or any(length not in (queries, queries + leading) for length in lengths):
        raise ShapeError(
            f"the sets have {lengths} queries, but all need one number, after {leading} denoising queries or none"
        )
    if queries % config.groups:
        raise ShapeError(f"{queries} queries do not make {config.groups} equal groups")
    if images * (queries + leading) >= MOST_ROWS:
        raise ValueError(f"a set may have fewer than {MOST_ROWS} queries in all, got {images} x {queries + leading}")

    rows = _as_rows(targets, first)
    dtype = torch.float64 if torch.float64 in (first.dtype, box_parts[0].dtype) else torch.float32
    if rows.boxes.dtype != dtype:
        rows = Rows(rows.boxes.to(dtype), rows.labels, rows.starts, rows.ends)
    if image_sizes is not None:
        check_tensor("image_sizes", image_sizes, (images, 2), first)
        image_sizes = image_sizes.detach().contiguous()
    return SetInputs(logit_parts, box_parts, rows, image_sizes, denoising, count_sets(logit_parts), queries)
