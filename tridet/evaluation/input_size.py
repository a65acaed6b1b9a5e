"""The input size that a data set needs: the smallest at which the real assignment reaches its objects."""

from __future__ import annotations

import bisect
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.data import Dataset, Split
from tridet.data.loading.sampling import SIZE_DIVISOR, resized
from tridet.evaluation.analysis import MissedObject, analyze
from tridet.evaluation.assigners import DetectorConfig, assigner_of, is_elongated, too_long, too_small

ENOUGH_RECALL = 0.95
LARGEST_MIN_SIZE = 1344
_ENOUGH_CLASS_RECALL = 0.5  # so that a rare class of small objects is not lost whole
_BOXES_OF_A_CLASS = 10  # fewer may be labelling mistakes
_SAMPLED_IMAGES = 200
_MOST_OBJECTS_ACROSS = 16  # of the wanted size, on the short side: this limits what accuracy may cost


class InputSize(NamedTuple):
    """The input size that a data set's objects need."""

    min_size: int
    max_size: int
    recall: float  # the share of objects that are not too small for a location or an anchor
    enough: bool  # if not, no size within reason is, and this is the largest that was tried
    note: str | None  # None where the model's own size will do


class _Trial(NamedTuple):
    size: InputSize
    misshapen: int  # the objects that are missed for being too long or too thin, which no size cures


def choose_input_size(
    data: Dataset | Split, config: DetectorConfig, max_size: int | None = None, object_size: int = 0
) -> InputSize:
    """The smallest size, from the model's own up, that reaches 95% of the training objects and half of each class.

    Objects that a duplicate or a neighbour hides do not count against a size. Up to 200 evenly spaced images are tried.
    The long side's limit grows with the short side, unless `max_size` fixes it.

    An object that is reached may still be too small to be boxed well. So the size is first raised until each class's
    median object has a side of `object_size` pixels, but for that to no more than 16 times as many.
    """
    split = data if isinstance(data, Split) else data.first
    labelled = np.flatnonzero(split.object_counts())
    sample = split.subset(labelled[:: len(labelled) // (_SAMPLED_IMAGES + 1) + 1])
    boxes = np.bincount(sample.labels[sample.is_object()], minlength=len(sample.classes))

    @cache
    def trial(min_size: int) -> _Trial:
        sized = config.with_size(min_size, max_size)
        missed_objects = _missed_objects(sample, sized)
        small = Counter(missed.name for missed in missed_objects if missed.cause == "small")
        lost = np.array([small[name] for name in sample.classes])
        recall = float(1 - lost.sum() / max(1, boxes.sum()))
        loses_a_class = ((boxes >= _BOXES_OF_A_CLASS) & (boxes - lost < _ENOUGH_CLASS_RECALL * boxes)).any()
        size = InputSize(min_size, sized.max_size, recall, recall >= ENOUGH_RECALL and not loses_a_class, None)
        return _Trial(size, misshapen=sum(missed.cause in ("long", "thin") for missed in missed_objects))

    def is_enough(min_size: int) -> bool:
        return trial(min_size).size.enough

    least = _size_for_objects(split, config, max_size, object_size)
    default = chosen = trial(least)
    notes = []
    if not default.size.enough:
        sizes = _sizes_from(least, LARGEST_MIN_SIZE)
        chosen = trial(sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)])
        notes.append(_size_note(default.size, chosen.size, max_size))
    if chosen.misshapen > (1 - ENOUGH_RECALL) * boxes.sum():
        notes.append("many objects are too long or too thin for this model to learn: `tridet analyze` lists them")
    return chosen.size._replace(note="; ".join(notes) or None)


def common_classes(labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """Those with enough boxes for their sizes to decide anything."""
    return np.flatnonzero(np.bincount(labels) >= _BOXES_OF_A_CLASS)


def _sizes_from(least: int, most: int) -> list[int]:
    return [least, *range((least // SIZE_DIVISOR + 1) * SIZE_DIVISOR, most + 1, SIZE_DIVISOR)]


def _size_for_objects(split: Split, config: DetectorConfig, max_size: int | None, object_size: int) -> int:
    """The least short side at which each class's median object is this large. A box's side is its area's root."""
    is_object = split.is_object()
    labels = split.labels[is_object]
    classes = common_classes(labels)
    sizes = _sizes_from(config.min_size, _MOST_OBJECTS_ACROSS * object_size)
    for min_size in sizes[:-1]:
        sides = np.sqrt(_box_sizes(split, config.with_size(min_size, max_size))[is_object].prod(axis=1))
        if all(np.median(sides[labels == label]) >= object_size for label in classes):
            return min_size
    return sizes[-1]


def _box_sizes(split: Split, config: DetectorConfig) -> NDArray[np.float64]:
    """Each box's width and height in the model's input."""
    scales = (resized(split.sizes, config.min_size, config.max_size) / split.sizes)[split.box_images(), ::-1]
    return (split.boxes[:, 2:] - split.boxes[:, :2]) * scales


def _size_note(default: InputSize, chosen: InputSize, max_size: int | None) -> str:
    if chosen.enough:
        return f"many objects are too small at {_pixels(default)}, so the size is raised to {_pixels(chosen)}"
    remedy = "Train on crops with --tile-size" if max_size is None else "Raise --max-size"
    return (
        f"too many objects, or most of a class, are too small even at {_pixels(chosen)}. "
        f"{remedy}, or choose a size yourself with --min-size"
    )


def _pixels(size: InputSize) -> str:
    return f"{size.min_size} by at most {size.max_size} px"


def _missed_objects(split: Split, config: DetectorConfig) -> list[MissedObject]:
    """The objects that the assignment misses, in those images that have a box of a doubtful size or shape."""
    shorter, longer = np.sort(_box_sizes(split, config), axis=1).T
    assigner = assigner_of(config)
    doubtful = too_small(shorter, config.strides) | is_elongated(shorter, longer) | too_long(longer, assigner)
    tried = split.subset(np.unique(split.box_images()[doubtful]))
    return analyze(tried, min_size=config.min_size, max_size=config.max_size, assigner=assigner).missed_objects
