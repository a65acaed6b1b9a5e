"""The input size that a data set needs: the smallest at which the real assignment reaches its objects."""

from __future__ import annotations

import bisect
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.core.dense_config import TaskAligned
from tridet.data import Dataset, Split
from tridet.data.loading.sampling import SIZE_DIVISOR, resized
from tridet.evaluation.analysis import analyze
from tridet.evaluation.assigners import DenseAssigner, DetectorConfig, FCOSAssigner, assigner_of, too_small

ENOUGH_RECALL = 0.95
LARGEST_MIN_SIZE = 1344
_ENOUGH_CLASS_RECALL = 0.5  # so that a rare class of small objects is not lost whole
_BOXES_OF_A_CLASS = 10  # fewer may be slips of the mouse
_SAMPLED_IMAGES = 200


class InputSize(NamedTuple):
    """The input size that a data set's objects need."""

    min_size: int
    max_size: int
    recall: float  # the share of objects that are not too small for a location or an anchor
    enough: bool  # if not, no size within reason is, and this is the largest that was tried
    note: str | None  # None where the model's own size will do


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
    def trial(min_size: int) -> InputSize:
        sized = config.with_size(min_size, max_size)
        lost = _lost_per_class(sample, sized)
        recall = float(1 - lost.sum() / max(1, boxes.sum()))
        loses_a_class = ((boxes >= _BOXES_OF_A_CLASS) & (boxes - lost < _ENOUGH_CLASS_RECALL * boxes)).any()
        return InputSize(min_size, sized.max_size, recall, recall >= ENOUGH_RECALL and not loses_a_class, None)

    own = trial(config.min_size)
    if own.enough:
        return own
    larger = range((own.min_size // SIZE_DIVISOR + 1) * SIZE_DIVISOR, LARGEST_MIN_SIZE + 1, SIZE_DIVISOR)
    sizes = [own.min_size, *larger]
    found = trial(sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda size: trial(size).enough)])
    if found.enough:
        note = f"the objects are small: the model can learn {_reach(own)}, so the size is raised, to {_reach(found)}"
    else:
        remedy = "Cut the images into tiles" if max_size is None else "Raise --max-size"
        note = (
            f"too many objects, or most of a class, are too small: the model can learn only {_reach(found)}. "
            f"{remedy}, or choose a size yourself with --min-size"
        )
    return found._replace(note=note)


def _reach(size: InputSize) -> str:
    return f"{size.recall:.0%} of them at {size.min_size} by at most {size.max_size} px"


def _lost_per_class(split: Split, config: DetectorConfig) -> NDArray[np.int64]:
    """How many objects of each class are too small to be assigned. Only images with such candidates are tried."""
    images = split.box_images()
    scales = (resized(split.sizes, config.min_size, config.max_size) / split.sizes)[images, ::-1]
    extents = (split.boxes[:, 2:] - split.boxes[:, :2]) * scales
    candidates = split.subset(np.unique(images[too_small(extents.min(axis=1), config.strides)]))
    assigner = assigner_of(config)
    if isinstance(assigner, DenseAssigner) and isinstance(assigner.config.assigner, TaskAligned):
        # That rule gives a tiny box locations outside it, and no distances from there can describe the box.
        assigner = FCOSAssigner(config.strides)
    found = analyze(candidates, min_size=config.min_size, max_size=config.max_size, assigner=assigner)
    label_of = {name: label for label, name in enumerate(split.classes)}
    lost = [label_of[missed.name] for missed in found.missed_objects if missed.cause == "small"]
    return np.bincount(np.array(lost, dtype=np.int64), minlength=len(split.classes))
