"""COCO JSON, as COCO, CVAT, Roboflow and Label Studio write it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from tridet.data.errors import DataError, quoted
from tridet.data.folders import Folder, split_in, stem
from tridet.data.formats.parsing import bounds, distinct_classes, flag, number, numbers, read_json, stated_size
from tridet.data.records import Box, Listing, Record
from tridet.data.split import Id, id_key

# What COCO ships beside its instances_*.json.
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


def read_coco(folder: Folder) -> list[Listing]:
    """Every COCO file in the folder. Other JSON is passed over, unless it is the file that the user named."""
    listings, broken = [], []
    for path in folder.with_suffix(".json"):
        if folder.is_whole and os.path.basename(path).startswith(_OTHER_TASKS):
            continue
        try:
            content = read_json(path, _without_masks)
        except DataError as error:
            broken.append(error)
            continue
        if isinstance(content, dict) and ("images" in content or {"annotations", "categories"} <= content.keys()):
            listings.append(_listing(content, path, folder))
        elif not folder.is_whole:
            raise DataError(f"{path} is not COCO JSON: an object with 'images', 'annotations' and 'categories'")
    if broken and (listings or not folder.with_suffix(".xml")):  # it may be a split that was cut short
        raise broken[0]
    _unlink_namesakes(listings, folder)
    return listings


def checked_id(value: Any, what: str) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(
            f"{what} is missing" if value is None else f"{what} is {quoted(value)}, not an integer or text"
        )
    return value


def checked_bbox(value: Any) -> tuple[float, float, float, float]:
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError(f"'bbox' is {quoted(value)}, not [x, y, width, height]")
    x, y, width, height = numbers(value, "a value in 'bbox'")
    return x, y, width, height


def for_each(entries: Any, name: str, path: str, read: Callable[[dict[str, Any]], None]) -> None:
    """Call `read` on each object of a JSON list, and add the place to its errors."""
    if not isinstance(entries, list):
        raise DataError(f"{path}: {name} must be a list, but is {'missing' if entries is None else quoted(entries)}")
    for position, entry in enumerate(entries):
        try:
            if not isinstance(entry, dict):
                raise ValueError(f"{quoted(entry)} is not an object")
            read(entry)
        except ValueError as error:
            raise DataError(f"{path}: {name}[{position}]: {error}") from None


def _unlink_namesakes(listings: list[Listing], folder: Folder) -> None:
    """Where val/1.jpg is missing, the search for it may have found the training split's train/1.jpg."""
    if len(listings) < 2:
        return
    at_home = [
        {
            one.file
            for one in listing.records
            if one.found and folder.split_of(os.path.dirname(one.file)) == listing.split
        }
        for listing in listings
    ]
    for listing, own in zip(listings, at_home):
        if own and listing.split in ("train", "val", "test"):
            taken = set().union(*(files for other, files in zip(listings, at_home) if other.split != listing.split))
            home = os.path.dirname(min(own))
            listing.records = [
                one._replace(file=os.path.join(home, os.path.basename(one.file)), found=False)
                if one.file in taken
                else one
                for one in listing.records
            ]


def _without_masks(entry: dict[str, Any]) -> dict[str, Any]:
    """Polygons are most of a COCO file. Letting go of each as it is parsed keeps them out of memory."""
    polygons = entry.pop("segmentation", None)
    if polygons and not entry.get("bbox") and isinstance(polygons, list):
        entry["polygons"] = polygons
    return entry


def _listing(content: dict[str, Any], path: str, folder: Folder) -> Listing:
    split = split_in(stem(path)) or folder.split_of(os.path.dirname(path))
    records: dict[str, Record] = {}
    categories: dict[str, dict[str, Any]] = {}
    written: dict[str, str] = {}  # what each image that was found is called

    def read_category(entry: dict[str, Any]) -> None:
        category_id = checked_id(entry.get("id"), "'id'")
        name = str(checked_id(entry.get("name", category_id), "'name'")).strip()
        if categories.setdefault(id_key(category_id), {**entry, "id": category_id, "name": name})["name"] != name:
            raise ValueError(f"the category id {quoted(category_id)} is used twice")

    def read_image(entry: dict[str, Any]) -> None:
        image_id = checked_id(entry.get("id"), "'id'")
        if id_key(image_id) in records:
            raise ValueError(f"the image id {quoted(image_id)} is used twice")
        name = str(entry.get("file_name") or entry.get("coco_url") or image_id)
        file = folder.find_image(name, path, split)
        if file is None and ("%" in name or "?d=" in name):  # Label Studio writes the address that it served
            file = folder.find_image(unquote(name.rpartition("?d=")[2]), path, split)
        if file is not None and (other := written.setdefault(file, name)) != name:
            raise ValueError(f"the only image found for both {other} and {name} is {file}: one of them is missing")
        size = stated_size(entry.get("height"), entry.get("width"))
        expected = file or os.path.join(os.path.dirname(path), name)
        records[id_key(image_id)] = Record(image_id, expected, file is not None, path, size, [])

    def read_annotation(entry: dict[str, Any]) -> None:
        record = records.get(id_key(entry.get("image_id")))
        if record is None:
            raise ValueError(f"'image_id' is {quoted(entry.get('image_id'))}, which is not in 'images'")
        try:
            record.boxes.append(_box(entry, names))
        except ValueError as error:
            raise ValueError(f"{error} (image {record.file})") from None

    annotations = content.get("annotations", [])
    for_each(content.get("categories", []), "categories", path, read_category)
    for_each(content.get("images"), "images", path, read_image)
    names = _class_names(categories, annotations, path)
    for_each(annotations, "annotations", path, read_annotation)
    if "annotations" not in content and records:
        folder.notes.append(f"{path} has no 'annotations', so its images count as holding no objects")
    return Listing(split, list(records.values()), {name: categories[key]["id"] for key, name in names.items()})


def _class_names(categories: dict[str, dict[str, Any]], annotations: Any, path: str) -> dict[str, str]:
    """A distinct name for each category that is a class, in the order of their ids."""
    parents = {str(entry.get("supercategory")) for entry in categories.values()}
    # Roboflow's category 0 is only a heading above the classes, unless an annotation uses it.
    unused = {key for key, one in categories.items() if one.get("supercategory") == "none" and one["name"] in parents}
    if unused:
        for_each(annotations, "annotations", path, lambda entry: unused.discard(id_key(entry.get("category_id"))))
    keys = [key for key in categories if key not in unused and not key.startswith("-")]
    keys.sort(key=lambda key: (0, len(key), key) if key.isdecimal() else (1, 0, key))
    return distinct_classes({key: categories[key]["name"] for key in keys})


def _box(entry: dict[str, Any], names: dict[str, str]) -> Box:
    key = id_key(entry.get("category_id"))
    if key not in names:
        fault = "is negative" if key.startswith("-") else "is not in 'categories'"
        raise ValueError(f"'category_id' is {quoted(entry.get('category_id'))}, which {fault}")
    bbox = _bounds(entry["polygons"]) if "polygons" in entry else checked_bbox(entry.get("bbox"))
    area = number(entry.get("area") or 0, "'area'")
    crowd = flag(entry.get("iscrowd"), "'iscrowd'")
    difficult = flag(entry.get("ignore"), "'ignore'") and not crowd
    return Box(*bbox, names[key], area if math.isfinite(area) else 0.0, crowd, difficult)


def _bounds(polygons: Any) -> tuple[float, float, float, float]:
    if not all(isinstance(polygon, list) and len(polygon) >= 2 and len(polygon) % 2 == 0 for polygon in polygons):
        raise ValueError("there is no 'bbox', and 'segmentation' is not a list of polygons")
    return bounds(numbers([value for polygon in polygons for value in polygon], "a value in 'segmentation'"))
