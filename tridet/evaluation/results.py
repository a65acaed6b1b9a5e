"""A split's detections in flat arrays, and COCO's results JSON."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tridet.core.structures import Detections
from tridet.data import DataError, LoadedBatch, Split
from tridet.data.discovery.classes import class_key, match_classes
from tridet.data.discovery.names import stem
from tridet.data.errors import StrPath, quoted
from tridet.data.formats.coco import checked_bbox, checked_id, for_each
from tridet.data.parsing import number, read_json
from tridet.data.split import id_key
from tridet.runtime.files import replacing


@dataclass(frozen=True, eq=False)
class Results:
    """D detections, in the images' own pixels."""

    images: NDArray[np.int64]  # [D] indices into the split
    boxes: NDArray[np.float64]  # [D, 4] xywh, as COCO has them
    scores: NDArray[np.float64]  # [D]
    labels: NDArray[np.int64]  # [D]

    def __len__(self) -> int:
        return len(self.images)

    @classmethod
    def from_batch(cls, detections: Detections, loaded: LoadedBatch) -> Results:
        """A model's detections for one batch. Any whose box or score is not finite are left out."""
        boxes, scores, labels, counts = loaded.to_original(detections.to("cpu"))
        keep = torch.arange(scores.shape[1], device="cpu") < counts[:, None]
        keep &= boxes.isfinite().all(dim=2) & scores.isfinite()
        corners = boxes[keep].detach().double().numpy()
        return cls(
            loaded.indices[:, None].expand_as(keep)[keep].numpy(),
            np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1),
            scores[keep].detach().double().numpy(),
            labels[keep].long().numpy(),
        )

    @classmethod
    def concat(cls, parts: Iterable[Results]) -> Results:
        """Join batches or ranks. The result is ordered by image, however the images were shared out."""
        parts = [cls(np.zeros(0, np.int64), np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64)), *parts]
        fields = ("images", "boxes", "scores", "labels")
        joined = cls(*(np.concatenate([getattr(part, field) for part in parts]) for field in fields))
        return joined.select(np.argsort(joined.images, kind="stable"))

    def select(self, rows: NDArray[Any]) -> Results:
        """The detections at these indices, or where this mask is true."""
        return Results(self.images[rows], self.boxes[rows], self.scores[rows], self.labels[rows])

    def corners(self) -> NDArray[np.float64]:
        """The boxes as xyxy."""
        return corners_of(self.boxes)

    def by_image(self, images: int) -> list[Results]:
        """Each image's detections, best first."""
        order = np.lexsort((-self.scores, self.images))
        return [
            self.select(rows) for rows in np.split(order, np.searchsorted(self.images[order], np.arange(1, images)))
        ]

    def renumbered(self, old: Sequence[str], new: Sequence[str]) -> Results:
        """From the classes `old` to the classes `new`, by name. Those that `new` lacks are left out."""
        matches = np.array(match_classes(old, new), dtype=np.int64)
        if not (matches >= 0).any():
            raise DataError(f"the model's classes {quoted(list(old))} and the data's {quoted(list(new))} share no name")
        labels = matches[self.labels]
        return Results(self.images, self.boxes, self.scores, labels).select(labels >= 0)


def corners_of(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """From xywh to xyxy."""
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def check_results(split: Split, results: Results, labelled: bool = True) -> None:
    """Raise if the results cannot be this split's."""
    limits = [("image", results.images, len(split)), ("label", results.labels, len(split.classes))]
    for name, values, limit in limits if labelled else limits[:1]:
        if len(wrong := values[(values < 0) | (values >= limit)]):
            raise DataError(f"a detection has {name} {wrong[0]}, but those of {split.name} run from 0 to {limit - 1}")
    if not (np.isfinite(results.boxes).all() and np.isfinite(results.scores).all()):
        raise DataError("a detection's box or score is not finite")


def write_results(path: StrPath, split: Split, results: Results) -> None:
    """Write COCO results JSON in the data set's own ids. Each entry also has its `file_name` and `category_name`."""
    check_results(split, results)
    with replacing(Path(path)) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        separator = "\n"
        for index, detections in enumerate(results.by_image(len(split))):
            image = {"image_id": split.image_id(index), "file_name": split.file(index).name}
            for box, score, label in zip(
                detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist()
            ):
                category = {"category_id": split.category_ids[label], "category_name": split.classes[label]}
                file.write(separator + json.dumps(image | category | {"bbox": box, "score": score}))
                separator = ",\n"
        file.write("\n]\n")


def read_results(path: StrPath, split: Split) -> Results:
    """Read COCO results JSON for this split.

    A `file_name` or `category_name` counts before the id: whoever ran a model on plain image files could not know the
    data set's ids.
    """
    image_of, label_of = _image_finder(split), _label_finder(split)
    rows = []

    def read(entry: dict[str, Any]) -> None:
        image, label = image_of(entry), label_of(entry)
        box, score = checked_bbox(entry.get("bbox")), number(entry.get("score"), "'score'")
        if not all(map(math.isfinite, (*box, score))) or min(box[2:]) < 0:
            raise ValueError(f"'bbox' {list(box)} and 'score' {score} must be finite, with no negative width or height")
        rows.append((image, *box, score, label))

    content = read_json(path)
    for_each(content.get("annotations", content) if isinstance(content, dict) else content, "results", str(path), read)
    table = np.array(rows, dtype=np.float64).reshape(-1, 7)
    return Results(table[:, 0].astype(np.int64), table[:, 1:5], table[:, 5], table[:, 6].astype(np.int64))


def _image_finder(split: Split) -> Callable[[dict[str, Any]], int]:
    ids = [id_key(split.image_id(index)) for index in range(len(split))]
    stems = [stem(file) for file in split.files]
    by_stem = _unique(stems)
    by_id = _unique([key.lstrip("0") or "0" for key in ids]) | _unique(ids)  # 000042.jpg is image 42 to most tools

    def find(entry: dict[str, Any]) -> int:
        field = "file_name" if entry.get("file_name") else "image_id"
        image = by_id.get(id_key(checked_id(entry.get("image_id", ""), "'image_id'")))
        if field == "file_name":
            name = stem(str(entry[field]).replace("\\", "/"))
            # The id still tells two files of one name apart, but 12.jpg is not some other file whose id is 12.
            if image is None or not (name == stems[image] or name == split.image_id(image)):
                image = by_stem.get(name)
        if image is None:
            raise ValueError(
                f"{field!r} is {quoted(entry.get(field))}, which is not in the {split.name} split "
                f"(its ids begin {quoted(ids[:3])}); are these results for another split?"
            )
        return image

    return find


def _label_finder(split: Split) -> Callable[[dict[str, Any]], int]:
    by_name = _unique([class_key(name) for name in split.classes]) | _unique(split.classes)
    by_id = by_name | _unique([id_key(category_id) for category_id in split.category_ids])

    def find(entry: dict[str, Any]) -> int:
        field, labels = ("category_name", by_name) if "category_name" in entry else ("category_id", by_id)
        key = id_key(checked_id(entry.get(field), repr(field)))
        label = labels.get(key, labels.get(class_key(key)))
        if label is None:
            categories = dict(zip(split.category_ids, split.classes))
            raise ValueError(
                f"{field!r} is {quoted(entry[field])}, but the data set's categories are {quoted(categories)}"
            )
        return label

    return find


def _unique(keys: Sequence[str]) -> dict[str, int]:
    """The position of each key that occurs once."""
    uses = Counter(keys)
    return {key: position for position, key in enumerate(keys) if uses[key] == 1}
