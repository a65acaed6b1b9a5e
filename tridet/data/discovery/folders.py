"""The files of a data set's folder, each folder listed once.

Paths are absolute strings here, because `pathlib` is too slow for some hundred thousand of them.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from tridet.data.discovery.names import folded, is_image, split_named, stem, subset_of, suffix
from tridet.data.errors import DataError
from tridet.runtime.files import RECORD, OutputFolder

_CLUTTER = frozenset({"__MACOSX", "__pycache__", "lost+found", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})
# Of train, eval and predict, whose folder may lie among the images
_PLOT = re.compile(r"(curves|(precision_recall|by_score|confusion_matrix).*)\.png")
_DRAWINGS = re.compile(r"drawn|worst(_.+)?")


def walk(folder: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files below `folder` in a fixed order, but no hidden ones and none of tridet's own drawings or plots.

    Links are followed, but not in circles.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry.path
            continue
        files = list(walk(entry.path, ancestors | {real}))
        if not (_DRAWINGS.fullmatch(entry.name) and any(map(OutputFolder(folder).wrote, files))):
            yield from files


def by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[os.path.dirname(path)].append(path)
    return groups


class Contents:
    """Files and folders by name, in upper or lower case."""

    def __init__(self, files: Iterable[str], folders: Iterable[str] = ()) -> None:
        self.files = list(files)
        self.folders = {folded(os.path.basename(path)): path for path in folders}
        self.by_split: dict[str | None, list[str]] = defaultdict(list)
        for name, path in self.folders.items():
            self.by_split[split_named(name)].append(path)
        self.coco_subsets = {folded(subset_of(path)) for path in self.files if suffix(path) == ".json"}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._images_by_stem: dict[str, list[str]] = defaultdict(list)
        for path in self.files:
            self._by_name[folded(os.path.basename(path))].append(path)
            if is_image(path):
                self._images_by_stem[folded(stem(path))].append(path)
        self._has_twins = any(len(paths) > 1 for paths in self._images_by_stem.values())

    def file(self, name: str) -> str | None:
        paths = self._by_name.get(folded(name), [])
        return _only([path for path in paths if os.path.basename(path) == name] or paths, name)

    def image(self, name: str, other_suffix: bool = False) -> str | None:
        """The image called `name`, which may lack its suffix.

        `other_suffix` lets a.png answer for a.jpg, unless some image here has a twin, which may be its mask.
        """
        if suffix(name) not in (".txt", ".xml", "") and (path := self.file(name)):
            return path
        if paths := self._images_by_stem.get(folded(name)):
            return _only(paths, name)
        if not is_image(name) or self._has_twins or not other_suffix:
            return None
        return _only(self._images_by_stem.get(folded(stem(name)), []), name)


class Folder:
    """The folder that the user named, or that holds the file they named, and what reading it has found so far."""

    def __init__(self, path: str) -> None:
        self.is_whole = os.path.isdir(path)
        self.root = path if self.is_whole else os.path.dirname(path)
        self.files = list(walk(path)) if self.is_whole else [path]
        self.used: set[str] = set()  # the files that were read, or named in a note
        self.renamed: list[str] = []  # images that have another suffix than their labels say
        self.earlier_names: dict[str, str] = {}  # of folders, as their lists of images still call them
        self.notes: list[str] = []
        self.contents = cache(_contents)
        self.below = cache(_below)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [path for path in self.files if path.lower().endswith(suffixes)]

    def parts(self, path: str) -> list[str]:
        """The names that lead from the root to `path`."""
        return [part for part in os.path.relpath(path, self.root).split(os.sep) if part not in (".", "..")]


def _only(paths: list[str], name: str) -> str | None:
    if len(paths) > 1:
        raise DataError(f"{name} could be {paths[0]} or {paths[1]}: move or rename one of them")
    return paths[0] if paths else None


def _contents(folder: str) -> Contents:
    """What is directly in a folder that may not exist, or may not be the user's to read."""
    entries = []
    with suppress(DataError, ValueError):
        entries = _entries(folder)
    return Contents(
        files=[entry.path for entry in entries if not entry.is_dir()],
        folders=[entry.path for entry in entries if entry.is_dir()],
    )


def _below(folder: str, split: str | None) -> Contents:
    """The images at any depth of a folder, but not those that lie in the folder of another split."""

    def belongs(path: str) -> bool:
        named = map(split_named, path[len(folder) :].split(os.sep)[:-1])
        return split is None or next(filter(None, named), split) in (split, "trainval")

    with suppress(DataError):
        return Contents(path for path in walk(folder) if is_image(path) and belongs(path))
    return Contents([])


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise DataError(f"cannot read the folder {folder}: {error.strerror}") from error
    visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in _CLUTTER]
    if any(entry.name in ("run.json", RECORD) for entry in entries):
        visible = [entry for entry in visible if not _PLOT.fullmatch(entry.name)]
    return sorted(visible, key=lambda entry: entry.name)
