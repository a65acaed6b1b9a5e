"""Argument checks that several ops share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class ShapeError(ValueError, RuntimeError, AssertionError):
    """Arguments whose shapes do not fit. torchvision raises one of the last two, which its users' code may catch."""


def check_tensor(name: str, value: object, shape: Sequence[int | str], like: Tensor | None = None) -> None:
    """Require a tensor of `shape`, in which a string stands for any size, on the device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    fits = value.dim() == len(shape)
    for expected, actual in zip(shape, value.shape):
        fits = fits and (isinstance(expected, str) or expected == actual)
    if not fits:
        raise ShapeError(f"{name} must be [{', '.join(map(str, shape))}], got {list(value.shape)}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, expected {like.device}")


def check_floating(name: str, value: Tensor) -> None:
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")


def check_levels(
    name: str, maps: Sequence[Tensor], channels: int | None = None, like: Sequence[Tensor] | None = None
) -> None:
    """Require per-level [B, C, H, W] maps that agree with each other, and in B, H, W and device with `like`."""
    if not isinstance(maps, (list, tuple)) or len(maps) == 0:
        raise TypeError(f"{name} must be a non-empty list of [B, C, H, W] tensors, one per level")
    if like is not None and len(maps) != len(like):
        raise ValueError(f"{name} has {len(maps)} levels, expected {len(like)}")
    first = maps[0]
    check_tensor(f"{name}[0]", first, ("B", "C", "H", "W"))
    check_floating(name, first)
    channels = first.shape[1] if channels is None else channels
    for index, level in enumerate(maps):
        model = level if like is None else like[index]
        images, device = (first.shape[0], first.device) if like is None else (model.shape[0], model.device)
        if not isinstance(level, Tensor) or level.shape != (images, channels, *model.shape[-2:]):
            sizes = ("H", "W") if like is None else model.shape[2:]
            check_tensor(f"{name}[{index}]", level, (images, channels, *sizes))
        if level.dtype != first.dtype or level.device != device:
            raise ValueError(f"{name}[{index}] is {level.dtype} on {level.device}, expected {first.dtype} on {device}")


def check_anchor_head(name: str, logits: Sequence[Tensor], deltas: Sequence[Tensor]) -> int:
    """Require per-level logits and deltas for the same number of anchors per cell, and return that number."""
    check_levels(name, logits)
    check_levels("deltas", deltas, like=logits)
    scored, coded = logits[0].shape[1], deltas[0].shape[1]
    per_cell = coded // 4
    if per_cell == 0 or coded % 4 or scored == 0 or scored % per_cell:
        raise ValueError(f"{scored} class and {coded} delta channels fit no number of anchors")
    return per_cell


def check_pair(names: tuple[str, str], first: object, second: object) -> None:
    """Require two tensors of real numbers on one device."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        raise TypeError(
            f"{' and '.join(names)} must be tensors, got {type(first).__name__} and {type(second).__name__}"
        )
    if first.is_complex() or second.is_complex():
        raise TypeError(f"{' and '.join(names)} must be real, got {first.dtype} and {second.dtype}")
    if first.device != second.device:
        raise ValueError(f"{names[0]} is on {first.device} but {names[1]} is on {second.device}")


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"Invalid reduction {reduction!r}: it must be 'none', 'mean' or 'sum'")


def broadcast_boxes(boxes1: Tensor, boxes2: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    """Check two sets of [..., *axes, 4] boxes, and give both the same leading dimensions."""
    check_pair(("boxes1", "boxes2"), boxes1, boxes2)
    kept = len(axes) + 1
    for name, boxes in (("boxes1", boxes1), ("boxes2", boxes2)):
        if boxes.dim() < kept or boxes.shape[-1] != 4:
            raise ShapeError(f"{name} must be [{', '.join(('...', *axes))}, 4], got {list(boxes.shape)}")
    first = boxes1.shape[:-kept]
    second = boxes2.shape[:-kept]
    if first == second:
        return boxes1, boxes2
    leading: list[int] = []
    for a, b in zip_longest(first[::-1], second[::-1], fillvalue=1):
        if a != b and a != 1 and b != 1:
            raise ShapeError(f"boxes1 {list(boxes1.shape)} and boxes2 {list(boxes2.shape)} do not broadcast")
        leading.insert(0, b if a == 1 else a)
    return boxes1.expand(*leading, *boxes1.shape[-kept:]), boxes2.expand(*leading, *boxes2.shape[-kept:])
