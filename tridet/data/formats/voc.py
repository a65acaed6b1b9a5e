"""Pascal VOC XML, one file per image, as VOC, LabelImg, CVAT, Roboflow and Label Studio write it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from xml.etree.ElementTree import Element

from tridet.data.errors import MAX_LIST_BYTES, DataError, quoted
from tridet.data.folders import SPLIT_ALIASES, Folder, distinct_names, stem, suffix, walk, without_image_suffix
from tridet.data.formats.parsing import bounds, flag, number, read_lines, read_xml, stated_size
from tridet.data.records import Box, Listing, Record


def read_voc(folder: Folder) -> list[Listing]:
    """Splits come from ImageSets where there are any, and from the folders' names otherwise."""
    records = {path: record for path in folder.with_suffix(".xml") if (record := _record(path, folder))}
    if not records:
        return []
    labelled_by: dict[str, str] = {}
    for path, record in records.items():
        if record.found and (other := labelled_by.setdefault(record.file, path)) != path:
            raise DataError(f"both {other} and {path} label the image {record.file}: is another image missing?")
    by_split: dict[str | None, list[Record]] = defaultdict(list)
    unlisted = dict(records)
    for kit, lists in _image_sets(folder).items():
        labelled = {path: record for path, record in records.items() if path.startswith(kit + os.sep)}
        by_name = {stem(path): record for path, record in labelled.items()}
        by_name |= {_name_in(path, kit): record for path, record in labelled.items()}
        listed = set()
        for path in lists:
            found = _listed(path, by_name, folder)
            by_split[SPLIT_ALIASES.get(stem(path).lower())] += found
            listed |= {record.source for record in found}
        if left := [path for path in labelled if path not in listed]:
            folder.notes.append(
                f"{len(left)} label files are in no list of ImageSets and are unused, such as {left[0]}"
            )
        unlisted = {path: record for path, record in unlisted.items() if path not in labelled}
    for path, record in unlisted.items():
        by_split[folder.split_of(os.path.dirname(path))].append(record)
    return [Listing(split, _with_ids(found)) for split, found in by_split.items()]


def _image_sets(folder: Folder) -> dict[str, list[str]]:
    """The split lists of each folder that has ImageSets: a VOCdevkit has one such folder per year."""
    files = folder.with_suffix(".txt")
    beside = os.path.join(os.path.dirname(folder.root), "ImageSets")
    if folder.is_whole and os.path.basename(folder.root).lower() == "annotations" and os.path.isdir(beside):
        files = [path for path in walk(beside) if suffix(path) == ".txt"]
    kits = defaultdict(list)
    for path in files:
        match = re.fullmatch(r"(.*)[/\\]ImageSets(?:[/\\]Main)?[/\\]([^/\\]+)\.txt", path, re.IGNORECASE)
        if match and match[2].lower() in SPLIT_ALIASES:  # not the lists per class, such as cat_train.txt
            kits[match[1]].append(path)
    return kits


def _name_in(path: str, kit: str) -> str:
    """Annotations/day/1.xml is listed as day/1."""
    return os.path.splitext(path[len(kit) + 1 :])[0].replace(os.sep, "/").partition("/")[2]


def _listed(path: str, by_name: dict[str, Record], folder: Folder) -> list[Record]:
    names = [line.strip('"').replace("\\", "/") for line in read_lines(path, MAX_LIST_BYTES) if line]
    records, bare = [], []
    for name in dict.fromkeys(names):
        short = without_image_suffix(name).removesuffix(".xml")
        if record := by_name.get(name) or by_name.get(short) or by_name.get(short.rpartition("/")[2]):
            records.append(record)
        else:
            bare.append(name)
    if bare and not records and SPLIT_ALIASES[stem(path).lower()] == "test":
        folder.notes.append(f"{path} is skipped: none of its images has labels")
        return []
    for name in bare:  # CVAT writes no XML for an image without objects
        file = folder.find_image(name, path)
        if file is None:
            raise DataError(f"{path} lists {quoted(name)}, which has neither a label file nor an image")
        records.append(Record(name, file, True, file, None, []))
    if bare:
        folder.notes.append(f"{len(bare)} images in {path} have no label file and count as empty, such as {bare[0]}")
    return records


def _with_ids(records: list[Record]) -> list[Record]:
    unique = list({record.source: record for record in records}.values())
    return [record._replace(id=name) for record, name in zip(unique, distinct_names([one.source for one in unique]))]


def _record(path: str, folder: Folder) -> Record | None:
    root = read_xml(path)
    if root.tag.lower() != "annotation":
        if folder.is_whole and root.find("object") is None:
            folder.notes.append(f"{path} is skipped: it is not Pascal VOC XML")
            return None
        raise DataError(f"{path} is not Pascal VOC XML: its root is <{root.tag}>, not <annotation>")
    written = _text(root, "filename") or stem(path) + ".jpg"
    # The label file's own name comes first: <filename> goes stale when both files are renamed.
    own = written if stem(written) == stem(path) else stem(path)
    file = folder.find_image(own, path) or folder.find_image(written, path)
    expected = file or os.path.join(os.path.dirname(path), written)
    try:
        size = stated_size(_text(root, "size/height"), _text(root, "size/width"))
        boxes = [_box(element) for element in root.findall("object")]
    except ValueError as error:
        raise DataError(f"{path}: {error} (image {expected})") from None
    return Record(stem(path), expected, file is not None, path, size, boxes)


def _box(element: Element) -> Box:
    name = _text(element, "name")
    if name is None:
        raise ValueError("an <object> has no <name>")
    bndbox = element.find("bndbox")
    if bndbox is None:
        raise ValueError(f"the <object> {quoted(name)} has no <bndbox>")
    corners = [number(_text(bndbox, tag), f"<{tag}>") for tag in ("xmin", "ymin", "xmax", "ymax")]
    # Two corners are one box in either order, and some tools write them as they were dragged.
    return Box(*bounds(corners), name, difficult=flag(_text(element, "difficult"), "<difficult>"))


def _text(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None
