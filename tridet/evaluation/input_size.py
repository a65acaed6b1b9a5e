"""The input size that a data set needs: the smallest at which the real assignment reaches its objects."""

from __future__ import annotations

import bisect
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from tridet.data import Dataset, Split
from tridet.data.loading.sampling import SIZE_DIVISOR, resized
from tridet.evaluation.analysis import MissedObject, analyze
from tridet.evaluation.assigners import DetectorConfig, assigner_of, is_elongated, too_long, too_small

ENOUGH_RECALL = 0.95
LARGEST_MIN_SIZE = 1344
_ENOUGH_CLASS_RECALL = 0.5  # so that a rare class of small objects is not lost whole
_BOXES_OF_A_CLASS = 10  # fewer may be labelling mistakes
_SAMPLED_IMAGES = 200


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


def choose_input_size(data: Dataset | Split, config: DetectorConfig, max_size: int | None = None) -> InputSize:
    """The smallest size, from the model's own up, that reaches 95% of the training objects and half of each class.

    Objects that a duplicate or a neighbour hides do not count against a size. Up to 200 evenly spaced images are tried.
    The long side's limit grows with the short side, unless `max_size` fixes it.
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

    default = chosen = trial(config.min_size)
    notes = []
    if not default.size.enough:
        larger = range((config.min_size // SIZE_DIVISOR + 1) * SIZE_DIVISOR, LARGEST_MIN_SIZE + 1, SIZE_DIVISOR)
        sizes = [config.min_size, *larger]
        chosen = trial(sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)])
        notes.append(_size_note(default.size, chosen.size, max_size))
    if chosen.misshapen > (1 - ENOUGH_RECALL) * boxes.sum():
        notes.append("many objects are too long or too thin for this model to learn: `tridet analyze` lists them")
    return chosen.size._replace(note="; ".join(notes) or None)


def _size_note(default: InputSize, chosen: InputSize, max_size: int | None) -> str:
    if chosen.enough:
        return f"many objects are too small at {_pixels(default)}, so the size is raised to {_pixels(chosen)}"
    remedy = "Cut the images into tiles" if max_size is None else "Raise --max-size"
    return (
        f"too many objects, or most of a class, are too small even at {_pixels(chosen)}. "
        f"{remedy}, or choose a size yourself with --min-size"
    )


def _pixels(size: InputSize) -> str:
    return f"{size.min_size} by at most {size.max_size} px"


def _missed_objects(split: Split, config: DetectorConfig) -> list[MissedObject]:
    """The objects that the assignment misses, in those images that have a box of a doubtful size or shape."""
    images = split.box_images()
    scales = (resized(split.sizes, config.min_size, config.max_size) / split.sizes)[images, ::-1]
    shorter, longer = np.sort((split.boxes[:, 2:] - split.boxes[:, :2]) * scales, axis=1).T
    assigner = assigner_of(config)
    doubtful = too_small(shorter, config.strides) | is_elongated(shorter, longer) | too_long(longer, assigner)
    tried = split.subset(np.unique(images[doubtful]))
    return analyze(tried, min_size=config.min_size, max_size=config.max_size, assigner=assigner).missed_objects
