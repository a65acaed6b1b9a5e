"""The arguments of `dense_assign` and `dense_loss`: checked, and with heads and targets each in one form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.dense_config import DenseConfig
from tridet.core.levels import Level, count_locations
from tridet.core.structures import FlatTargets, TargetsLike, as_targets
from tridet.ops.checks import ShapeError, check_floating, check_levels, check_tensor
from tridet.ops.dense.group_rows import Rows, group_rows
from tridet.ops.layout import dense_layout

MOST_BINS = 64
LEAST_SIGNED_BINS = 3  # -1, 0 and 1 stride
MOST_LOCATIONS = 2**24  # sizes reach the kernels as float32

HeadLike = Sequence[Tensor] | Tensor


class Inputs(NamedTuple):
    logits: list[Tensor]
    distances: list[Tensor]
    rows: Rows
    levels: tuple[Level, ...]


def as_head(name: str, head: HeadLike, channels: int | None = None, like: list[Tensor] | None = None) -> list[Tensor]:
    """Dense per-level maps, or a list of one dense [B, C, L]. They agree with `like` in all but their channels."""
    if like is not None and isinstance(head, Tensor) != (like[0].dim() == 3):
        raise TypeError(f"class_logits and {name} must both be lists of maps, or both be flat tensors")
    if not isinstance(head, Tensor):
        check_levels(name, head, channels, like)
        return dense_layout(head)[0]
    images, _, length = ("B", "C", "L") if like is None else like[0].shape
    check_tensor(name, head, (images, channels or "C", length), None if like is None else like[0])
    check_floating(name, head)
    return [head if head.is_contiguous() or head.mT.is_contiguous() else head.contiguous()]


def check_bins(distances: Sequence[Tensor], first_bin: int) -> None:
    channels = distances[0].shape[1]
    if channels % 4 or not 4 <= channels <= 4 * MOST_BINS:
        raise ShapeError(f"distances need 4 channels, or 4 times up to {MOST_BINS} bins, got {channels}")
    if first_bin and channels < 4 * LEAST_SIGNED_BINS:
        raise ShapeError(
            f"bins that start at {first_bin} need at least {LEAST_SIGNED_BINS} a side, got {channels // 4}"
        )


def check_integers(name: str, value: Tensor, shape: Sequence[int | str], like: Tensor) -> None:
    check_tensor(name, value, shape, like)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must be integers, got {value.dtype}")


def flat_rows(targets: FlatTargets, like: Tensor) -> Rows:
    check_tensor("targets.boxes", targets.boxes, ("T", 4), like)
    check_integers("targets.labels", targets.labels, targets.boxes.shape[:1], like)
    check_integers("targets.image_index", targets.image_index, targets.boxes.shape[:1], like)
    return group_rows(*targets, like)


def padded_rows(targets: TargetsLike, like: Tensor) -> Rows:
    boxes, labels, counts = as_targets(targets, like.shape[0], like.device)
    images, rows = labels.shape
    starts = torch.arange(0, images * rows, rows, device=like.device)
    return Rows(boxes.flatten(0, 1), labels.flatten(), starts, starts + counts.clamp(0, rows))


def checked_inputs(
    class_logits: HeadLike,
    distances: HeadLike,
    targets: TargetsLike | FlatTargets | Rows,
    strides: Sequence[int],
    config: DenseConfig,
    level_shapes: Sequence[Sequence[int]] | None,
) -> Inputs:
    if not isinstance(config, DenseConfig):
        raise TypeError(f"config must be a DenseConfig, got {type(config).__name__}")
    logits = as_head("class_logits", class_logits)
    sides = as_head("distances", distances, like=logits)
    check_bins(sides, config.first_bin)
    first = logits[0]
    if first.shape[0] == 0 or first.shape[1] == 0:
        raise ShapeError(f"class_logits need at least one image and one class, got {list(first.shape)}")
    if (first.dim() == 3) != (level_shapes is not None):
        raise ValueError("level_shapes must be given for flat [B, C, L] heads, and only for those")
    levels = config.levels([level.shape[2:] for level in logits] if level_shapes is None else level_shapes, strides)
    length = count_locations(levels)
    if first.dim() == 3 and first.shape[2] != length:
        raise ShapeError(f"level_shapes have {length} locations, but class_logits {first.shape[2]}")
    if length > MOST_LOCATIONS:
        raise ValueError(f"an image may have at most {MOST_LOCATIONS} locations, got {length}")
    if isinstance(targets, Rows):  # from `group_rows`
        rows = targets
    else:
        rows = flat_rows(targets, first) if isinstance(targets, FlatTargets) else padded_rows(targets, first)
    boxes = rows.boxes.to(torch.promote_types(sides[0].dtype, torch.float32))
    return Inputs(logits, sides, Rows(boxes, rows.labels, rows.starts, rows.ends), levels)
