"""What the RoI ops share: their arguments, checked and brought to one form."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tridet.ops.checks import FLOATS, ShapeError, check_floating, check_tensor

Boxes = Tensor | Sequence[Tensor]
Size = int | Sequence[int]


def check_map(name: str, level: Tensor) -> None:
    if not (isinstance(level, Tensor) and level.dim() == 4 and level.dtype in FLOATS):
        check_tensor(name, level, ("B", "C", "H", "W"))
        check_floating(name, level)


def checked_size(output_size: Size) -> tuple[int, int]:
    is_sequence = not isinstance(output_size, int) and hasattr(output_size, "__len__")
    sides = cast("Sequence[int]", output_size if is_sequence else [output_size])
    try:
        height = operator.index(sides[0])
        width = operator.index(sides[-1])
    except (TypeError, IndexError):
        raise TypeError(f"output_size must be an int or a pair of ints, got {output_size!r}") from None
    if len(sides) > 2 or height < 1 or width < 1:
        raise ShapeError(f"output_size must be a positive int or a pair of them, got {output_size!r}")
    return height, width


def checked_positive(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


def as_coordinates(boxes: Tensor, like: Tensor) -> Tensor:
    """The boxes, contiguous and without a gradient, in float32 unless `like` is float64."""
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if boxes.requires_grad:
        boxes = boxes.detach()
    if boxes.dtype != dtype:
        check_floating("boxes", boxes)
        boxes = boxes.to(dtype)
    return boxes.contiguous()


def checked_rois(boxes: Boxes, level: Tensor) -> Tensor:
    """[K, 5] RoIs or a list of each image's [N, 4] boxes, as [K, 5] RoIs; or as [B, N, 4] if every image has N."""
    if isinstance(boxes, Tensor):
        if not (boxes.dim() == 2 and boxes.shape[1] == 5 and boxes.device == level.device):
            check_tensor("boxes", boxes, ("K", 5), level)
        return as_coordinates(boxes, level)
    if not isinstance(boxes, (list, tuple)):
        raise TypeError(f"boxes must be a tensor or a list of [N, 4] tensors, got {type(boxes).__name__}")
    if len(boxes) > level.shape[0]:
        raise ShapeError(f"boxes has {len(boxes)} entries, one per image, but the batch has {level.shape[0]} images")
    for image, image_boxes in enumerate(boxes):
        has_shape = isinstance(image_boxes, Tensor) and image_boxes.dim() == 2 and image_boxes.shape[1] == 4
        if not (has_shape and image_boxes.device == level.device):
            check_tensor(f"boxes[{image}]", image_boxes, ("N", 4), level)
    # At most one launch instead of four. A compiled graph would come to depend on the lengths' being equal.
    if not torch.compiler.is_compiling() and len(boxes) == level.shape[0] and len({part.shape for part in boxes}) == 1:
        return as_coordinates(boxes[0][None] if len(boxes) == 1 else torch.stack(boxes), level)
    if len(boxes) <= 1:
        return torch.constant_pad_nd(as_coordinates(boxes[0] if boxes else level.new_empty(0, 4), level), (1, 0))
    joined = as_coordinates(torch.cat(boxes), level)
    images = torch.arange(len(boxes), dtype=joined.dtype, device=joined.device).unbind()
    indices = torch.cat([image.expand(image_boxes.shape[0], 1) for image, image_boxes in zip(images, boxes)])
    return torch.cat([indices, joined], 1)


def checked_padded(boxes: Tensor, counts: Tensor | None, level: Tensor) -> tuple[Tensor, Tensor | None]:
    check_tensor("boxes", boxes, (level.shape[0], "R", 4), level)
    if counts is not None:
        check_tensor("counts", counts, (level.shape[0],), level)
        if counts.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"counts must be int32 or int64, got {counts.dtype}")
        counts = counts.contiguous()
    return as_coordinates(boxes, level), counts


def pooled_shape(level: Tensor, boxes: Tensor, size: Sequence[int]) -> tuple[int, int, int, int]:
    """The result's shape, for [K, 5] or [B, R, 4] boxes."""
    return boxes.numel() // boxes.shape[-1], level.shape[1], size[0], size[1]


def nothing_to_pool(level: Tensor, boxes: Tensor) -> bool:
    """Never under `torch.jit.trace`, which would take the shortcut for every later input too."""
    return not (boxes.numel() and level.numel()) and not torch.jit.is_tracing()


def zeros_from(maps: Sequence[Tensor], boxes: Tensor, size: Sequence[int]) -> Tensor:
    """The result when there is nothing to pool: zeros, through which the maps get zero gradients."""
    zeros = maps[0].new_zeros(pooled_shape(maps[0], boxes, size))
    return zeros + sum(level[:0].sum().to(zeros.dtype) for level in maps)
