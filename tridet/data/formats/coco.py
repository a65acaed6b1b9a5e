"""COCO JSON, as COCO, CVAT, Roboflow and Label Studio write it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from urllib.parse import unquote

from tridet.data import parsing
from tridet.data.discovery.folders import Folder
from tridet.data.discovery.names import split_named, stem, subset_of
from tridet.data.discovery.places import locate_images, missing_images, places_for_coco
from tridet.data.errors import DataError, quoted
from tridet.data.parsing import JsonObject, bounds, distinct_classes, flag, number, numbers, read_json, stated_size
from tridet.data.records import Box, Listing, Record
from tridet.data.split import Id, id_key

LOOKS_LIKE_LABELS = rb'"(images|annotations|categories|shapes|licenses)"\s*:\s*\[|"(info|regions)"\s*:'
_OTHER_TASKS = ("captions_", "image_info_", "stuff_", "panoptic_")  # which COCO ships beside its instances_*.json
_KEYPOINTS = "person_keypoints_"
# An address that it served, or an upload with its project's number, which the exported folders leave out.
_LABEL_STUDIO_PATH = re.compile(r"\?d=|/data/upload/|^images[/\\]\d+[/\\][0-9a-f]{8}-")


def read_coco(folder: Folder) -> list[Listing]:
    """Every COCO file in the folder. Those of keypoints repeat the persons' boxes, so they count only if alone."""
    if not folder.is_whole:
        return _read_files(folder, folder.with_suffix(".json"))
    paths = [path for path in folder.with_suffix(".json") if not stem(path).startswith(_OTHER_TASKS)]
    instances = [path for path in paths if not stem(path).startswith(_KEYPOINTS)]
    keypoints = [path for path in paths if stem(path).startswith(_KEYPOINTS)]
    return _read_files(folder, instances) or _read_files(folder, keypoints)


def _read_files(folder: Folder, paths: list[str]) -> list[Listing]:
    listings = []
    for path in paths:
        try:
            content = read_json(path, _without_masks)
        except DataError as error:
            if not folder.is_whole or parsing.begins_like(path, LOOKS_LIKE_LABELS):  # a split that was cut short
                raise
            folder.notes.append(f"skipped a file: {error}")
            continue
        content = content if isinstance(content, dict) else {}
        if {"annotations", "categories"} <= content.keys() or isinstance(content.get("images"), list):
            listings.append(_listing(content, path, folder))
            folder.used.add(path)
        elif not folder.is_whole:
            raise DataError(f"{path} is not COCO JSON: an object with 'images', 'annotations' and 'categories'")
    return listings


def checked_id(value: object, what: str) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(
            f"{what} is missing" if value is None else f"{what} is {quoted(value)}, not an integer or text"
        )
    return value


def checked_bbox(value: object) -> tuple[float, float, float, float]:
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError(f"'bbox' is {quoted(value)}, not [x, y, width, height]")
    x, y, width, height = numbers(value, "a value in 'bbox'")
    return x, y, width, height


def for_each(entries: object, name: str, path: str, read: Callable[[JsonObject], None]) -> None:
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


def _without_masks(entry: JsonObject) -> JsonObject:
    """Polygons are most of a COCO file. Letting go of each as it is parsed keeps them out of memory."""
    polygons = entry.pop("segmentation", None)
    if polygons and not entry.get("bbox") and isinstance(polygons, list):
        entry["polygons"] = polygons
    return entry


def _listing(content: JsonObject, path: str, folder: Folder) -> Listing:
    subset = subset_of(path)
    split = split_named(subset) or split_named(re.split(r"[ _.-](?=[^\W\d])", subset)[-1])  # as in pets_val.json
    records: dict[str, Record] = {}
    categories: dict[str, JsonObject] = {}

    def read_category(entry: JsonObject) -> None:
        category_id = checked_id(entry.get("id"), "'id'")
        name = str(checked_id(entry.get("name", category_id), "'name'")).strip() or str(category_id)
        if categories.setdefault(id_key(category_id), {**entry, "id": category_id, "name": name})["name"] != name:
            raise ValueError(f"the category id {quoted(category_id)} is used twice")

    def read_image(entry: JsonObject) -> None:
        image_id = checked_id(entry.get("id"), "'id'")
        if id_key(image_id) in records:
            raise ValueError(f"the image id {quoted(image_id)} is used twice")
        name = str(entry.get("file_name") or entry.get("coco_url") or image_id)
        if _LABEL_STUDIO_PATH.search(name):
            name = "/" + unquote(name.rpartition("?d=")[2]).lstrip("/")
        size = stated_size(entry.get("height"), entry.get("width"))
        records[id_key(image_id)] = Record(image_id, name, False, path, size, [])

    def read_annotation(entry: JsonObject) -> None:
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
    places = places_for_coco(folder, path, split)
    written = [record.file for record in records.values()]
    images = locate_images(folder, written, places) or missing_images(written, places)
    return Listing(
        source=path,
        home=os.path.dirname(path),
        records=[record._replace(**image._asdict()) for record, image in zip(records.values(), images)],
        categories={name: categories[key]["id"] for key, name in names.items()},
        split=split,
        name=subset,
        declared=split is not None,
    )


def _class_names(categories: dict[str, JsonObject], annotations: object, path: str) -> dict[str, str]:
    """A distinct name for each category that is a class, in the order of their ids."""
    parents = {str(entry.get("supercategory")) for entry in categories.values()}
    # Roboflow's category 0 is only a heading above the classes, unless an annotation uses it.
    headings = [key for key, category in categories.items() if category.get("supercategory") == "none"]
    unused = {key for key in headings if categories[key]["name"] in parents}
    if unused:
        for_each(annotations, "annotations", path, lambda entry: unused.discard(id_key(entry.get("category_id"))))
    keys = [key for key in categories if key not in unused and not key.startswith("-")]
    keys.sort(key=lambda key: (0, len(key), key) if key.isdecimal() else (1, 0, key))
    return distinct_classes({key: categories[key]["name"] for key in keys})


def _box(entry: JsonObject, names: dict[str, str]) -> Box:
    key = id_key(entry.get("category_id"))
    if key not in names:
        fault = "is negative" if key.startswith("-") else "is not in 'categories'"
        raise ValueError(f"'category_id' is {quoted(entry.get('category_id'))}, which {fault}")
    bbox = written = _bounds(entry["polygons"]) if "polygons" in entry else checked_bbox(entry.get("bbox"))
    if isinstance(attributes := entry.get("attributes"), dict):
        bbox = parsing.rotated(bbox, attributes.get("rotation"))
    area = number(entry.get("area") or 0, "'area'")
    crowd = flag(entry.get("iscrowd"), "'iscrowd'")
    difficult = flag(entry.get("ignore"), "'ignore'") and not crowd
    is_bounds = "polygons" in entry or bbox != written
    return Box(*bbox, names[key], area if math.isfinite(area) else 0.0, crowd, difficult, is_bounds)


def _bounds(polygons: list[list[object]]) -> tuple[float, float, float, float]:
    if not all(isinstance(polygon, list) and len(polygon) >= 2 and len(polygon) % 2 == 0 for polygon in polygons):
        raise ValueError("there is no 'bbox', and 'segmentation' is not a list of polygons")
    return bounds(numbers([value for polygon in polygons for value in polygon], "a value in 'segmentation'"))
