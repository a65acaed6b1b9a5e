"""Where the images of some labels may be. docs/data.md lists these places, and no other is looked at.

All the images of one COCO file, or of one folder of label files, come from one place: the first that holds any of
them. The rest are missing, so a mask, a thumbnail or a namesake in a later place never stands in for one.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tridet.data.discovery.folders import Folder, by_folder
from tridet.data.discovery.names import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    folded,
    is_image,
    shared_beginning,
    split_named,
    subset_of,
    suffix,
)
from tridet.data.errors import DataError

_LABEL_WORD = re.compile("labels?|annotations?", re.IGNORECASE)


class Places(NamedTuple):
    folders: list[str]  # in which an image is at the path that its label gives
    trees: Sequence[str] = ()  # below which it may be at any depth, if its label gives no path and its name is unique
    split: str | None = None  # of the labels


class ImageFile(NamedTuple):
    file: str  # where it is, or should be
    exists: bool


def places_for_coco(folder: Folder, path: str, split: str | None) -> Places:
    """Those of the file's folder, but first their subfolders that are named like the file or for its `split`."""

    def subfolders_first(places: list[str]) -> list[str]:
        contents = [folder.contents(place) for place in places]
        named = [inside.folders[subset] for inside in contents if subset in inside.folders]
        of_split = [inside.by_split[split][0] for inside in contents if split and len(inside.by_split[split]) == 1]
        return named + of_split + places

    home = os.path.dirname(path)
    subset = folded(subset_of(path))
    places = places_for(folder, home, subfolders_first)
    # images/cam_a is not searched for cam_b.json's images if there is a cam_a.json.
    subsets = folder.contents(home).coco_subsets
    trees = [tree for tree in places.trees if folder.contents(tree).folders.keys().isdisjoint(subsets)]
    return Places(places.folders, trees, split or places.split)


def places_for(folder: Folder, home: str, expand: Callable[[list[str]], list[str]] = list) -> Places:
    """The places for the labels in `home`: the usual ones and then the others, each kind as `expand` gives them."""

    def image_folders(parent: str) -> list[str]:
        inside = folder.contents(parent).folders
        return [inside[name] for name in IMAGE_FOLDERS if name in inside]

    mirrors: list[str] = []  # images/day for labels/day
    parents: list[str] = []  # day for labels/day
    siblings: list[str] = []  # images/day for mine/day; train_images or train for train_labels
    flat: list[str] = []  # images for labels/day; and the folder above
    split = None
    for parent, name, rest in _steps_up(folder, home):
        if split_named(name):
            split = split_named(name)
            twins = _LABEL_WORD.sub("images", name), _LABEL_WORD.sub("", name).strip(" _.-")
            siblings += [os.path.join(parent, twin, *rest) for twin in twins if twin != name]
            continue
        holds_labels = name.lower() in LABEL_FOLDERS
        for images in image_folders(parent):
            if os.path.isdir(mirror := os.path.join(images, *rest)):
                (mirrors if holds_labels else siblings).append(mirror)
            else:
                flat.append(images)
        if holds_labels:
            parents.append(os.path.join(parent, *rest))
        elif not rest:
            flat.append(parent)
    inner = image_folders(home)
    folders = expand([*mirrors, home, *inner, *parents]) + expand(siblings + flat)
    return Places(list(dict.fromkeys(folders)), trees=mirrors + inner, split=split)


def locate_images(folder: Folder, names: Sequence[str], places: Places) -> list[ImageFile] | None:
    """Each of the images that some labels name, or None if no place holds any of them."""
    names = [slashed(name) for name in names]

    def look_up(path: str, other_suffix: bool) -> str | None:
        parent, name = os.path.split(path)
        return folder.contents(parent).image(name, other_suffix)

    for other_suffix in (False, True):
        for paths in interpretations(names, places.folders):
            if any(look_up(path, other_suffix) for path in paths):
                return _images(folder, paths, [look_up(path, other_suffix=True) for path in paths])
    for tree in () if any("/" in name for name in names) else places.trees:
        files = [folder.below(tree, places.split).image(name) for name in names]
        if any(files):
            return _images(folder, [os.path.join(tree, name) for name in names], files)
    return None


def images_of_labels(folder: Folder, names: dict[str, Sequence[str]]) -> dict[str, ImageFile]:
    """The image of each label file. `names` has what each may call its image: every first choice is tried first."""
    images: dict[str, ImageFile] = {}
    for home, labels in by_folder(names).items():
        places = places_for(folder, home)
        choices = list(zip(*(names[label] for label in labels)))
        if any("/" in slashed(name) for name in choices[0]):
            places = places._replace(trees=())
        located = next(filter(None, (locate_images(folder, choice, places) for choice in choices)), None)
        images |= zip(labels, located or missing_images(choices[0], places))
    label_of: dict[str, str] = {}
    for label, image in images.items():
        if image.exists and label_of.setdefault(image.file, label) != label:
            raise DataError(f"both {label_of[image.file]} and {label} label the image {image.file}")
    return images


def missing_images(names: Sequence[str], places: Places) -> list[ImageFile]:
    return [_missing(os.path.normpath(os.path.join(places.folders[0], slashed(name)))) for name in names]


def slashed(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def interpretations(names: Sequence[str], bases: Sequence[str]) -> Iterator[list[str]]:
    """The paths that `names` may stand for: as written in each base, then without the folders that they all begin with.

    Those folders may be another machine's. But val/a.jpg is never some other a.jpg, and neither is cam_b/a.jpg.
    """
    shared = shared_beginning(name.split("/")[:-1] for name in names)
    required = [part for part in shared[-2:] if split_named(part)]
    is_relative = bool(shared) and not re.fullmatch(r"|\.\.|\w+:", shared[0])
    if is_relative and shared[-1].lower() not in IMAGE_FOLDERS and names[0].count("/") == len(shared):
        required.append(shared[-1])
    for dropped in range(len(shared) + 1):
        for base in bases:
            if set(required) <= {*base.split(os.sep)[-2:], *shared[dropped:]}:
                yield [os.path.normpath(os.path.join(base, name.split("/", dropped)[-1])) for name in names]


def in_renamed_folder(folder: Folder, lines: Sequence[str], home: str) -> list[str]:
    """A list's paths, with `home` in place of the folder that they all begin with, if that can be its earlier name.

    It cannot if it names a split or a folder that is here, or if another list has given `home` another name.
    """
    shared = shared_beginning(slashed(line).split("/")[:-1] for line in lines)
    if not shared or split_named(shared[0]) or any(shared[0] in folder.parts(path) for path in by_folder(folder.files)):
        return []
    if folder.earlier_names.setdefault(home, shared[0]) != shared[0]:
        return []
    return [slashed(os.path.join(home, slashed(line).partition("/")[2])) for line in lines]


def _steps_up(folder: Folder, home: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each folder from `home` up to the root, as its parent, its name, and the names from it down to `home`.

    The root's parent counts too if the root is only a split, as labels/train is.
    """
    top = os.path.dirname(folder.root) if split_named(os.path.basename(folder.root)) else folder.root
    rest: list[str] = []
    parent, name = os.path.split(home)
    while name and len(os.path.join(parent, name)) >= len(top):
        yield parent, name, rest
        rest = [name, *rest]
        parent, name = os.path.split(parent)


def _missing(path: str) -> ImageFile:
    return ImageFile(path if is_image(path) else path + ".jpg", exists=False)


def _images(folder: Folder, paths: Sequence[str], files: Sequence[str | None]) -> list[ImageFile]:
    """If the labels name both a.jpg and a.png, or a.jpg and A.jpg, neither answers for the other."""
    claims = Counter(dict(zip(paths, files)).values())
    images = []
    for path, file in zip(paths, files):
        if file is None or (claims[file] > 1 and is_image(path) and os.path.basename(file) != os.path.basename(path)):
            images.append(_missing(path))
            continue
        if is_image(path) and suffix(file) != suffix(path):
            folder.renamed.append(f"{file} for {os.path.basename(path)}")
        images.append(ImageFile(file, exists=True))
    return images
