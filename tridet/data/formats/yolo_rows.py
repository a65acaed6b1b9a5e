"""The rows of YOLO's label files: a class, then a box or a polygon, in fractions of the image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tridet.data.errors import MAX_CLASSES, DataError, quoted
from tridet.data.parsing import bounds, number, numbers, read_lines
from tridet.data.records import Box, check_box_count

_LARGEST_FRACTION = 2.0  # a box may overhang its image, but larger values are pixels


class Row(NamedTuple):
    file: str
    line: int
    label: int
    values: list[float]

    def error(self, message: str) -> DataError:
        return DataError(f"{self.file}, line {self.line}: {message}")


def read_rows(path: str) -> list[Row]:
    lines = [(position, line.partition("#")[0]) for position, line in enumerate(read_lines(path), 1)]
    lines = [(position, line) for position, line in lines if line]
    check_box_count(len(lines), path, "its image")
    rows = []
    for position, line in lines:
        try:
            first, *others = line.split()
            if len(others) < 4:
                raise ValueError(f"{quoted(line)} is not 'class x_centre y_centre width height', nor a polygon")
            label = number(first, "the class")
            if not (label.is_integer() and 0 <= label < MAX_CLASSES):
                raise ValueError(f"the class is {first}, not a whole number from 0 to {MAX_CLASSES - 1}")
            rows.append(Row(path, position, int(label), numbers(others, "a coordinate")))
        except ValueError as error:
            raise DataError(f"{path}, line {position}: {error}") from None
    return rows


def are_polygons(rows: Sequence[Row]) -> bool:
    """Whether a data set's long rows are polygons, or boxes followed by keypoints, a confidence or a track's id."""
    long = [row for row in rows if len(row.values) > 5]
    lengths = {len(row.values) for row in long}
    if len(lengths) != 1:  # keypoints come in one number
        return len(lengths) > 1
    values = np.array([row.values for row in long])
    length = values.shape[1]
    visibilities = values[:, 6::3] if length % 3 == 1 else np.array([np.nan])
    has_ids = length == 6 and (values[:, 5] % 1 == 0).all()
    if length % 2 or has_ids or np.isin(visibilities, (0, 1, 2)).all():
        return False
    overhangs = (np.abs(values[:, :2] - 0.5) + values[:, 2:4] / 2 > 0.55).any(axis=1)
    if overhangs.mean() >= 0.2:  # as boxes, they would not fit their images
        return True
    if length == 8 and np.median(np.abs(values[:, :2] + values[:, 4:6] - values[:, 2:4] - values[:, 6:])) < 1e-3:
        return True  # the corners of turned rectangles
    raise long[0].error(
        f"cannot tell whether rows of {length + 1} numbers are polygons, or boxes and more: "
        "add 'task: segment' or 'task: detect' to a data.yaml"
    )


def box_of(row: Row, size: tuple[int, int], names: dict[int, str], polygons: bool) -> Box:
    """The row as a box in an image of this height and width."""
    if row.label not in names:
        raise row.error(f"the class is {row.label}, but the {len(names)} named classes do not include that number")
    fractions = row.values if polygons and len(row.values) > 5 else row.values[:4]
    if len(fractions) % 2:
        raise row.error(f"a polygon needs pairs of coordinates, and there are {len(fractions)}")
    if max(map(abs, fractions)) > _LARGEST_FRACTION:
        raise row.error(f"the coordinates {quoted(fractions)} must be fractions of the image, from 0 to 1")
    values = [fraction * size[1 - position % 2] for position, fraction in enumerate(fractions)]
    if len(values) > 4:
        return Box(*bounds(values), names[row.label], is_bounds=True)
    x, y, width, height = values
    return Box(x - width / 2, y - height / 2, width, height, names[row.label])
