"""YOLO text, one file per image, as Ultralytics, darknet, LabelImg, CVAT, Roboflow and Label Studio write it."""

from __future__ import annotations

import os
import re
from collections import Counter
from itertools import chain
from typing import NamedTuple

from tridet.data.discovery.folders import Folder, by_folder, walk
from tridet.data.discovery.names import is_image, split_named, stem, suffix
from tridet.data.discovery.places import (
    ImageFile,
    Places,
    images_of_labels,
    in_renamed_folder,
    interpretations,
    locate_images,
    missing_images,
    slashed,
)
from tridet.data.errors import MAX_LIST_BYTES, DataError, quoted
from tridet.data.formats.yolo_manifest import Manifest, class_file_names, find_manifest, is_class_file, locate
from tridet.data.formats.yolo_rows import Row, are_polygons, box_of, read_rows
from tridet.data.images import readable_size
from tridet.data.parsing import begins_like, distinct_classes, read_lines
from tridet.data.records import Listing, Record
from tridet.data.split import Id

LOOKS_LIKE_LABELS = rb"\A(\s*#.*\n)*\s*\S+([ \t]+[-+.,\deE]+){4,}\s*(#|$|\n)"


class _Pair(NamedTuple):
    image: ImageFile
    label: str | None


def read_yolo_manifest(folder: Folder) -> list[Listing]:
    """The splits that a data.yaml or obj.data names, or the images that the user's text file lists."""
    manifest = find_manifest(folder)
    if manifest is None or not manifest.splits:
        return []
    groups = []
    for split, entries in manifest.splits.items():
        pairs = _listed_pairs(folder, list(filter(is_image, entries)), manifest.bases)
        for entry in (entry for entry in entries if not is_image(entry)):
            if (place := locate(entry, manifest.bases)) is not None:
                pairs += _folder_pairs(folder, place) if os.path.isdir(place) else _list_pairs(folder, place, manifest)
            elif split in ("val", "test"):  # Roboflow names all three, whichever it exports
                folder.notes.append(f"{manifest.path} names {entry} as its {split} split, but it is not there")
            else:
                raise DataError(f"{manifest.path} names {entry} as its training images, but it is not there")
        if split == "train":
            _note_test_folders(folder, manifest, pairs)
        if any(pair.label for pair in pairs):
            name = split or stem(manifest.path)
            groups.append((Listing(manifest.path, folder.root, [], split=split, name=name, declared=True), pairs))
        elif pairs and split == "test":
            folder.notes.append(f"the test split is skipped: no image has a label file, such as {pairs[0].image.file}")
        elif pairs:
            raise DataError(f"none of the {len(pairs)} images such as {pairs[0].image.file} has a label file")
    image_of: dict[str, str] = {}
    for image, label in (pair for _, pairs in groups for pair in pairs):
        if label and image_of.setdefault(label, image.file) != image.file:
            raise DataError(f"{label} could be the labels of {image_of[label]} or of {image.file}: move one of them")
    return _with_records(folder, groups, manifest)


def read_yolo_folders(folder: Folder) -> list[Listing]:
    """A listing for each folder of label files, with the images that have none."""
    texts = [path for path in folder.with_suffix(".txt") if not is_class_file(path) and not _is_split_list(path)]
    images = images_of_labels(folder, {path: [stem(path)] for path in texts})
    labels = by_folder(path for path in texts if images[path].exists or begins_like(path, LOOKS_LIKE_LABELS))
    places = {
        home: {os.path.dirname(images[path].file) for path in paths if images[path].exists}
        for home, paths in labels.items()
    }
    users = Counter(chain.from_iterable(places.values()))
    taken = {image.file for image in images.values()}
    groups = []
    for home, paths in labels.items():
        pairs = [_Pair(images[path], path) for path in paths]
        for place in (place for place in places[home] if users[place] == 1):  # or their split would be unknown
            unlabelled = [file for file in folder.contents(place).files if is_image(file) and file not in taken]
            pairs += [_Pair(ImageFile(file, exists=True), None) for file in unlabelled]
        groups.append((Listing(home, home, []), pairs))
    return _with_records(folder, groups, find_manifest(folder)) if groups else []


def _note_test_folders(folder: Folder, manifest: Manifest, training: list[_Pair]) -> None:
    for place in by_folder(pair.image.file for pair in training):
        if next(filter(None, map(split_named, folder.parts(place))), None) == "test":
            folder.notes.append(f"{manifest.path} counts the test folder {place} among its training images")
            return


def _is_split_list(path: str) -> bool:
    return bool(split_named(stem(path))) and begins_like(path, rb"\S") and not begins_like(path, LOOKS_LIKE_LABELS)


def _label_folders(images: str) -> list[str]:
    """Where a folder's labels may be: at labels/ for the last images/ of its path, in it, or in labels/ beside it."""
    mirror = re.sub(r"^(.*[/\\])(?:images|JPEGImages)(?=[/\\]|$)", r"\1labels", images, flags=re.IGNORECASE)
    return [mirror, images, os.path.join(os.path.dirname(images), "labels")]


def _label_of(folder: Folder, image: str) -> str | None:
    places = _label_folders(os.path.dirname(image))
    return next(filter(None, (folder.contents(place).file(stem(image) + ".txt") for place in places)), None)


def _folder_pairs(folder: Folder, place: str) -> list[_Pair]:
    pairs = [_Pair(ImageFile(file, exists=True), _label_of(folder, file)) for file in walk(place) if is_image(file)]
    paired = {pair.label for pair in pairs}
    for home in filter(os.path.isdir, dict.fromkeys(_label_folders(place)[:2])):
        for path in walk(home):
            if suffix(path) == ".txt" and path not in paired and begins_like(path, LOOKS_LIKE_LABELS):
                pairs.append(_Pair(ImageFile(place + path[len(home) : -4] + ".jpg", exists=False), path))
    return pairs


def _list_pairs(folder: Folder, path: str, manifest: Manifest) -> list[_Pair]:
    folder.used.add(path)
    lines = [line.strip('"') for line in read_lines(path, MAX_LIST_BYTES) if line and not line.startswith("#")]
    for line in lines:
        if not is_image(line):
            raise DataError(f"{path} should list image files, but has the line {quoted(line)}; try the whole folder")
    bases = [os.path.dirname(path), *manifest.bases]
    pairs = _listed_pairs(folder, lines, bases)
    if not any(pair.label for pair in pairs) and (rebased := in_renamed_folder(folder, lines, manifest.bases[0])):
        return _listed_pairs(folder, rebased, bases)
    return pairs


def _listed_pairs(folder: Folder, lines: list[str], bases: list[str]) -> list[_Pair]:
    if images := locate_images(folder, lines, Places(bases)):
        return [_Pair(image, _label_of(folder, image.file)) for image in images]
    # CVAT may export the labels without the images.
    for paths in interpretations([slashed(line) for line in lines], bases):
        labels = {path: label for path in paths if (label := _label_of(folder, path))}
        if labels:
            located = images_of_labels(folder, {label: [os.path.basename(path)] for path, label in labels.items()})
            unlabelled = [_Pair(ImageFile(path, exists=False), None) for path in paths if path not in labels]
            return [_Pair(image, label) for label, image in located.items()] + unlabelled
    return [_Pair(image, None) for image in missing_images(lines, Places(bases))]


def _with_records(
    folder: Folder, groups: list[tuple[Listing, list[_Pair]]], manifest: Manifest | None
) -> list[Listing]:
    manifest = manifest or Manifest("", {}, [])
    rows = {label: read_rows(label) for _, pairs in groups for _, label in pairs if label}
    folder.used |= {manifest.path, *rows}
    every_row = list(chain.from_iterable(rows.values()))
    polygons = are_polygons(every_row) if manifest.polygons is None else manifest.polygons
    if extra := [row for row in every_row if len(row.values) == 5 or (len(row.values) > 5 and not polygons)]:
        folder.notes.append(
            f"{len(extra)} rows have more columns after the box, which are unused, as in {extra[0].file}"
        )
    names = distinct_classes(manifest.names or class_file_names(folder))
    if not names:
        count = manifest.class_count or max((row.label for row in every_row), default=-1) + 1
        names = {index: str(index) for index in range(count)}
        folder.notes.append("no data.yaml, classes.txt or .names file names the classes, so they go by their numbers")
    if unlabelled := [image.file for _, pairs in groups for image, label in pairs if image.exists and not label]:
        folder.notes.append(
            f"{len(unlabelled)} images have no label file and count as empty, such as {min(unlabelled)}"
        )
    categories: dict[str, Id] = {names[index]: index for index in sorted(names)}
    for listing, pairs in groups:
        pairs = sorted(set(pairs), key=lambda pair: pair.image)
        listing.records = [_record(pair, rows.get(pair.label or "", []), names, polygons) for pair in pairs]
        listing.categories = categories
    return [listing for listing, _ in groups]


def _record(pair: _Pair, rows: list[Row], names: dict[int, str], polygons: bool) -> Record:
    file, exists = pair.image
    size = readable_size(file)
    boxes = [box_of(row, size or (1, 1), names, polygons) for row in rows]
    return Record(file, file, exists, pair.label or file, size, boxes)
