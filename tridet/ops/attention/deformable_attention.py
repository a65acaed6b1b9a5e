"""Multi-scale deformable attention."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tridet.cpu import attention as cpu
from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.op import Op
from tridet.reference.attention import deformable_attention as reference


def _attended(value: Tensor, locations: Tensor, *_: Tensor, **__: object) -> Tensor:
    images, _cells, heads, channels = value.shape
    return value.new_empty((images, locations.shape[1], heads * channels))


_deformable_attention = Op(
    "attention.deformable_attention.deformable_attention",
    reference.deformable_attention,
    _attended,
    differentiable=("value", "locations", "weights"),
    cpu=cpu.deformable_attention,
)


def deformable_attention(
    value: Tensor,
    level_shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int] | None = None,
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from every level (Zhu et al., 2021).

    A sample is that of `grid_sample` with zero padding and `align_corners=False`. A NaN location makes its own head
    of its own query NaN. The gradients repeat bit for bit, since the kernels sum that of `value` in fixed point. So
    if the gradient or a weight of one query's head is not finite, that head's gradient is NaN in the whole image.

    Args:
        value: [B, cells, heads, D], with the cells level by level and row by row.
        level_shapes: Each level's height and width, as Python integers.
        locations: [B, Q, heads, levels, P, 2]: x and y, as fractions of the level's width and height.
        weights: [B, Q, heads, levels, P], usually after a softmax.
        points: The number of points on each level, if they vary. Then `locations` is [B, Q, heads, sum(points), 2],
            and `weights` is [B, Q, heads, sum(points)].

    Returns:
        [B, Q, heads * D], in the dtype of `value`. Coordinates and sums are float32 or better.
    """
    check_tensor("value", value, ("B", "cells", "heads", "D"))
    images, cells, heads, channels = value.shape
    if heads == 0 or channels == 0:
        raise ShapeError(f"value needs at least one head and one channel, got {list(value.shape)}")
    shapes = _checked_shapes(level_shapes, cells)
    if points is not None and (len(points) != len(shapes) or min(points) < 0):
        raise ValueError(f"points must have a count for each of the {len(shapes)} levels, got {points}")
    samples: tuple[int | str, ...] = (len(shapes), "P") if points is None else (sum(points),)
    check_tensor("locations", locations, (images, "Q", heads, *samples, 2), value)
    check_tensor("weights", weights, locations.shape[:-1], value)
    for name, tensor in (("value", value), ("locations", locations), ("weights", weights)):
        check_floating(name, tensor)
    if points is None:
        points = [locations.shape[4]] * len(shapes)
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)
    if sum(points) == 0:
        raise ShapeError("a query needs at least one point, and locations has none")
    inputs = value.contiguous(), locations.contiguous(), weights.contiguous()
    return _deformable_attention(*inputs, level_shapes=shapes, points=tuple(points))


def _checked_shapes(level_shapes: Sequence[Sequence[int]], cells: int) -> tuple[tuple[int, ...], ...]:
    if isinstance(level_shapes, Tensor):
        raise TypeError("level_shapes must be a list of (height, width), since reading a tensor waits for the device")
    shapes = tuple([tuple(shape) for shape in level_shapes])
    if not shapes or any([len(shape) != 2 or shape[0] < 1 or shape[1] < 1 for shape in shapes]):  # noqa: C419
        raise ValueError(f"level_shapes must hold a positive height and width for each level, got {level_shapes}")
    total = sum([height * width for height, width in shapes])
    if total != cells:
        raise ShapeError(f"level_shapes {list(shapes)} has {total} cells, but value has {cells}")
    return shapes
