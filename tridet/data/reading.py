"""From a path to a `Dataset`: choose the format and the splits, settle the classes, and keep the splits apart."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tridet.data.checking import check_images, inspect_images, listed, without_faulty
from tridet.data.dataset import Dataset
from tridet.data.discovery.choosing import choose, select
from tridet.data.discovery.classes import settle_classes
from tridet.data.discovery.folders import Folder
from tridet.data.discovery.names import distinct_names
from tridet.data.discovery.splitting import with_splits
from tridet.data.errors import DataError, StrPath, printable, quoted
from tridet.data.formats.coco import read_coco
from tridet.data.formats.unused import unused_files
from tridet.data.formats.voc import read_voc
from tridet.data.formats.yolo import read_yolo_folders, read_yolo_manifest
from tridet.data.identity import identities
from tridet.data.merging import merge_datasets
from tridet.data.records import Listing, Record, build_split, check_box_count, records_of
from tridet.data.split import Split
from tridet.runtime.collector import collector_paused

# Where a folder holds several formats, the first that finds labels is taken.
_READERS = (("yolo", read_yolo_manifest), ("coco", read_coco), ("voc", read_voc), ("yolo", read_yolo_folders))


class _Labels(NamedTuple):
    format: str
    listings: list[Listing]
    notes: list[str]


# Reading makes millions of objects and no garbage, and the collector would visit them again and again.
@collector_paused()
def load_dataset(
    path: StrPath | Sequence[StrPath],
    *,
    train_splits: Sequence[str] = (),
    val_split: str | None = None,
    prefer_trainval: bool = False,
    skip_unreadable: bool = False,
) -> Dataset:
    """Read and check the COCO, Pascal VOC or YOLO labels of a data set's folder or annotation file.

    Args:
        path: Several are read as one data set, with their classes matched by name.
        train_splits: The splits to train on, such as `trainval` or `VOC2012/trainval`, in place of `train`.
        val_split: The split to validate on, in place of `val`.
        prefer_trainval: If neither is given and the data has `trainval` and `test`, take those, as papers on VOC do.
        skip_unreadable: Check every image now, and leave out those that are missing or cannot be used.
    """
    paths: dict[str, str] = {}  # by the real path, so that a data set that is given twice is read once
    for given in [path] if isinstance(path, str | os.PathLike) else path:
        absolute = os.path.abspath(os.path.expanduser(given))
        if not os.path.exists(absolute):
            raise DataError(f"there is no data set at {given}: no such file or folder")
        paths.setdefault(os.path.realpath(absolute), absolute)
    if not paths:
        raise DataError("no data set was given")
    train_splits = [train_splits] if isinstance(train_splits, str) else list(train_splits)
    parts = []
    for absolute in paths.values():
        try:
            parts.append(_load_one(absolute, train_splits, val_split, prefer_trainval, skip_unreadable))
        except DataError as error:
            if len(paths) > 1 and absolute not in str(error):
                raise DataError(f"{absolute}: {error}") from None
            raise
    if len(parts) == 1:
        return parts[0]
    merged = merge_datasets(parts)
    notes = list(merged.notes)
    splits = _without_overlap(dict(merged.splits), notes)
    return replace(merged, splits=splits, notes=tuple(map(printable, notes)))


def _load_one(
    absolute: str, train_splits: Sequence[str], val_split: str | None, prefer_trainval: bool, skip_unreadable: bool
) -> Dataset:
    labels = _read_labels(absolute, [*train_splits, val_split or ""])
    has_both = {"trainval", "test"} <= {listing.split for listing in labels.listings}
    if prefer_trainval and has_both and not train_splits and val_split is None:
        train_splits, val_split = ["trainval"], "test"
    chosen = choose(labels.listings, train_splits, val_split, labels.notes)
    splits = _without_overlap(_build(labels, chosen, skip_unreadable), labels.notes)
    if val_split is not None and "val" not in splits:
        raise DataError(f"every image of the split {quoted(val_split)} is a training image: choose another --val-split")
    notes = [*labels.notes, *(note for split in splits.values() for note in _repairs(split))]
    return Dataset(
        path=Path(absolute),
        format=labels.format,
        splits=splits,
        notes=tuple(map(printable, dict.fromkeys(notes))),
        sources={role: [listing.source for listing in chosen.get(role) or chosen["trainval"]] for role in splits},
        read_split=partial(_read_split, absolute, skip_unreadable),
    )


@collector_paused()
def _read_split(path: str, skip_unreadable: bool, name: str) -> Split:
    labels = _read_labels(path, [name])
    title = name.replace("/", "_")  # it becomes part of files' names
    return _build(labels, {title: select(labels.listings, name)}, skip_unreadable)[title]


def _read_labels(path: str, wanted: Sequence[str]) -> _Labels:
    folder = Folder(path)
    for format_name, read in _READERS:
        if listings := [listing for listing in read(folder) if listing.records]:
            if read is not read_yolo_manifest:
                listings = with_splits(folder, listings, wanted)
            return _Labels(format_name, listings, [*folder.notes, *unused_files(folder, listings)])
    causes = "".join(f"; {note}" for note in [*folder.notes, *unused_files(folder, [])])
    raise DataError(
        f"found no labelled images in {path}: expected COCO JSON, Pascal VOC XML, or YOLO text files with their "
        f"images. Export one of those formats, and unpack it if it is an archive{causes}"
    )


def _build(labels: _Labels, chosen: dict[str, list[Listing]], skip_unreadable: bool) -> dict[str, Split]:
    classes = settle_classes([listing for group in chosen.values() for listing in group], labels.notes)
    splits = {}
    for role, group in chosen.items():
        records = _records(labels.format, group)
        if outlines := [record.source for record in records for box in record.boxes if box.is_bounds]:
            labels.notes.append(
                f"{role}: {len(outlines)} polygons or rotated boxes are read as the upright boxes around them, "
                f"first in {outlines[0]}"
            )
        records = _each_box_once(records, labels.notes)
        splits[role] = build_split(role, records, classes.numbered_as_in(group), classes.spellings)
    splits = _without_false_crowds(splits, labels.notes)
    if skip_unreadable:
        return _readable(splits, labels.notes)
    if any(split.dropped[split.sizes[:, 0] == 0].any() for split in splits.values()):  # boxes that cannot be placed
        check_images(*splits.values())
    return splits


def _records(format_name: str, listings: list[Listing]) -> list[Record]:
    """The images of one split, each with its id."""
    records = list({(record.source, record.id): record for record in records_of(listings)}.values())
    for record in records:
        check_box_count(len(record.boxes), record.source, record.file)
    if format_name == "coco":
        return records
    names = distinct_names([str(record.id) for record in records])
    return [record._replace(id=name) for record, name in zip(records, names)]


def _each_box_once(records: list[Record], notes: list[str]) -> list[Record]:
    once = [record._replace(boxes=list(dict.fromkeys(record.boxes))) for record in records]
    if repeating := [old.file for old, new in zip(records, once) if len(new.boxes) < len(old.boxes)]:
        notes.append(f"{len(repeating)} images have the same box twice, which counts once, such as {repeating[0]}")
    return once


def _without_false_crowds(splits: dict[str, Split], notes: list[str]) -> dict[str, Split]:
    """CVAT flags every mask as a crowd. A class that is trained on, and has nothing but crowds, consists of masks."""
    first = next(iter(splits.values()))
    object_labels = np.concatenate([split.labels[~split.crowd] for split in splits.values()])
    masks = np.setdiff1d(first.labels, object_labels)
    if len(masks) == 0 or (len(object_labels) and first.name not in ("train", "trainval")):
        return splits
    notes.append(
        f"every box of {len(masks)} classes, such as {quoted(first.classes[masks[0]])}, is flagged iscrowd, "
        "as CVAT flags masks; they are read as objects"
    )
    return {role: replace(split, crowd=split.crowd & ~np.isin(split.labels, masks)) for role, split in splits.items()}


def _readable(splits: dict[str, Split], notes: list[str]) -> dict[str, Split]:
    inspections = {role: inspect_images(split, decode_all=True) for role, split in splits.items()}
    faults = [fault for inspection in inspections.values() for fault in inspection.faults.values()]
    notes += [note for inspection in inspections.values() for note in inspection.notes]
    if faults:
        notes.append(f"left out: {listed(faults)}")
    rest = {role: without_faulty(split, inspections[role]) for role, split in splits.items()}
    if not any(rest.values()):
        raise DataError(listed(faults))
    return {role: split for role, split in rest.items() if len(split)}


def _without_overlap(splits: dict[str, Split], notes: list[str]) -> dict[str, Split]:
    """Resolve trainval, and keep the images that are scored, and their copies, out of the training split."""
    if (trainval := splits.pop("trainval", None)) is not None:
        if "train" not in splits:
            splits["train"] = _without(trainval, splits.get("val"), "train") or replace(trainval, name="train")
        elif "val" not in splits and len(rest := _without(trainval, splits["train"], "val")) < len(trainval):
            splits["val"] = rest
    for role in ("val", "test"):
        if not (splits.get("train") and splits.get(role)):
            continue
        train, scored = splits["train"], splits[role]
        contents = identities([*train.files, *scored.files])
        shared = set(contents[: len(train)]) & set(contents[len(train) :])
        is_shared = np.array([content in shared for content in contents])
        leaks = np.flatnonzero(is_shared[: len(train)])
        if len(leaks) == len(train):
            splits[role] = scored.subset(np.flatnonzero(~is_shared[len(train) :]))
            notes.append(f"the {role} split repeats all training images, so they are left out of it")
        elif len(leaks):
            splits["train"] = train.subset(np.flatnonzero(~is_shared[: len(train)]))
            notes.append(
                f"{len(leaks)} training images are also in the {role} split, or are copies of its images, "
                f"and are not trained on, such as {train.files[leaks[0]]}"
            )
    return {role: splits[role] for role in ("train", "val", "test") if splits.get(role)}


def _without(split: Split, other: Split | None, name: str) -> Split:
    taken = set(other.files if other else ())
    return split.subset([index for index, file in enumerate(split.files) if file not in taken], name)


def _repairs(split: Split) -> Iterator[str]:
    for counts, what in ((split.dropped, "dropped {} empty"), (split.clipped, "clipped {} overhanging")):
        if total := int(counts.sum()):
            first = split.file(int(counts.nonzero()[0][0])).name
            yield f"{split.name}: {what.format(total)} {'box' if total == 1 else 'boxes'}, first in {first}"
