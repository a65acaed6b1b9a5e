"""Where the locations of a feature pyramid lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Level(NamedTuple):
    """One pyramid level, in pixels. Cell (y, x) sits at (offset + y * step_y, offset + x * step_x)."""

    height: int
    width: int
    step_y: int
    step_x: int
    offset: float
    unit: float  # pixels per unit of predicted distance
    # For FCOS's assignment:
    radius: float = math.inf  # a positive is nearer than this to its box's centre, along both axes
    lower: float = 0.0  # the range of a positive's largest side distance
    upper: float = math.inf


def check_pyramid(shapes: Sequence[Sequence[int]], strides: Sequence[int]) -> None:
    if len(shapes) == 0 or len(shapes) != len(strides):
        raise ValueError(f"there are {len(shapes)} levels but {len(strides)} strides")
    for shape, stride in zip(shapes, strides):
        if len(shape) != 2 or shape[0] < 1 or shape[1] < 1 or stride < 1 or stride != int(stride):
            raise ValueError(f"a level needs a (height, width) and a whole stride, all positive: {shape}, {stride}")


def count_locations(levels: Sequence[Level]) -> int:
    return sum([level.height * level.width for level in levels])
