"""Several data sets as one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tridet.data.dataset import Dataset
from tridet.data.discovery.classes import match_classes, with_ids
from tridet.data.errors import DataError, quoted
from tridet.data.held_out import draw_one
from tridet.data.identity import identities
from tridet.data.split import Id, Split, Strings, id_key, join_splits


def merge_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Join the splits of each role. The caller keeps the scored images of one part out of another's training images."""
    root = os.path.commonpath([part.path if part.path.is_dir() else part.path.parent for part in parts])
    categories = _categories(parts)
    names = [Path(os.path.relpath(part.path, root)).as_posix() for part in parts]
    notes = [f"{name}: {note}" for name, part in zip(names, parts) for note in part.notes]
    with_val = [part for part in parts if "val" in part.splits]
    trained = _trained_classes(with_val)
    splits: dict[str, dict[str, Split]] = {"train": {}, "val": {}, "test": {}}  # by role, then by the part's name
    sources: dict[str, list[str]] = {role: [] for role in splits}
    for name, part in zip(names, parts):
        needs_val = with_val and "train" in part.splits and "val" not in part.splits
        for role, split in (_with_val(name, part, trained, notes) if needs_val else part.splits).items():
            splits[role][name] = split
            sources[role] += part.sources.get(role) or part.sources["train"]
        labels = match_classes(list(categories), part.classes)
        if absent := [class_name for class_name, label in zip(categories, labels) if label < 0]:
            notes.append(f"{name} lacks the classes {quoted(absent)}, so any in its images count as background")
    joined = {role: _joined(role, by_part, categories) for role, by_part in splits.items() if by_part}
    for role, split in joined.items():
        if repeats := len(split) - len(set(identities(list(split.files)))):
            notes.append(f"{repeats} {role} images repeat another, and each counts with the labels that it came with")
    return Dataset(
        path=Path(root),
        format="+".join(dict.fromkeys(part.format for part in parts)),
        splits=joined,
        notes=tuple(notes),
        sources={role: sources[role] for role in joined},
        read_split=partial(_read_split, dict(zip(names, parts)), categories),
    )


def _with_val(name: str, part: Dataset, trained_elsewhere: list[str], notes: list[str]) -> dict[str, Split]:
    """Without validation images of its own, a part and its classes would have no say in choosing the model."""
    whole = part.splits["train"]
    train, val = whole, whole.subset([])
    with suppress(DataError):  # too few of its images have boxes
        train, val, *_ = part.train_val()
    if not len(val):
        labels = match_classes(trained_elsewhere, part.classes)
        drawn = draw_one(whole, labels)
        train, val = whole.subset(np.setdiff1d(np.arange(len(whole)), drawn)), whole.subset(drawn, "val")
    if not len(val):
        notes.append(f"{name} has no validation split, and each of its images is the last one of a class")
        return part.splits
    notes.append(f"{name} has no validation split, so {len(val)} of its images join the others' validation images")
    return part.splits | {"train": train, "val": val}


def _trained_classes(parts: Iterable[Dataset]) -> list[str]:
    splits = [part.splits["train"] for part in parts if "train" in part.splits]
    return sorted({split.classes[label] for split in splits for label in np.unique(split.labels[split.is_object()])})


def _categories(parts: Sequence[Dataset]) -> dict[str, Id]:
    """Every class, with the spelling and the id of the first part that has it, unless that id is taken."""
    categories: dict[str, Id] = {}
    for part in parts:
        labels = match_classes(part.classes, list(categories))
        new = {name: id_ for name, id_, label in zip(part.classes, part.category_ids, labels) if label < 0}
        categories = with_ids(categories | new, categories)
    return categories


def _joined(role: str, by_part: Mapping[str, Split], categories: Mapping[str, Id]) -> Split:
    """If two parts use one image id, every id becomes the part's name, a slash and that id."""
    ids = [id_key(split.image_id(index)) for split in by_part.values() for index in range(len(split))]
    ids_clash = len(set(ids)) < len(ids)
    renumbered = []
    for name, split in by_part.items():
        labels = np.array(match_classes(split.classes, list(categories)), dtype=np.int64)[split.labels]
        if (labels < 0).any():
            unknown = split.classes[split.labels[labels.argmin()]]
            raise DataError(f"cannot tell which of the classes {quoted(list(categories))} is {unknown!r} of {name}")
        if ids_clash:
            qualified = (f"{name}/{split.image_id(index)}" for index in range(len(split)))
            split = replace(split, ids=Strings(map(json.dumps, qualified)))
        renumbered.append(
            replace(split, name=role, classes=tuple(categories), category_ids=tuple(categories.values()), labels=labels)
        )
    return join_splits(renumbered)


def _read_split(parts: Mapping[str, Dataset], categories: Mapping[str, Id], split_name: str) -> Split:
    """The split of this name, which every part must have."""
    by_part = {name: part.read_split(split_name) for name, part in parts.items()}
    return _joined(next(iter(by_part.values())).name, by_part, categories)
