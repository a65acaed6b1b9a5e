"""Labelled images in flat arrays, with no Python object per image or box."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Id = int | str

_IMAGE_FIELDS = ("sizes", "dropped", "clipped")
_BOX_FIELDS = ("boxes", "labelled", "areas", "labels", "crowd", "difficult")


def id_key(value: object) -> str:
    """One spelling for ids that mean the same: 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def starts_of(counts: ArrayLike) -> NDArray[np.int64]:
    """Where each of several runs of these lengths starts, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


class Strings:
    """A list of strings in one buffer."""

    def __init__(self, strings: Iterable[str]) -> None:
        encoded = [string.encode("utf-8", "surrogatepass") for string in strings]
        self.buffer = b"".join(encoded)
        self.starts = starts_of([len(string) for string in encoded])

    def __getitem__(self, index: int) -> str:
        return self.buffer[self.starts[index] : self.starts[index + 1]].decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self.starts) - 1))


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """N images and their M boxes. Image `i` owns the rows `starts[i]` to `starts[i + 1]`."""

    name: str
    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]  # the data set's own id of each class
    ids: Strings  # [N], as JSON, which keeps numbers and text apart
    files: Strings  # [N]
    sizes: NDArray[np.int64]  # [N, 2] height and width; zeros for an unreadable image of no stated size
    dropped: NDArray[np.int64]  # [N] empty boxes that were left out
    clipped: NDArray[np.int64]  # [N] boxes that overhang the image
    starts: NDArray[np.int64]  # [N + 1]
    boxes: NDArray[np.float32]  # [M, 4] xyxy, clipped: what is learned
    labelled: NDArray[np.float64]  # [M, 4] xywh, as labelled: what is scored
    areas: NDArray[np.float64]  # [M]
    labels: NDArray[np.int64]  # [M] from 0 to len(classes) - 1
    crowd: NDArray[np.bool_]  # [M]
    difficult: NDArray[np.bool_]  # [M]

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Split({self.name!r}, {len(self)} images, {len(self.boxes)} boxes, {len(self.classes)} classes)"

    def image_id(self, index: int) -> Id:
        return json.loads(self.ids[index])

    def file(self, index: int) -> Path:
        return Path(self.files[index])

    def rows(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def objects(self, index: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Copies of an image's xyxy boxes and labels, without the crowds and the difficult ones."""
        rows = self.rows(index)
        keep = ~(self.crowd[rows] | self.difficult[rows])
        return self.boxes[rows][keep], self.labels[rows][keep]

    def is_object(self) -> NDArray[np.bool_]:
        """[M] whether a box is one to learn and to find."""
        return ~(self.crowd | self.difficult)

    def box_images(self) -> NDArray[np.int64]:
        """[M] the image of each box."""
        return np.repeat(np.arange(len(self)), self.box_counts())

    def box_counts(self) -> NDArray[np.int64]:
        """[N] the boxes of each image, crowds and difficult ones included."""
        return np.diff(self.starts)

    def object_counts(self) -> NDArray[np.int64]:
        """[N] the length of `objects(i)`."""
        return np.bincount(self.box_images()[self.is_object()], minlength=len(self))

    def most_objects(self) -> int:
        """The most objects in one image."""
        return int(self.object_counts().max(initial=0))

    def subset(self, indices: Sequence[int] | NDArray[np.int64], name: str | None = None) -> Split:
        """These images, in this order."""
        images = np.arange(len(self))[np.asarray(indices, dtype=np.int64)]
        counts = self.box_counts()[images]
        starts = starts_of(counts)
        rows = np.repeat(self.starts[images] - starts[:-1], counts) + np.arange(starts[-1])
        return replace(
            self,
            name=name or self.name,
            ids=Strings(self.ids[index] for index in images),
            files=Strings(self.files[index] for index in images),
            starts=starts,
            **{field: getattr(self, field)[images] for field in _IMAGE_FIELDS},
            **{field: getattr(self, field)[rows] for field in _BOX_FIELDS},
        )

    def fingerprint(self) -> str:
        """A hash of the image names and labels, which stays the same when the data set's folder moves."""
        names = [os.path.basename(file) for file in self.files]
        digest = hashlib.sha256(json.dumps([self.classes, names]).encode() + self.ids.buffer)
        for array in (self.sizes, self.starts, self.boxes, self.labels, self.is_object()):
            digest.update(array.tobytes())
        return digest.hexdigest()


def join_splits(splits: Sequence[Split]) -> Split:
    """The images of splits that have the same classes, one split after another."""
    fields = {name: [getattr(split, name) for split in splits] for name in _IMAGE_FIELDS + _BOX_FIELDS}
    arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in fields.items()}
    ids = Strings(image_id for split in splits for image_id in split.ids)
    files = Strings(file for split in splits for file in split.files)
    starts = starts_of(np.concatenate([split.box_counts() for split in splits]))
    return replace(splits[0], ids=ids, files=files, starts=starts, **arrays)
