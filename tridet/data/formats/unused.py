"""Notes on the files in a data set's folder that were not read, although they look as if they mattered."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tridet.data.discovery.folders import Folder
from tridet.data.discovery.names import IMAGE_FOLDERS, LABEL_FOLDERS, is_image, split_words, stem, suffix
from tridet.data.formats import coco, voc, yolo
from tridet.data.images import UNDECODABLE_SUFFIXES
from tridet.data.parsing import begins_like
from tridet.data.records import Listing, records_of

_LABELS = {
    ".json": coco.LOOKS_LIKE_LABELS + rb'|"(train|val|valid|test)"\s*:\s*\[',
    ".xml": voc.LOOKS_LIKE_LABELS,
    ".txt": yolo.LOOKS_LIKE_LABELS + rb"|(?i:\.(jpe?g|png))\s*(\n|$)",
    ".csv": rb"(?i)x_?min|bbox|\.(jpe?g|png)",
    ".yaml": rb"(?m)^(names|train):",
    ".yml": rb"(?m)^(names|train):",
    ".data": rb"(?m)^(names|train)\s*=",
}
_NAMED_FOLDERS = 10


def unused_files(folder: Folder, listings: Iterable[Listing]) -> Iterator[str]:
    records = records_of(listings)
    used = folder.used | {record.file for record in records}
    unused = [path for path in [*folder.files, *_lists_nearby(folder)] if path not in used]
    if missing := sorted({record.file for record in records if not record.exists}):
        yield f"{len(missing)} images are missing, such as {missing[0]}"
    if folder.renamed:
        yield f"{len(folder.renamed)} images have another suffix than their labels say, such as {folder.renamed[0]}"
    if images := list(filter(is_image, unused)):
        yield f"{len(images)} images are not in the labels and are unused, such as {images[0]}"
    if missing and images and not any(record.exists for record in records):
        yield "if those are the missing images, rename their folder to 'images', or link it there"
    yield from undecodable_photos(unused)
    groups = defaultdict(list)
    for path in filter(_may_matter, unused):
        groups[os.path.dirname(path), suffix(path)].append(path)
    for paths in list(groups.values())[:_NAMED_FOLDERS]:
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        yield f"not read, though they look like labels or a split list: {', '.join(paths[:3])}{more}"
    if len(groups) > _NAMED_FOLDERS:
        yield f"nor were such files in {len(groups) - _NAMED_FOLDERS} more places"


def undecodable_photos(paths: Iterable[str]) -> Iterator[str]:
    if photos := [path for path in paths if suffix(path) in UNDECODABLE_SUFFIXES]:
        yield f"{len(photos)} photos cannot be decoded and are skipped, such as {photos[0]}: convert them to JPEG"


def _lists_nearby(folder: Folder) -> list[str]:
    """The split lists beside the one file, or beside the folder of images or labels, that the user named."""
    files = [] if folder.is_whole else folder.contents(folder.root).files
    if os.path.basename(folder.root).lower() in IMAGE_FOLDERS + LABEL_FOLDERS:
        files = files + folder.contents(os.path.dirname(folder.root)).files
    return list(filter(_is_named_like_a_list, files))


def _is_named_like_a_list(path: str) -> bool:
    return suffix(path) in (".txt", ".csv", ".lst") and any(split_words(stem(path)))


def _may_matter(path: str) -> bool:
    if _is_named_like_a_list(path) or (suffix(path) == ".txt" and "imagesets" in path.lower().split(os.sep)):
        return True
    return suffix(path) in _LABELS and begins_like(path, _LABELS[suffix(path)])
