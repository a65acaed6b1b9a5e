"""From a path to a `Dataset`: choose the format, sort what it lists into splits, and settle the classes."""

from __future__ import annotations

import gc
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tridet.data.dataset import Dataset
from tridet.data.errors import MAX_CLASSES, DataError, StrPath, printable
from tridet.data.folders import Folder, distinct_names, images_below
from tridet.data.formats.coco import read_coco
from tridet.data.formats.voc import read_voc
from tridet.data.formats.yolo import read_yolo_folders, read_yolo_manifest
from tridet.data.records import Listing, Record, build_split
from tridet.data.split import Id, Split, id_key

# Where a folder holds several formats, the first that finds labels is taken.
_READERS = (("yolo", read_yolo_manifest), ("coco", read_coco), ("voc", read_voc), ("yolo", read_yolo_folders))
_LABEL_SUFFIXES = {"coco": ".json", "voc": ".xml", "yolo": ".txt"}


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Reading makes millions of objects and no garbage, and the collector would visit them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collection_paused()
def load_dataset(path: StrPath) -> Dataset:
    """Read and check the COCO, Pascal VOC or YOLO labels of a data set's folder or annotation file.

    Images are opened only where the labels do not state their sizes.
    """
    absolute = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(absolute):
        raise DataError(f"there is no data set at {path}: no such file or folder")
    folder = Folder(absolute)
    found = ((name, listings) for name, read in _READERS if (listings := read(folder)))
    format_name, listings = next(found, ("", []))
    listings = [listing for listing in listings if listing.records]
    if not listings:
        raise DataError(
            f"found no labelled images in {path}: expected COCO JSON, Pascal VOC XML, or YOLO text files with their "
            "images. Export one of those formats, and unpack it if it is an archive"
        )
    _note_unused_files(folder, format_name, listings)
    grouped = _group(listings, folder.notes)
    records = _without_overlap({name: _records(group) for name, group in grouped.items()}, folder.notes)
    classes = _classes([listing for group in grouped.values() for listing in group])
    if len(classes) > MAX_CLASSES:
        raise DataError(f"{path} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}")
    splits = {
        name: build_split(name, found, _own_ids(classes, grouped.get(name) or grouped["trainval"]))
        for name, found in records.items()
    }
    notes = [*folder.notes, *(note for split in splits.values() for note in _repairs(split))]
    return Dataset(Path(absolute), format_name, splits, tuple(printable(note) for note in notes))


def image_files(
    paths: StrPath | Sequence[StrPath], classes: Sequence[str] = (), category_ids: Sequence[Id] | None = None
) -> Split:
    """Image files, and the images below folders, as a split without labels, for a model with these classes.

    An image's id is its name without the suffix: a number if that is one, as in COCO.
    """
    files: list[str] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        absolute = os.path.abspath(os.path.expanduser(path))
        found = images_below(absolute) if os.path.isdir(absolute) else [absolute]
        if not found:
            raise DataError(f"there are no images in {path}")
        files += found
    if not files:
        raise DataError("no images were given")
    files = list(dict.fromkeys(files))
    names = distinct_names(files)
    numbers = [int(name) for name in names if name.isascii() and name.isdigit() and len(name) < 16]
    ids: Sequence[Id] = numbers if len(set(numbers)) == len(names) else names
    records = [Record(image_id, file, True, file, None, []) for image_id, file in zip(ids, files)]
    category_ids = range(len(classes)) if category_ids is None else category_ids
    categories = dict(zip(classes, category_ids))
    if not len(classes) == len(category_ids) == len(categories):
        raise DataError("classes must be distinct, with one category id each")
    return build_split("images", records, categories)


def _note_unused_files(folder: Folder, format_name: str, listings: list[Listing]) -> None:
    used = {record.file for listing in listings for record in listing.records if record.found}
    places = {os.path.dirname(file) for file in used} if folder.is_whole else set()
    unused = [file for place in sorted(places) for file in images_below(place, recurse=False) if file not in used]
    if unused:
        folder.notes.append(f"{len(unused)} images are not in the labels and are unused, such as {unused[0]}")
    stems = {os.path.splitext(os.path.basename(file))[0] for file in [*used, *unused]}
    for other in sorted({".xml", ".txt"} - {_LABEL_SUFFIXES[format_name]}):
        if files := [file for file in folder.with_suffix(other) if os.path.basename(file)[:-4] in stems]:
            folder.notes.append(f"read the {format_name.upper()} labels, and not others such as {files[0]}")


def _group(listings: list[Listing], notes: list[str]) -> dict[str, list[Listing]]:
    """Labels that name no split are the training split, unless there is one."""
    grouped = defaultdict(list)
    has_train = any(listing.split in ("train", "trainval") for listing in listings)
    for listing in listings:
        if listing.split is None and has_train:
            notes.append(f"labels that belong to no split are unused, such as {listing.records[0].source}")
        else:
            grouped[listing.split or "train"].append(listing)
    return {name: grouped[name] for name in ("train", "trainval", "val", "test") if name in grouped}


def _records(listings: list[Listing]) -> list[Record]:
    return [record for listing in listings for record in listing.records]


def _without_overlap(splits: dict[str, list[Record]], notes: list[str]) -> dict[str, list[Record]]:
    """Resolve trainval, and keep the images that are scored out of the training split."""

    def without(records: list[Record], others: list[Record]) -> list[Record]:
        taken = {record.identity for record in others}
        return [record for record in records if record.identity not in taken]

    if both := splits.pop("trainval", None):
        if "train" not in splits:
            splits["train"] = without(both, splits.get("val", [])) or both
        elif "val" not in splits and (rest := without(both, splits["train"])) and len(rest) < len(both):
            splits["val"] = rest
    for name in ("val", "test"):
        if "train" not in splits or name not in splits:
            continue
        rest = without(splits["train"], splits[name])
        if not rest:
            splits[name] = without(splits[name], splits["train"])
            notes.append(f"the {name} split repeats all training images, so they are left out of it")
        elif shared := len(splits["train"]) - len(rest):
            splits["train"] = rest
            notes.append(f"{shared} training images are also in the {name} split, and are not trained on")
    return {name: splits[name] for name in ("train", "val", "test") if splits.get(name)}


def _classes(listings: list[Listing]) -> dict[str, Id]:
    """Every class by name, with the first id that it was given. VOC has no ids: its classes are counted from 0."""
    classes: dict[str, Id] = {}
    for listing in listings:
        classes |= {name: category_id for name, category_id in listing.categories.items() if name not in classes}
    if classes:
        return classes
    names = {box.name for record in _records(listings) for box in record.boxes}
    return {name: label for label, name in enumerate(sorted(names))}


def _own_ids(classes: dict[str, Id], listings: list[Listing]) -> dict[str, Id]:
    """The classes under one split's ids, which may differ from another's. No two get the same id."""
    own = {name: category_id for listing in listings for name, category_id in listing.categories.items()}
    ids: dict[str, Id] = {}
    taken: set[str] = set()
    for name, category_id in [*own.items(), *classes.items()]:
        if name not in ids and id_key(category_id) not in taken:
            ids[name] = category_id
            taken.add(id_key(category_id))
    spare = (number for number in itertools.count(1) if id_key(number) not in taken)
    return {name: ids[name] if name in ids else next(spare) for name in classes}


def _repairs(split: Split) -> Iterator[str]:
    for counts, what in ((split.dropped, "dropped {} empty"), (split.clipped, "clipped {} overhanging")):
        if total := int(counts.sum()):
            first = split.file(int(counts.nonzero()[0][0])).name
            yield f"{split.name}: {what.format(total)} {'box' if total == 1 else 'boxes'}, first in {first}"
