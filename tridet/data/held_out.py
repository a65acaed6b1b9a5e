"""Holding images out of the training split, and finding them again from a checkpoint's record."""

from __future__ import annotations

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from tridet.data.errors import DataError
from tridet.data.identity import identities, signature, with_beginnings
from tridet.data.split import Id, Split, id_key

# For each image its id, its file's name and its signature. Version 0.1.0 wrote no signature.
HeldOut = Sequence[Sequence[str]]


def draw(
    split: Split, seed: int, fraction: float, notes: list[str], kept: Collection[int] = (), barred: Collection[int] = ()
) -> list[int]:
    """The images to hold out: the `kept` ones, and more up to `fraction`, but none that is `barred`.

    Images with and without objects are drawn apart, so that both sides have something to find. The last training image
    of a class is never drawn.
    """
    photos = _photos(split, notes)
    kept, barred = set(kept), set(barred)
    names = sorted(photos, key=lambda name: hashlib.sha256(f"{seed} {name!a}".encode()).digest())
    order = sorted((photos[name] for name in names), key=kept.isdisjoint)
    counts = split.object_counts()
    with_objects = [photo for photo in order if counts[photo].any()]
    without = [photo for photo in order if not counts[photo].any()]
    if fraction and not barred and len(with_objects) < 2:
        raise DataError("there is no validation split, and holding one out needs two different images with boxes")
    training_boxes = Counter(split.labels[split.is_object()].tolist())  # of each class
    drawn: list[int] = []
    for group, least in ((with_objects, 1 if fraction else 0), (without, 0)):
        wanted = max(least, round(fraction * len(group)))
        for photo in group:
            if wanted <= 0 and kept.isdisjoint(photo):
                break
            boxes = Counter(np.concatenate([split.objects(index)[1] for index in photo]).tolist())
            if barred.isdisjoint(photo) and all(count < training_boxes[label] for label, count in boxes.items()):
                training_boxes.subtract(boxes)
                drawn += photo
                wanted -= 1
    return sorted(drawn)


def draw_one(split: Split, trained_elsewhere: Collection[int]) -> list[int]:
    """One image and its copies, with objects if possible, for a split that is too small for `draw`.

    It is the last one of no class but those in `trained_elsewhere`. If there is no such image, none is drawn.
    """
    counts = split.object_counts()
    boxes = Counter(split.labels[split.is_object()].tolist())
    for photo in sorted(_photos(split, []).values(), key=lambda photo: not counts[photo].any()):
        taken = Counter(np.concatenate([split.objects(index)[1] for index in photo]).tolist())
        if all(label in trained_elsewhere or count < boxes[label] for label, count in taken.items()):
            return sorted(photo)
    return []


def _photos(split: Split, notes: list[str]) -> dict[Id, list[int]]:
    """The images that must stay on one side: copies of one file, and Roboflow's augmentations of one photo."""
    files = list(split.files)
    photos: dict[Id, list[int]] = defaultdict(list)
    for index, file in enumerate(files):
        name, is_augmented, _ = os.path.basename(file).partition(".rf.")
        photos[name if is_augmented else split.ids[index]].append(index)
    contents = identities(files)
    photo_of: dict[Hashable, Id] = {}
    for photo in list(photos):
        earlier = {photo_of[contents[index]] for index in photos[photo] if contents[index] in photo_of}
        first, *others = [*sorted(earlier, key=str), photo]
        moved = [index for other in others for index in photos.pop(other)]
        photos[first] += moved
        photo_of |= {contents[index]: first for index in moved or photos[first]}
    uses = Counter(contents)
    if copies := [file for file, content in zip(files, contents) if uses[content] > 1]:
        notes.append(
            f"{len(copies)} images have copies, such as {copies[0]}; no copy of a held-out image is trained on"
        )
    return photos


def record_of(split: Split) -> HeldOut:
    return [[*_label(split, index), *(signature(file) or ())] for index, file in enumerate(split.files)]


def recorded_images(split: Split, record: HeldOut) -> tuple[list[int], list[int]]:
    """The images of `split` that are in the record, and any further copies of them."""
    if not record:
        return [], []
    if not all(len(entry) > 2 for entry in record):
        return _by_names(split, record), []
    wanted = Counter(tuple(entry[2:]) for entry in record)
    known = with_beginnings(wanted)
    indices: list[int] = []
    copies: list[int] = []
    for index, file in enumerate(split.files):
        if (content := signature(file, known)) is not None:
            (indices if wanted[content] > 0 else copies).append(index)
            wanted[content] -= 1
    return indices, copies


def find_held_out(split: Split, record: HeldOut) -> Split | None:
    """The images of `split` that a run held out, or None if it has none of them."""
    indices, _ = recorded_images(split, record)
    return split.subset(indices, "held-out") if indices else None


def _label(split: Split, index: int) -> tuple[str, str]:
    return id_key(split.image_id(index)), os.path.basename(split.files[index])


def _by_names(split: Split, record: HeldOut) -> list[int]:
    """Names alone decide where the data was renumbered, if no two are alike. Under half of them is other data."""
    labels = [_label(split, index) for index in range(len(split))]
    wanted = {(entry[0], entry[1]) for entry in record}
    indices = [index for index, label in enumerate(labels) if label in wanted]
    if len(indices) < len(wanted) and len({name for _, name in labels}) == len(labels):
        names = {name for _, name in wanted}
        indices = [index for index, (_, name) in enumerate(labels) if name in names]
    return indices if 2 * len(indices) >= len(wanted) else []
