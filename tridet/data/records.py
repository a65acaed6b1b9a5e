"""What the format readers hand over, and the checks that turn it into a `Split`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tridet.data.errors import MAX_BOXES_PER_IMAGE, DataError, quoted
from tridet.data.images import check_size, read_header
from tridet.data.split import Id, Split, Strings, id_key, starts_of

# YOLO's six decimals put a box that touches the border a hair outside it. That is clipped, but not worth reporting.
ROUNDING = 0.01


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    name: str
    area: float = 0.0  # 0 stands for width times height
    crowd: bool = False
    difficult: bool = False


_BOX_COLUMNS = np.dtype(list(zip(Box._fields, ["f8", "f8", "f8", "f8", "O", "f8", "?", "?"])))


class Record(NamedTuple):
    """One image."""

    id: Id
    file: str  # where the image is or, if it was not found, where it should be
    found: bool
    source: str  # the file that labels or lists it
    size: tuple[int, int] | None  # height and width, if the labels state them
    boxes: list[Box]

    @property
    def identity(self) -> str | tuple[str, str]:
        """Equal for two records of one image. Names alone prove nothing: two folders can each hold a 1.jpg."""
        return self.file if self.found else (self.source, self.file)


@dataclass
class Listing:
    """The images of one label file or folder."""

    split: str | None  # None if nothing names one
    records: list[Record]
    categories: dict[str, Id] = field(default_factory=dict)  # class name to id, if the format has ids


def build_split(name: str, records: Sequence[Record], categories: Mapping[str, Id]) -> Split:
    """Check the records, drop their empty boxes and clip the overhanging ones."""
    _check_records(records)
    sizes = np.array([_size(record) for record in records], dtype=np.int64).reshape(-1, 2)
    boxes = np.fromiter((box for record in records for box in record.boxes), _BOX_COLUMNS)
    images = np.repeat(np.arange(len(records)), [len(record.boxes) for record in records])
    labelled = np.stack([boxes[column] for column in Box._fields[:4]], axis=1)

    for faulty, fault in (
        (~(np.abs(labelled) < 1e9).all(axis=1), "is not made of finite pixel positions"),
        ((labelled[:, 2:] < 0).any(axis=1), "has a negative width or height"),
    ):
        if faulty.any():
            row = int(faulty.argmax())
            record = records[images[row]]
            raise DataError(
                f"{record.source}: the box (x, y, w, h) = {labelled[row].tolist()} of {record.file} {fault}"
            )
    if labelled[:, 2:].any() and (labelled[:, :2] <= 1).all() and (labelled[:, 2:] < 1).all():
        source = records[images[0]].source
        raise DataError(f"{source}: every box is under a pixel wide and high; give pixels, not fractions of the image")

    corners = np.concatenate([labelled[:, :2], labelled[:, :2] + labelled[:, 2:]], axis=1)
    inside = corners.clip(0, np.tile(sizes[images, ::-1], 2)).astype(np.float32)
    keep = (inside[:, 2:] > inside[:, :2]).all(axis=1)
    overhangs = keep & (np.abs(corners - inside) > ROUNDING).any(axis=1)
    label_of = {class_name: label for label, class_name in enumerate(categories)}
    boxes = boxes[keep]
    return Split(
        name=name,
        classes=tuple(categories),
        category_ids=tuple(categories.values()),
        ids=Strings(json.dumps(record.id) for record in records),
        files=Strings(record.file for record in records),
        sizes=sizes,
        dropped=np.bincount(images[~keep], minlength=len(records)),
        clipped=np.bincount(images[overhangs], minlength=len(records)),
        starts=starts_of(np.bincount(images[keep], minlength=len(records))),
        boxes=inside[keep],
        labelled=labelled[keep],
        areas=np.where(boxes["area"] > 0, boxes["area"], boxes["width"] * boxes["height"]),
        labels=np.array([label_of[class_name] for class_name in boxes["name"]], dtype=np.int64),
        crowd=boxes["crowd"].copy(),
        difficult=boxes["difficult"].copy(),
    )


def _check_records(records: Sequence[Record]) -> None:
    seen: dict[str, Record] = {}
    for record in records:
        first = seen.setdefault(id_key(record.id), record)
        if first is not record:
            raise DataError(
                f"the image id {quoted(record.id)} is used twice in one split: "
                f"for {first.file} in {first.source}, and for {record.file} in {record.source}. "
                "Renumber the images, or give the path of one label file"
            )
        check_box_count(len(record.boxes), record.source, record.file)


def check_box_count(count: int, source: str, file: str) -> None:
    if count > MAX_BOXES_PER_IMAGE:
        raise DataError(f"{source}: {file} has {count:,} boxes; the limit is {MAX_BOXES_PER_IMAGE:,}")


def _size(record: Record) -> tuple[int, int]:
    if record.size is not None:
        check_size(record.size, f"{record.source}: {record.file}")
        return record.size
    if record.found:
        return read_header(record.file).upright
    if record.boxes:
        raise DataError(f"{record.source}: its image {record.file} is missing, and the labels do not give its size")
    return 0, 0
