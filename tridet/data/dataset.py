"""A data set: its splits, one list of classes, and a validation split even where it came without one."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tridet.data.errors import DataError, StrPath, quoted
from tridet.data.folders import SPLIT_ALIASES
from tridet.data.split import Id, Split, id_key


class TrainVal(NamedTuple):
    train: Split
    val: Split
    held_out: list[Id] | None  # the ids of `val`, if it was taken from the training images


@dataclass(frozen=True, eq=False)
class Dataset:
    """What `load_dataset` returns. No image of `train` is in `val` or `test`."""

    path: Path
    format: str  # "coco", "voc" or "yolo"
    splits: dict[str, Split]  # some of "train", "val" and "test", in that order
    notes: tuple[str, ...]  # what was dropped, clipped, skipped or assumed

    @property
    def classes(self) -> tuple[str, ...]:
        return self._first.classes

    @property
    def category_ids(self) -> tuple[Id, ...]:
        """The data set's own id of each class."""
        return self._first.category_ids

    def split(self, name: str | None = None) -> Split:
        """A split by any of its usual names. By default the validation split, or the only one."""
        if name is None and len(self.splits) == 1:
            return self._first
        wanted = "val" if name is None else SPLIT_ALIASES.get(name.lower(), name)
        if wanted not in self.splits:
            raise DataError(f"{self.path} has no split {quoted(name or wanted)}; choose from {', '.join(self.splits)}")
        return self.splits[wanted]

    def train_val(self, seed: int = 0, fraction: float = 0.1, held_out: Sequence[Id] | None = None) -> TrainVal:
        """The images to train on and to validate on.

        Without a validation split, `fraction` of the training images are held out, chosen by `seed`. Passing an
        earlier result's `held_out` selects those images again. The test split is never used for either.
        """
        if "train" not in self.splits and len(self.splits) > 1:
            raise DataError(f"{self.path} has no training split, only {' and '.join(self.splits)}")
        train = self._first
        if not train.is_object().any():
            raise DataError(f"{self.path}: the {train.name} split has no box to learn from")
        if held_out is None and train.name == "train" and "val" in self.splits:
            return TrainVal(train, self.splits["val"], None)
        chosen = _draw(train, seed, fraction) if held_out is None else _find(train, held_out, self.path)
        val = train.subset(sorted(chosen), "val")
        rest = train.subset([index for index in range(len(train)) if index not in chosen], "train")
        return TrainVal(rest, val, [val.image_id(index) for index in range(len(val))])

    @property
    def _first(self) -> Split:
        return next(iter(self.splits.values()))


def _draw(split: Split, seed: int, fraction: float) -> set[int]:
    """Images with and without objects are drawn apart, so that both sides have something to find."""
    if not 0 < fraction < 1:
        raise DataError(f"the fraction of images to hold out must be between 0 and 1, got {fraction}")
    photos = defaultdict(list)
    for index in range(len(split)):
        name, is_copy, _ = os.path.basename(split.files[index]).partition(".rf.")
        photos[name if is_copy else split.ids[index]].append(index)  # Roboflow's augmented copies stay together
    order = sorted(photos, key=lambda name: hashlib.sha256(f"{seed} {name!a}".encode()).digest())
    counts = split.object_counts()
    with_objects = [photos[name] for name in order if counts[photos[name]].any()]
    without = [photos[name] for name in order if not counts[photos[name]].any()]
    if len(with_objects) < 2:
        raise DataError("there is no validation split, and holding one out needs at least two images with boxes")
    taken = min(max(1, round(fraction * len(with_objects))), len(with_objects) - 1)
    return {index for photo in with_objects[:taken] + without[: round(fraction * len(without))] for index in photo}


def _find(split: Split, ids: Sequence[Id], path: StrPath) -> set[int]:
    index_of = {id_key(split.image_id(index)): index for index in range(len(split))}
    for image_id in ids:
        if id_key(image_id) not in index_of:
            raise DataError(f"the held-out image {quoted(image_id)} is not in the {split.name} split of {path}")
    return {index_of[id_key(image_id)] for image_id in ids}
