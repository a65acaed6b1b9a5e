"""A data set: its splits, one list of classes, and a validation split even where it came without one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tridet.data.discovery.names import SPLIT_ALIASES
from tridet.data.errors import DataError, printable, quoted
from tridet.data.held_out import HeldOut, draw, record_of, recorded_images
from tridet.data.identity import ContentKeys, is_among
from tridet.data.split import Id, Split

_NAMES_SHOWN = 12


class TrainVal(NamedTuple):
    """The images to train on and to validate on, which have none in common."""

    train: Split
    val: Split
    held_out: HeldOut | None  # a record, which JSON can hold, of what was taken out of the training split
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

    def train_val(
        self,
        seed: int = 0,
        fraction: float = 0.1,
        held_out: HeldOut | None = None,
        trained_on: ContentKeys | None = None,
    ) -> TrainVal:
        """The images to train on and to validate on. The test split is used for neither.

        Without a validation split, `fraction` of the training images are held out, chosen by `seed`.

        Args:
            held_out: An earlier result's record. Those images are held out again, if they are here.
            trained_on: A model's `trained_on`. None of its images is validated on, and the earlier `held_out` ones are
                topped up to `fraction` from the others.
        """
        if not 0 < fraction < 1:
            raise DataError(f"the fraction of images to hold out must be between 0 and 1, got {fraction}")
        if "train" not in self.splits and len(self.splits) > 1:
            raise DataError(
                f"{self.path} has no training split, only {' and '.join(self.splits)}: choose one with --train-split"
            )
        train = self.first
        if not train.is_object().any():
            raise DataError(f"{self.path}: the {train.name} split has no box to learn from")
        notes: list[str] = []
        val = self.splits.get("val") if "train" in self.splits else None
        if val is not None and trained_on is not None:
            val = _without_trained(val, trained_on, notes)
        earlier, copies = recorded_images(train, held_out or ())
        counts = train.object_counts()
        if val is not None:
            taken = draw(train, seed, 0, [], kept=earlier) if earlier and trained_on is not None else []
            if taken:
                notes.append(f"{len(taken)} training images are left out, since the earlier run held them out")
        elif trained_on is None and 0 < counts[earlier].sum() <= counts[earlier + copies].sum() < counts.sum():
            taken = earlier + copies
        else:
            trained = [] if trained_on is None else np.flatnonzero(is_among(list(train.files), trained_on)).tolist()
            taken = draw(train, seed, fraction, notes, () if trained_on is None else earlier, barred=trained)
        withheld = train.subset(sorted(set(taken) - set(copies)), "val")
        if val is None:
            val = withheld
            notes.append(_describe_held_out(len(val), len(set(taken) & set(earlier)), seed))
        train = train.subset(np.setdiff1d(np.arange(len(train)), taken), "train")
        notes += _untrained_classes(train)
        return TrainVal(train, val, record_of(withheld) or None, tuple(map(printable, notes)))

    def _short(self, path: str) -> str:
        return os.path.relpath(path, self.path if self.path.is_dir() else self.path.parent)


def _without_trained(val: Split, trained_on: ContentKeys, notes: list[str]) -> Split | None:
    """None if that leaves nothing to find."""
    trained = is_among(list(val.files), trained_on)
    if not trained.any():
        return val
    notes.append(f"{trained.sum()} of the {len(val)} validation images are not scored: the model has trained on them")
    unseen = val.subset(np.flatnonzero(~trained))
    return unseen if unseen.is_object().any() else None


def _describe_held_out(count: int, earlier: int, seed: int) -> str:
    if not count:
        return "no image can be held out: each has been trained on, or is the last one of a class"
    origin = f"{earlier} of them as in the earlier run" if earlier else f"seed {seed}"
    return f"there is no validation split, so {count} images are held out ({origin})"


def _untrained_classes(train: Split) -> list[str]:
    labels = set(train.labels[train.is_object()].tolist())
    names = [name for label, name in enumerate(train.classes) if label not in labels]
    return [f"no training image has a box of {quoted_names(names)}"] if names else []


def quoted_names(names: Sequence[str]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(quoted, names[:_NAMES_SHOWN])) + more
