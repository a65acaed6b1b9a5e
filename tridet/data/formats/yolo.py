"""YOLO text, one file per image, as Ultralytics, darknet, LabelImg, CVAT, Roboflow and Label Studio write it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from typing import Any, NamedTuple

from tridet.data.errors import MAX_CLASSES, MAX_LIST_BYTES, DataError, quoted
from tridet.data.folders import SPLIT_ALIASES, Folder, distinct_names, images_below, locate, stem, suffix, walk
from tridet.data.formats.parsing import bounds, distinct_classes, number, numbers, read_lines, read_yaml
from tridet.data.images import IMAGE_SUFFIXES, read_header
from tridet.data.records import Box, Listing, Record, check_box_count

_CLASS_FILES = ("classes.txt", "labels.txt")
_ROW = re.compile(r"\S+(\s+[-+.,\deE]+){4,}")
_LARGEST_FRACTION = 2.0  # a box may overhang its image, but larger values are pixels


class _Pair(NamedTuple):
    image: str
    found: bool
    label: str | None


class _Manifest(NamedTuple):
    """A data.yaml or an obj.data."""

    path: str
    names: dict[int, str] | None
    splits: dict[str | None, list[str]]  # folders of images, and files that list images
    bases: list[str]  # what those are relative to
    keypoints: bool = False  # follow each box, and would pass for a polygon


def read_yolo_manifest(folder: Folder) -> list[Listing]:
    """The splits that a data.yaml or obj.data names, or the images that the user's text file lists."""
    manifest = _manifest(folder)
    if manifest is None or not manifest.splits:
        return []
    pairs: dict[str | None, list[_Pair]] = defaultdict(list)
    for split, entries in manifest.splits.items():
        for entry in entries:
            place = _place(entry, manifest.bases)
            if place is not None:
                pairs[split] += _folder_pairs(place) if os.path.isdir(place) else _list_pairs(place, manifest, folder)
            elif split in ("val", "test"):  # Roboflow names all three, whichever it exports
                folder.notes.append(f"{manifest.path} names {entry} as its {split} split, but it is not there")
            else:
                raise DataError(f"{manifest.path} names {entry} as its training images, but it is not there")
    return _listings(pairs, manifest, folder)


def read_yolo_folders(folder: Folder) -> list[Listing]:
    """Label files wherever they lie, each with the image of its name. Splits come from the folders' names."""
    if not folder.is_whole:
        return []
    texts = [path for path in folder.with_suffix(".txt") if os.path.basename(path).lower() not in _CLASS_FILES]
    images = {path: folder.find_image(stem(path), path) for path in texts}
    labels: dict[str, str] = {}
    pairs: dict[str | None, list[_Pair]] = defaultdict(list)
    for path, image in images.items():
        if image is None and not _holds_boxes(path):
            continue
        if image is not None and labels.setdefault(image, path) != path:
            raise DataError(f"both {labels[image]} and {path} label the image {image}")
        split = folder.split_of(os.path.dirname(path)) or (folder.split_of(os.path.dirname(image)) if image else None)
        pairs[split].append(_Pair(image or os.path.splitext(path)[0] + ".jpg", image is not None, path))
    splits = {os.path.dirname(pair.image): split for split, found in pairs.items() for pair in found if pair.found}
    for place, split in splits.items():
        pairs[split] += [_Pair(image, True, None) for image in images_below(place, False) if image not in labels]
    return _listings(pairs, _manifest(folder), folder) if pairs else []


def _manifest(folder: Folder) -> _Manifest | None:
    if not folder.is_whole and suffix(folder.files[0]) == ".txt":
        path = folder.files[0]
        return _Manifest(path, None, {SPLIT_ALIASES.get(stem(path).lower()): [path]}, [folder.root])
    found = []
    for path in folder.with_suffix(".yaml", ".yml", ".data"):
        usual = not folder.is_whole or stem(path) in ("data", "dataset", "obj")
        try:
            settings = _darknet_settings(path) if suffix(path) == ".data" else read_yaml(path)
        except DataError:
            if usual:
                raise
            continue
        if isinstance(settings, dict) and "names" in settings:
            found.append(((path.count(os.sep), not usual), path, settings))
        elif not folder.is_whole:
            raise DataError(f"{path} does not describe a YOLO data set: it has no 'names'")
    if not found:
        return None
    found.sort(key=lambda item: item[:2])
    if len(found) > 1 and found[0][0] == found[1][0]:
        raise DataError(f"both {found[0][1]} and {found[1][1]} describe a data set: give the path of one")
    return _parsed_manifest(*found[0][1:])


def _darknet_settings(path: str) -> dict[str, str]:
    return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in read_lines(path))}


def _parsed_manifest(path: str, settings: dict[str, Any]) -> _Manifest:
    home = os.path.dirname(path)
    root = locate(settings["path"], [home]) if isinstance(settings.get("path"), str) else None
    bases = [root, home] if root else [home]
    splits: dict[str | None, list[str]] = {}
    for key, value in settings.items():
        if key.lower() in SPLIT_ALIASES and value not in ("", "null", "~", "None", []):
            entries = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) for entry in entries):
                raise DataError(f"{path}: {key!r} must be a path or a list of paths")
            if not (suffix(path) == ".data" and key == "eval"):  # which is darknet's choice of metric
                splits[SPLIT_ALIASES[key.lower()]] = entries

    return _Manifest(path, _named_classes(settings["names"], path, bases), splits, bases, "kpt_shape" in settings)


def _named_classes(names: Any, path: str, bases: list[str]) -> dict[int, str]:
    if isinstance(names, str):
        file = locate(names, bases) if names else None
        if file is None:
            raise DataError(f"{path}: 'names' is {quoted(names)}, which is neither a list of classes nor a file")
        return _names_in(file)
    numbered = names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names)}
    if not all(key.isdecimal() and len(key) < 10 and isinstance(name, str) for key, name in numbered.items()):
        raise DataError(f"{path}: 'names' must be a list of class names, or map numbers from 0 to them")
    return {int(key): name.strip() for key, name in numbered.items()}


def _place(entry: str, bases: list[str]) -> str | None:
    """Roboflow writes ../train/images for a folder beside its data.yaml, so that reading comes first."""
    inward = os.path.join(bases[0], re.sub(r"^\.\.[/\\]", "", entry))
    place = os.path.normpath(inward) if os.path.exists(inward) else locate(entry, bases)
    split_names = {part for part in re.split(r"[/\\]", entry)[-2:] if part.lower() in SPLIT_ALIASES}
    return place if place and split_names <= set(place.split(os.sep)) else None  # images/ is not valid/images


def _class_file_names(folder: Folder) -> dict[int, str]:
    def class_files(paths: list[str]) -> list[str]:
        return [
            path
            for path in paths
            if os.path.basename(path).lower() in _CLASS_FILES or suffix(path) in (".names", ".labels")
        ]

    files = class_files(folder.files) or class_files(list(walk(folder.root, recurse=False)))
    if not files and re.match("labels|obj_", os.path.basename(folder.root), re.IGNORECASE):
        files = class_files(list(walk(os.path.dirname(folder.root), recurse=False)))
    if not files:
        return {}
    lists = {path: _names_in(path) for path in files}
    longest = max(files, key=lambda path: len(lists[path]))
    for path, names in lists.items():
        if not names.items() <= lists[longest].items():
            raise DataError(f"{path} and {longest} number the classes differently")
    return lists[longest]


def _names_in(path: str) -> dict[int, str]:
    """Blank lines are no classes. One between names could also hold a number's place, so it is refused."""
    lines = "\n".join(read_lines(path)).strip().splitlines()
    if "" in lines:
        raise DataError(f"{path}: there is a blank line among the class names; remove it, or name that class")
    return dict(enumerate(lines))


def _label_paths(image: str) -> list[str]:
    """Where an image's labels may be: in labels/ for the last images/ of its path, or beside it."""
    beside = os.path.splitext(image)[0] + ".txt"
    return [re.sub(r"^(.*[/\\]|)(?:images|JPEGImages)(?=[/\\])", r"\1labels", beside, flags=re.IGNORECASE), beside]


def _label_of(image: str) -> str | None:
    sibling = os.path.join(os.path.dirname(os.path.dirname(image)), "labels", stem(image) + ".txt")
    return next(filter(os.path.isfile, [*_label_paths(image), sibling]), None)


def _folder_pairs(place: str) -> list[_Pair]:
    pairs = [_Pair(image, True, _label_of(image)) for image in images_below(place)]
    paired = {pair.label for pair in pairs}
    label_folders = {os.path.dirname(path) for path in _label_paths(os.path.join(place, "image"))}
    for label_folder in sorted(filter(os.path.isdir, label_folders)):
        for path in walk(label_folder):
            if suffix(path) == ".txt" and path not in paired and _holds_boxes(path):
                pairs.append(_Pair(os.path.join(place, stem(path) + ".jpg"), False, path))
    return pairs


def _list_pairs(path: str, manifest: _Manifest, folder: Folder) -> list[_Pair]:
    bases = list(dict.fromkeys([os.path.dirname(path), *manifest.bases]))
    pairs = []
    for line in dict.fromkeys(filter(None, read_lines(path, MAX_LIST_BYTES))):
        if suffix(line) not in IMAGE_SUFFIXES:
            raise DataError(
                f"{path} should list image files, but has the line {quoted(line)}; try its data set's folder"
            )
        image = locate(line, bases)
        label = _label_of(image) if image else None
        if image is None:
            label = next(filter(None, (locate(written, bases) for written in _label_paths(line))), None)
            image = folder.find_image(line, label or path)
            label = label or (_label_of(image) if image else None)
        pairs.append(_Pair(image or os.path.join(bases[0], line), image is not None, label))
    return pairs


def _holds_boxes(path: str) -> bool:
    """Tells a label file that has lost its image from a README."""
    try:
        return _ROW.fullmatch(next(filter(None, read_lines(path)), "")) is not None
    except DataError:
        return False


def _listings(pairs: dict[str | None, list[_Pair]], manifest: _Manifest | None, folder: Folder) -> list[Listing]:
    names = distinct_classes((manifest and manifest.names) or _class_file_names(folder)) or None
    columns = 5 if manifest and manifest.keypoints else None
    listings = []
    for split, found in pairs.items():
        found = sorted(set(found), key=lambda pair: pair.image)
        bare = [pair.image for pair in found if pair.label is None]
        if found and len(bare) == len(found):
            if split != "test":
                raise DataError(f"none of the {len(bare)} images such as {bare[0]} has a label file")
            folder.notes.append(f"the test split is skipped: none of its images has a label file, such as {bare[0]}")
            continue
        if missing := [pair.image for pair in found if not pair.found]:
            folder.notes.append(f"{len(missing)} images are missing, such as {missing[0]}")
        if empty := [pair.image for pair in found if pair.found and pair.label is None]:
            folder.notes.append(f"{len(empty)} images have no label file and count as empty, such as {empty[0]}")
        ids = distinct_names([pair.image for pair in found])
        listings.append(Listing(split, [_record(pair, name, names, columns) for pair, name in zip(found, ids)]))
    if names is None:
        used = {int(box.name) for listing in listings for record in listing.records for box in record.boxes}
        names = {index: str(index) for index in range(max(used, default=-1) + 1)}
        folder.notes.append("no data.yaml, classes.txt or .names file names the classes, so they go by their numbers")
    for listing in listings:
        listing.categories = {names[index]: index for index in sorted(names)}
    return listings


def _record(pair: _Pair, image_id: str, names: dict[int, str] | None, columns: int | None) -> Record:
    lines = read_lines(pair.label) if pair.label else []
    rows = [(position, line) for position, line in enumerate(lines, 1) if line and not line.startswith("#")]
    if not rows:
        return Record(image_id, pair.image, pair.found, pair.label or pair.image, None, [])
    if not pair.found:
        raise DataError(f"{pair.label}: its image is missing (no {pair.image}, nor another image of that name)")
    check_box_count(len(rows), str(pair.label), pair.image)
    size = read_header(pair.image).upright
    boxes = []
    for position, line in rows:
        try:
            boxes.append(_box(line, size, names, columns))
        except ValueError as error:
            raise DataError(f"{pair.label}, line {position}: {error} (image {pair.image})") from None
    return Record(image_id, pair.image, True, str(pair.label), size, boxes)


def _box(line: str, size: tuple[int, int], names: dict[int, str] | None, columns: int | None) -> Box:
    words = line.partition("#")[0].split()[:columns]
    if len(words) < 5 or len(words) % 2 == 0:
        raise ValueError(f"{quoted(line)} is neither 'class x_centre y_centre width height' nor a class and a polygon")
    label = number(words[0], "the class")
    if not (label.is_integer() and 0 <= label < MAX_CLASSES):
        raise ValueError(f"the class is {words[0]}, not a whole number from 0 to {MAX_CLASSES - 1}")
    if names is not None and label not in names:
        raise ValueError(f"the class is {words[0]}, but the {len(names)} named classes do not include that number")
    fractions = numbers(words[1:], "a coordinate")
    if max(map(abs, fractions)) > _LARGEST_FRACTION:
        raise ValueError(f"the coordinates in {quoted(line)} must be fractions of the image, from 0 to 1")
    values = [fraction * size[1 - position % 2] for position, fraction in enumerate(fractions)]
    name = str(int(label)) if names is None else names[int(label)]
    if len(values) > 4:
        return Box(*bounds(values), name)
    x, y, width, height = values
    return Box(x - width / 2, y - height / 2, width, height, name)
