"""A data set: its splits, one list of classes, and a validation split even where it came without one."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tridet.data.discovery.names import SPLIT_ALIASES
from tridet.data.errors import DataError, printable
from tridet.data.held_out import HeldOut, draw, record_of, recorded_images
from tridet.data.split import Id, Split


class TrainVal(NamedTuple):
    """The images to train on and to validate on, which have none in common."""

    train: Split
    val: Split
    held_out: HeldOut | None  # a record of `val` that JSON can hold, if it was taken from the training images
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Dataset:
    """What `load_dataset` returns. No image of `train` is in `val` or `test`."""

    path: Path
    format: str  # "coco", "voc" or "yolo"
    splits: dict[str, Split]  # some of "train", "val" and "test", in that order
    notes: tuple[str, ...]  # what was dropped, clipped, skipped or assumed
    sources: dict[str, list[str]]  # of each split: its label files, folders of labels, or lists
    read_split: Callable[[str], Split]  # reads one that is not among `splits`, by its name

    @property
    def first(self) -> Split:
        """The training split, if there is one."""
        return next(iter(self.splits.values()))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.first.classes

    @property
    def category_ids(self) -> tuple[Id, ...]:
        """The data set's own id of each class."""
        return self.first.category_ids

    def describe(self) -> list[str]:
        """What was read from where, as lines of text."""
        lines = [f"{self.path}: {self.format.upper()} labels; classes: {len(self.classes)}"]
        for role, split in self.splits.items():
            sources = [self._short(source) for source in self.sources[role]]
            more = f" and {len(sources) - 3} more" if len(sources) > 3 else ""
            present = list(filter(os.path.exists, split.files))
            images = os.path.commonpath({os.path.dirname(file) for file in present or split.files})
            lines.append(
                f"  {role}: {len(split)} images in {self._short(images)}, "
                f"with {split.is_object().sum()} boxes, from {', '.join(sources[:3])}{more}"
            )
        return [printable(line) for line in lines]

    def split(self, name: str | None = None) -> Split:
        """A split by any name that `load_dataset` takes. By default the validation split, or the only one."""
        if name is None and len(self.splits) == 1:
            return self.first
        if (role := SPLIT_ALIASES.get((name or "val").lower())) in self.splits:
            return self.splits[role]
        if name is None:
            raise DataError(f"{self.path} has no split 'val'; choose from {', '.join(self.splits)}")
        return self.read_split(name)

    def train_val(self, seed: int = 0, fraction: float = 0.1, held_out: HeldOut | None = None) -> TrainVal:
        """The images to train on and to validate on.

        Without a validation split, `fraction` of the training images are held out, chosen by `seed`. Passing an
        earlier result's `held_out` selects those images again, if they are here. The test split is used for neither.
        """
        if "train" not in self.splits and len(self.splits) > 1:
            raise DataError(
                f"{self.path} has no training split, only {' and '.join(self.splits)}: choose one with --train-split"
            )
        train = self.first
        if not train.is_object().any():
            raise DataError(f"{self.path}: the {train.name} split has no box to learn from")
        if {"train", "val"} <= self.splits.keys():
            return TrainVal(train, self.splits["val"], None)
        notes: list[str] = []
        chosen, copies = recorded_images(train, held_out) if held_out else ([], [])
        counts = train.object_counts()
        if held_out and 0 < counts[chosen].sum() <= counts[chosen + copies].sum() < counts.sum():
            notes.append(f"holding out {len(chosen)} of the {len(held_out)} images that the earlier run held out")
        else:
            chosen, copies = draw(train, seed, fraction, notes), []
            held_out = record_of(train.subset(chosen))
            notes.append(f"there is no validation split, so {len(chosen)} images are held out (seed {seed})")
        rest = np.setdiff1d(np.arange(len(train)), chosen + copies)
        return TrainVal(
            train.subset(rest, "train"), train.subset(chosen, "val"), held_out, tuple(map(printable, notes))
        )

    def _short(self, path: str) -> str:
        return os.path.relpath(path, self.path if self.path.is_dir() else self.path.parent)
