"""What describes a YOLO data set: Ultralytics' data.yaml, darknet's obj.data, and files of class names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from tridet.data.discovery.folders import Folder
from tridet.data.discovery.names import LABEL_FOLDERS, SPLIT_ALIASES, split_named, stem, suffix
from tridet.data.discovery.places import interpretations, slashed
from tridet.data.errors import MAX_CLASSES, DataError, quoted
from tridet.data.parsing import JsonObject, read_lines, read_yaml

_HAS_POLYGONS = {"detect": False, "pose": False, "segment": True, "obb": True}  # by Ultralytics' task


class Manifest(NamedTuple):
    path: str
    splits: dict[str | None, list[str]]  # folders of images, images, and files that list images
    bases: list[str]  # what those are relative to
    names: dict[int, str] | None = None
    class_count: int | None = None
    polygons: bool | None = None  # what long rows hold, if it says


def find_manifest(folder: Folder) -> Manifest | None:
    """The outermost data.yaml or obj.data. A list of images that the user named stands for one."""
    if not folder.is_whole and suffix(path := folder.files[0]) == ".txt":
        return Manifest(path, {split_named(stem(path)): [path]}, [folder.root])
    candidates: dict[tuple[int, bool], dict[str, JsonObject]] = {}  # by depth, and with the usual names first
    for path in folder.with_suffix(".yaml", ".yml", ".data"):
        usual = not folder.is_whole or stem(path) in ("data", "dataset", "obj")
        try:
            settings = _darknet_settings(path) if suffix(path) == ".data" else read_yaml(path)
        except DataError:
            if usual:
                raise
            continue
        settings = settings if isinstance(settings, dict) else {}
        keys = settings.keys()
        if "names" in keys or {"nc", "train"} <= keys or (usual and keys & {"nc", "train", "val", "task"}):
            candidates.setdefault((path.count(os.sep), not usual), {})[path] = settings
        elif not folder.is_whole:
            raise DataError(f"{path} does not describe a YOLO data set: it has neither 'names' nor 'train'")
    if not candidates:
        return None
    outermost = candidates[min(candidates)]
    path, *rivals = sorted(outermost)
    if rivals:
        raise DataError(f"both {path} and {rivals[0]} describe a data set: give the path of one")
    return _parsed(folder, path, outermost[path])


def locate(entry: str, bases: Sequence[str]) -> str | None:
    """The file or folder that a manifest means. Roboflow writes ../train/images for a folder beside its data.yaml."""
    entry = slashed(entry)
    paths = [os.path.join(bases[0], entry.removeprefix("../")), *(path for (path,) in interpretations([entry], bases))]
    return next((os.path.normpath(path) for path in paths if os.path.exists(path)), None)


def is_class_file(path: str) -> bool:
    return os.path.basename(path).lower() in ("classes.txt", "labels.txt") or suffix(path) in (".names", ".labels")


def class_file_names(folder: Folder) -> dict[int, str]:
    """The names in the data set's class files. If the root holds only labels, those beside it count."""
    files = list(filter(is_class_file, folder.files if folder.is_whole else folder.contents(folder.root).files))
    if not files and os.path.basename(folder.root).lower().startswith((*LABEL_FOLDERS, "obj_")):
        files = list(filter(is_class_file, folder.contents(os.path.dirname(folder.root)).files))
    lists = {path: _names_in(folder, path) for path in files}
    longest = max(files, key=lambda path: len(lists[path]), default="")
    for path, names in lists.items():
        if not names.items() <= lists[longest].items():
            raise DataError(f"{path} and {longest} number the classes differently")
    return lists.get(longest, {})


def _darknet_settings(path: str) -> dict[str, str]:
    settings = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in read_lines(path))}
    settings.pop("eval", None)  # which is darknet's choice of metric, not a split
    return settings


def _parsed(folder: Folder, path: str, settings: JsonObject) -> Manifest:
    home = os.path.dirname(path)
    root = locate(settings["path"], [home]) if isinstance(settings.get("path"), str) else None
    bases = list(dict.fromkeys([root or home, home, folder.root]))
    splits: dict[str | None, list[str]] = {}
    for key, value in settings.items():
        if key.lower() in SPLIT_ALIASES and value not in ("", "null", "~", "None", []):
            entries = value if isinstance(value, list) else [value]
            if not all(isinstance(entry, str) for entry in entries):
                raise DataError(f"{path}: {key!r} must be a path or a list of paths")
            splits.setdefault(SPLIT_ALIASES[key.lower()], entries)
    count = str(settings.get("nc", ""))
    if count and not (count.isdecimal() and len(count) < 10 and int(count) <= MAX_CLASSES):
        raise DataError(f"{path}: 'nc' is {quoted(count)}, not a number of classes up to {MAX_CLASSES:,}")
    return Manifest(
        path=path,
        splits=splits,
        bases=bases,
        names=_named_classes(folder, settings["names"], path, bases) if "names" in settings else None,
        class_count=int(count) if count else None,
        polygons=False if "kpt_shape" in settings else _HAS_POLYGONS.get(str(settings.get("task"))),
    )


def _named_classes(
    folder: Folder, names: str | list[object] | JsonObject, path: str, bases: list[str]
) -> dict[int, str]:
    if isinstance(names, str):
        file = locate(names, bases) if names else None
        if file is None:
            raise DataError(f"{path}: 'names' is {quoted(names)}, which is neither a list of classes nor a file")
        return _names_in(folder, file)
    numbered = names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names)}
    if not all(key.isdecimal() and len(key) < 10 and isinstance(name, str) for key, name in numbered.items()):
        raise DataError(f"{path}: 'names' must be a list of class names, or map numbers from 0 to them")
    return {int(key): str(name).strip() for key, name in numbered.items()}


def _names_in(folder: Folder, path: str) -> dict[int, str]:
    """Blank lines are no classes. One between names could also hold a number's place, so it is refused."""
    folder.used.add(path)
    lines = "\n".join(read_lines(path)).strip().splitlines()
    if "" in lines:
        raise DataError(f"{path}: there is a blank line among the class names; remove it, or name that class")
    return dict(enumerate(lines))
