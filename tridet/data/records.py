"""What the format readers hand over, and the checks that turn it into a `Split`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.data.errors import MAX_BOXES_PER_IMAGE, DataError, quoted
from tridet.data.images import check_size, readable_size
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
    is_bounds: bool = False  # of a polygon or a rotated box


_BOX_COLUMNS = np.dtype(list(zip(Box._fields, ["f8", "f8", "f8", "f8", "O", "f8", "?", "?", "?"])))


class Record(NamedTuple):
    """One image."""

    id: Id  # COCO's; in other formats a path, which is shortened once the whole split is known
    file: str  # where the image is or, if it is missing, where it should be
    exists: bool
    source: str  # the file that labels or lists it
    size: tuple[int, int] | None  # height and width, if the labels state them
    boxes: list[Box]


@dataclass
class Listing:
    """The images of one label file, one folder of label files, or one list."""

    source: str  # that file or folder
    home: str  # the folder whose path may name the split
    records: list[Record]
    categories: dict[str, Id] = field(default_factory=dict)  # class name to id, if the format has ids
    split: str | None = None  # "train", "trainval", "val" or "test"
    name: str = ""  # by which the user may choose it
    declared: bool = False  # the split comes from a list, a data.yaml or a file's name, not just from a folder's


def records_of(listings: Iterable[Listing]) -> list[Record]:
    return [record for listing in listings for record in listing.records]


def build_split(
    name: str, records: Sequence[Record], categories: Mapping[str, Id], spellings: Mapping[str, str] | None = None
) -> Split:
    """Check the records, drop their empty boxes and clip the overhanging ones.

    `spellings` gives the class of each other spelling of its name. An image whose size is neither stated nor readable
    gets the size zero, and so loses its boxes.
    """
    _check_ids(records)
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
    _refuse_fractions(records, images[sizes[images, 0] > 0], labelled[sizes[images, 0] > 0])

    corners = np.concatenate([labelled[:, :2], labelled[:, :2] + labelled[:, 2:]], axis=1)
    inside = corners.clip(0, np.tile(sizes[images, ::-1], 2)).astype(np.float32)
    keep = (inside[:, 2:] > inside[:, :2]).all(axis=1)
    overhangs = keep & (np.abs(corners - inside) > ROUNDING).any(axis=1)
    label_of = {class_name: label for label, class_name in enumerate(categories)}
    label_of |= {spelling: label_of[class_name] for spelling, class_name in (spellings or {}).items()}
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


def _check_ids(records: Sequence[Record]) -> None:
    seen: dict[str, Record] = {}
    for record in records:
        first = seen.setdefault(id_key(record.id), record)
        if first is not record:
            raise DataError(
                f"the image id {quoted(record.id)} is used twice in one split: "
                f"for {first.file} in {first.source}, and for {record.file} in {record.source}. "
                "Renumber the images, or choose among the files with --train-split and --val-split"
            )


def _refuse_fractions(records: Sequence[Record], images: NDArray[np.int64], boxes: NDArray[np.float64]) -> None:
    """Refuse an image whose xywh boxes all lie in its first pixel, unless they are whole-number placeholders."""
    tiny = (boxes <= 1 + ROUNDING).all(axis=1)
    suspect = tiny & (boxes[:, 2:] > 0).all(axis=1) & (tiny.all() | (boxes % 1 > 0).any(axis=1))
    if len(faulty := np.setdiff1d(images[suspect], images[~tiny])):
        record = records[faulty[0]]
        raise DataError(
            f"{record.source}: every box of {record.file} is at most a pixel wide and high; "
            "give pixels, not fractions of the image"
        )


def check_box_count(count: int, source: str, file: str) -> None:
    if count > MAX_BOXES_PER_IMAGE:
        raise DataError(f"{source}: {file} has {count:,} boxes; the limit is {MAX_BOXES_PER_IMAGE:,}")


def _size(record: Record) -> tuple[int, int]:
    if record.size is None:
        return readable_size(record.file) or (0, 0)
    check_size(record.size, f"{record.source}: {record.file}")
    return record.size
