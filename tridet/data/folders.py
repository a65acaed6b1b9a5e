"""What a data set's folders say: which files there are, which split each is in, and which image a label means.

Paths are absolute strings here, because `pathlib` is too slow for some hundred thousand of them.
"""

from __future__ import annotations

import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import takewhile

from tridet.data.errors import DataError
from tridet.data.images import IMAGE_SUFFIXES

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "minival", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
_IMAGE_FOLDER = re.compile(
    r"(jpe?g|png|raw|all|train|val|valid|test)?[ _-]?(images?|imgs?|jpe?gs?|pngs?|photos?|pics?|pictures?|frames?|data)"
    r"[ _-]?(train|val|valid|test)?\d*",
    re.IGNORECASE,
)
_CLUTTER = frozenset({"__MACOSX", "__pycache__", "lost+found", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
_LABEL_FOLDER = re.compile(r"label|annotation|xml|json|yolo|voc|coco", re.IGNORECASE)


@lru_cache(maxsize=4096)
def split_in(name: str) -> str | None:
    """The split that one file or folder name speaks of: `instances_val2017`, `obj_Train_data`, `valid`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = [SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES]
    if "train" in splits and "val" in splits:
        return "trainval"
    return splits[0] if splits else None


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def without_image_suffix(name: str) -> str:
    return os.path.splitext(name)[0] if suffix(name) in IMAGE_SUFFIXES else name


def walk(folder: str, recurse: bool = True) -> Iterator[str]:
    """The files below `folder`, in a fixed order, without hidden ones. Links are followed, but not in circles."""

    def visit(current: str, ancestors: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(current)
        if real in ancestors:
            return
        for entry in _entries(current):
            if not entry.is_dir():
                yield entry.path
            elif recurse:
                yield from visit(entry.path, ancestors | {real})

    return visit(folder, frozenset())


def images_below(folder: str, recurse: bool = True) -> list[str]:
    return [path for path in walk(folder, recurse) if suffix(path) in IMAGE_SUFFIXES]


def locate(written: str, bases: Sequence[str]) -> str | None:
    """The file or folder meant by a path that may come from another machine: its longest tail that exists."""
    written = written.replace("\\", "/")
    parts = [part for part in written.split("/") if part]
    tails = [written, *("/".join(parts[first:]) for first in range(1, len(parts)))]
    for tail in tails:
        for base in bases:
            if os.path.exists(path := os.path.join(base, tail)):
                return os.path.normpath(path)
    return None


def distinct_names(paths: Sequence[str]) -> list[str]:
    """The shortest of three namings that tells the files apart: stem, path without suffix, whole path."""
    names = [stem(path) for path in paths]
    if len(set(names)) == len(set(paths)):
        return names
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    relative = [os.path.relpath(path, common).replace(os.sep, "/") for path in paths]
    names = [os.path.splitext(path)[0] for path in relative]
    return names if len(set(names)) == len(set(paths)) else relative


class Folder:
    """The folder that the user named, or that holds the file they named, and the images in and beside it."""

    def __init__(self, path: str) -> None:
        self.is_whole = os.path.isdir(path)
        self.root = path if self.is_whole else os.path.dirname(path)
        self.files = list(walk(path)) if self.is_whole else [path]
        self.notes: list[str] = []
        self.split_of = cache(self._split_of)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [path for path in self.files if path.lower().endswith(suffixes)]

    def _split_of(self, folder: str) -> str | None:
        """The split named by the innermost folder below the root that names one, or by the root's whole name."""
        inside = folder.startswith(self.root + os.sep) or folder == self.root
        names = folder[len(os.path.commonpath([self.root, folder])) :].split(os.sep)
        own = SPLIT_ALIASES.get(os.path.basename(self.root).lower()) if inside else None
        return next(filter(None, map(split_in, reversed(names))), own)

    def find_image(self, name: str, label_file: str, split: str | None = None) -> str | None:
        """The image that `label_file` calls `name`, which may lack a suffix or begin with folders that are gone."""
        name = name.replace("\\", "/")
        label_folder = os.path.dirname(label_file)
        if "/" in name:
            for base in (label_folder, self.root, os.path.dirname(label_folder)):
                if os.path.isfile(path := os.path.join(base, name)):
                    return os.path.normpath(path)
        key = _key(without_image_suffix(name.rpartition("/")[2]))
        claimed = SPLIT_ALIASES.get(os.path.basename(os.path.dirname(name)).lower()) or self.split_of(label_folder)
        candidates = [path for path in self._images.get(key, ()) if not self._in_another_split(path, claimed)]
        if candidates:
            return candidates[0] if len(candidates) == 1 else self._nearest(candidates, name, label_file, split)
        beside = os.path.join(label_folder, name)  # with a suffix that is not a known image's
        return beside if suffix(name) and beside != label_file and os.path.isfile(beside) else None

    @cached_property
    def _images(self) -> dict[str, list[str]]:
        """By stem. Outside a folder that the user named, only likely places are searched: it may be their home."""
        if self.is_whole:
            images = [path for path in self.files if suffix(path) in IMAGE_SUFFIXES]
        else:
            images = _likely_images(self.root)
        parent = os.path.dirname(self.root)
        if not images or os.path.basename(self.root).lower() in ("annotations", "labels"):
            images += _likely_images(parent)
        if not images and _LABEL_FOLDER.search(os.path.basename(parent)):  # labels/train, beside images/train
            images = _likely_images(os.path.dirname(parent))
        index = defaultdict(list)
        for path in dict.fromkeys(images):
            index[_key(stem(path))].append(path)
        return index

    def _in_another_split(self, image: str, split: str | None) -> bool:
        return len({self.split_of(os.path.dirname(image)), split} - {None, "trainval"}) == 2

    def _nearest(self, candidates: list[str], name: str, label_file: str, split: str | None) -> str:
        written, label_parts = name.split("/"), label_file.split(os.sep)[:-1]

        def closeness(path: str) -> tuple[int, ...]:
            *parts, file = path.split(os.sep)
            return (
                sum(takewhile(bool, map(operator.eq, parts[::-1], written[-2::-1]))),
                split is not None and self.split_of(os.path.dirname(path)) == split,
                file == written[-1],
                parts == label_parts,
                len(set(parts) & set(label_parts)),
                stem(file) == without_image_suffix(written[-1]),
                any(part.lower() in ("images", "jpegimages") for part in parts[-2:]),  # not VOC's masks
                -len(parts),
            )

        best, second = sorted(candidates, key=closeness, reverse=True)[:2]
        if closeness(best) == closeness(second):
            raise DataError(f"{label_file}: the image {name} could be {best} or {second}; remove or rename one")
        return best


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in _CLUTTER]
    except OSError as error:
        raise DataError(f"cannot read the folder {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda entry: entry.name)


def _likely_images(folder: str) -> list[str]:
    """The images in `folder` itself, and below those of its folders that are named for images or for a split."""
    images = []
    with suppress(DataError):  # the user did not name these folders, and may not be allowed to read them
        images += images_below(folder, recurse=False)
        for entry in _entries(folder):
            named = _IMAGE_FOLDER.fullmatch(entry.name) or entry.name.lower().rstrip("0123456789_-") in SPLIT_ALIASES
            if named and entry.is_dir():
                with suppress(DataError):
                    images += images_below(entry.path)
    return images


def _key(name: str) -> str:
    """Equal for names that Windows or macOS take as one."""
    return unicodedata.normalize("NFC", name).casefold()
