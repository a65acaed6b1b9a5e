"""Pascal VOC XML, one file per image, as VOC, LabelImg, CVAT, Roboflow and Label Studio write it."""

from __future__ import annotations

import posixpath
from xml.etree.ElementTree import Element

from tridet.data.discovery.folders import Folder, by_folder
from tridet.data.discovery.names import stem, suffix
from tridet.data.discovery.places import images_of_labels, slashed
from tridet.data.errors import DataError, quoted
from tridet.data.parsing import bounds, flag, number, read_xml, rotated, stated_size
from tridet.data.records import Box, Listing, Record

LOOKS_LIKE_LABELS = rb"(?i)<(annotation|object|image)"


def read_voc(folder: Folder) -> list[Listing]:
    """A listing for each folder of XML files."""
    records = {path: record for path in folder.with_suffix(".xml") if (record := _record(path, folder))}
    folder.used |= records.keys()
    images = images_of_labels(folder, {path: _image_names(record) for path, record in records.items()})
    return [
        Listing(home, home, [records[path]._replace(**images[path]._asdict()) for path in paths])
        for home, paths in by_folder(records).items()
    ]


def _image_names(record: Record) -> tuple[str, str]:
    """The label file's own name comes first: <filename> goes stale when both files are renamed."""
    written = posixpath.basename(slashed(record.file))
    if stem(written) == stem(record.source) and suffix(written) != ".xml":
        return record.file, written
    return stem(record.source), record.file


def _record(path: str, folder: Folder) -> Record | None:
    root = read_xml(path)
    if root.tag.lower() != "annotation":
        if folder.is_whole and root.find("object") is None:
            return None
        raise DataError(f"{path} is not Pascal VOC XML: its root is <{root.tag}>, not <annotation>")
    written = _text(root, "filename") or stem(path)
    try:
        size = stated_size(_text(root, "size/height"), _text(root, "size/width"))
        boxes = [_box(element) for element in root.findall("object")]
    except ValueError as error:
        raise DataError(f"{path}: {error} (image {written})") from None
    return Record(path, written, False, path, size, boxes)


def _box(element: Element) -> Box:
    name = _text(element, "name")
    if name is None:
        raise ValueError("an <object> has no <name>")
    bndbox = element.find("bndbox")
    outline = element.find("robndbox") is not None or element.find("polygon") is not None
    if bndbox is None and outline:
        raise ValueError(f"the <object> {quoted(name)} is a polygon or a rotated box, and has no upright <bndbox>")
    if bndbox is None:
        raise ValueError(f"the <object> {quoted(name)} has no <bndbox>")
    corners = [number(_text(bndbox, tag), f"<{tag}>") for tag in ("xmin", "ymin", "xmax", "ymax")]
    # Two corners are one box in either order, and some tools write them as they were dragged.
    box = rotated(bounds(corners), _text(element, "attributes/attribute[name='rotation']/value"))
    difficult = flag(_text(element, "difficult"), "<difficult>")
    return Box(*box, name, difficult=difficult, is_bounds=outline or box != bounds(corners))


def _text(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None
