"""Images without labels, to run a model on."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tridet.data.checking import inspect_images, listed, without_faulty
from tridet.data.dataset import Dataset
from tridet.data.discovery.classes import match_classes, with_ids
from tridet.data.discovery.folders import walk
from tridet.data.discovery.names import distinct_names, is_image
from tridet.data.errors import DataError, StrPath, printable
from tridet.data.formats.unused import undecodable_photos
from tridet.data.identity import identities
from tridet.data.records import Record, build_split
from tridet.data.split import Id, Split
from tridet.data.video.reading import is_video

Paths = StrPath | Sequence[StrPath]


class FoundImages(NamedTuple):
    """The images among some files and folders."""

    split: Split  # those that can be read
    unreadable: list[str]  # what is wrong with each of the others
    notes: list[str]


def image_files(paths: Paths, classes: Sequence[str] = (), category_ids: Sequence[Id] | None = None) -> Split:
    """`find_images`, with an error if any cannot be read."""
    images = find_images(paths, classes, category_ids)
    if images.unreadable:
        raise DataError(listed(images.unreadable))
    return images.split


def images_at(path: StrPath) -> tuple[list[str], list[str]]:
    """A file, or the images below a folder, as absolute paths; and notes on photos there that cannot be decoded."""
    if not os.fspath(path):  # as an unset variable gives, and which would mean everything below the working folder
        raise DataError("an image's path is empty")
    absolute = os.path.abspath(os.path.expanduser(path))
    if not os.path.isdir(absolute):
        return [absolute], []
    below = list(walk(absolute))
    files = list(filter(is_image, below))
    notes = list(undecodable_photos(below))
    if videos := list(filter(is_video, below)):
        notes.append(f"a video is read only if it is named itself, and {path} has {len(videos)}, such as {videos[0]}")
    if not files:
        raise DataError("; ".join([f"there are no images in {path}", *notes]))
    return files, notes


def find_images(paths: Paths, classes: Sequence[str] = (), category_ids: Sequence[Id] | None = None) -> FoundImages:
    """Image files, and the images below folders, as a split without labels, for a model with these classes.

    An image's id is its name without the suffix: a number if that is one, as in COCO.
    """
    files: list[str] = []
    notes: list[str] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        files_there, notes_there = images_at(path)
        files += files_there
        notes += notes_there
    if not files:
        raise DataError("no images were given")
    files = list(dict.fromkeys(files))
    names = distinct_names(files)
    numbers = [int(name) for name in names if name.isascii() and name.isdigit() and len(name) < 16]
    ids: Sequence[Id] = numbers if len(set(numbers)) == len(names) else names
    category_ids = range(len(classes)) if category_ids is None else category_ids
    categories = dict(zip(classes, category_ids))
    if not len(classes) == len(category_ids) == len(categories):
        raise DataError("classes must be distinct, with one category id each")
    split = build_split(
        "images", [Record(id_, file, True, file, None, []) for id_, file in zip(ids, files)], categories
    )
    inspection = inspect_images(split, decode_all=True)
    unreadable = list(inspection.faults.values())
    if len(unreadable) == len(split):
        raise DataError(listed(unreadable))
    return FoundImages(without_faulty(split, inspection), unreadable, [*map(printable, notes), *inspection.notes])


def with_ids_of(dataset: Dataset, images: Split) -> Split:
    """The `images` as a data set knows them, so that results for them can be scored against its own label file.

    They take its image ids and category ids, and its sizes, which say whether it was labelled before an EXIF rotation.
    """
    splits = [dataset.splits[role] for role in ("val", "test", "train") if role in dataset.splits]
    entries = _entries(splits, images)
    for file, entry in zip(images.files, entries):
        if not entry:
            raise DataError(f"{dataset.path} does not list {file}, so it has no id there")
    holds_all = [split for split in splits if all(split in entry for entry in entries)]
    homes = [holds_all[0] if holds_all else next(iter(entry)) for entry in entries]
    if len({split.category_ids for split in set(homes)}) > 1:
        raise DataError(f"the images are in splits of {dataset.path} that number the classes differently: give one's")
    records = []
    for file, split, entry in zip(images.files, homes, entries):
        for index in entry[split]:
            height, width = split.sizes[index].tolist()
            size = (height, width) if height else None
            records.append(Record(split.image_id(index), file, True, str(dataset.path), size, []))
    labels = match_classes(homes[0].classes, images.classes)
    names = [images.classes[label] if label >= 0 else name for name, label in zip(homes[0].classes, labels)]
    categories = with_ids(dict(zip(images.classes, images.category_ids)), dict(zip(names, homes[0].category_ids)))
    return build_split(images.name, records, categories)


def _entries(splits: list[Split], images: Split) -> list[dict[Split, list[int]]]:
    """Where each image is listed: as that file, or else as a copy, or else by the unique name of a missing file."""
    listed_at = [(split, index, file) for split in splits for index, file in enumerate(split.files)]
    contents = identities([*images.files, *(file for _, _, file in listed_at)])
    places: dict[Hashable, list[tuple[Split, int]]] = defaultdict(list)
    for (split, index, file), content in zip(listed_at, contents[len(images) :]):
        for key in (file, content) if os.path.exists(file) else (os.path.basename(file),):
            places[key].append((split, index))
    entries = []
    for file, content in zip(images.files, contents):
        named = places[os.path.basename(file)]
        copies = places[content]
        alike = [(split, index) for split, index in copies if split.file(index).name == os.path.basename(file)]
        entry = defaultdict(list)
        for split, index in places[file] or alike or copies or (named if len(named) == 1 else []):
            entry[split].append(index)
        entries.append(dict(entry))
    return entries
