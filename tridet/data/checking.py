"""Checking every image before any work starts, so that one error can name all that are faulty."""

from __future__ import annotations

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tridet.data.errors import DataError, printable
from tridet.data.images import Header, checked_header
from tridet.data.split import Split

_LISTED = 100
_THREADS = 4
_IMAGES_PER_TASK = 64
_passed: weakref.WeakKeyDictionary[Split, list[str]] = weakref.WeakKeyDictionary()  # the notes of faultless splits


class Inspection(NamedTuple):
    faults: dict[int, str]  # by the image's index
    notes: list[str]


def check_images(*splits: Split) -> list[str]:
    """Raise one error for all images that are missing, cut, or not of the size that their labels state.

    Returns:
        Notes on images that are readable, but not whole: damaged ones and animations.
    """
    faults: list[str] = []
    for split in splits:
        if len(split) == 0:
            raise DataError(f"the {split.name} split has no images")
        if split not in _passed:
            inspection = inspect_images(split)
            faults += inspection.faults.values()
            if not inspection.faults:
                _passed[split] = inspection.notes
    if faults:
        raise DataError(f"{listed(faults)}. To go on without such images, pass --skip-unreadable")
    return [note for split in splits for note in _passed[split]]


def listed(faults: list[str]) -> str:
    faults = list(dict.fromkeys(faults))
    if len(faults) == 1:
        return faults[0]
    more = f"; and {len(faults) - _LISTED} more" if len(faults) > _LISTED else ""
    return f"{len(faults)} images cannot be used: {'; '.join(faults[:_LISTED])}{more}"


def inspect_images(split: Split, decode_all: bool = False) -> Inspection:
    """With `decode_all`, damage in the middle of a file is found too."""
    faults: dict[int, str] = {}
    cut: list[str] = []
    animations: list[str] = []

    def inspect(first: int) -> None:
        for index in range(first, min(first + _IMAGES_PER_TASK, len(split))):
            try:
                header, is_cut = checked_header(split.files[index], decode_all)
                _check_labelled_size(split, index, header)
            except DataError as error:
                faults[index] = str(error)
                continue
            if is_cut:
                cut.append(split.files[index])
            if header.is_animation:
                animations.append(split.files[index])

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(inspect, range(0, len(split), _IMAGES_PER_TASK)))
    notes = [f"{len(cut)} images lack their last bytes and are read without, such as {min(cut)}"] if cut else []
    if animations:
        notes.append(f"{len(animations)} images are animations, such as {min(animations)}: each is its first frame")
    return Inspection(dict(sorted(faults.items())), list(map(printable, notes)))


def without_faulty(split: Split, inspection: Inspection) -> Split:
    """The images that passed the inspection, which need no further check."""
    rest = split.subset([index for index in range(len(split)) if index not in inspection.faults])
    _passed[rest] = []
    return rest


def _check_labelled_size(split: Split, index: int, header: Header) -> None:
    file = split.files[index]
    height, width = split.sizes[index].tolist()
    if (height, width) != header.upright:
        sizes = f"{file} is {header.upright[1]}x{header.upright[0]} pixels, but its labels say {width}x{height}"
        if (height, width) != header.stored:
            raise DataError(f"{sizes}: was it resized or turned after it was labelled?")
        if split.dropped[index] or split.clipped[index]:
            raise DataError(f"{sizes}, its size before its EXIF rotation, and some of its boxes do not fit that size")
