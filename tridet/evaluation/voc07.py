"""PASCAL VOC 2007's mean average precision, as its development kit defines it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tridet.data import Split
from tridet.data.split import starts_of
from tridet.evaluation.matching import overlapping
from tridet.evaluation.results import Results, check_results

# VOC's corners are pixels that belong to the box. They are read, learned and predicted as the XML has them, so the
# origin of 1 is the same on both sides and only the last row and column are missing: width = xmax - xmin + 1.
_LAST_PIXEL = np.array([0.0, 0.0, 1.0, 1.0])


@dataclass(frozen=True)
class VOC07Scores:
    """Ratios from 0 to 1, or None where there was nothing to find."""

    mean_ap: float | None  # over the classes that have objects
    per_class: dict[str, float | None]

    def to_dict(self) -> dict[str, Any]:
        return {"mAP": self.mean_ap, "per_class": self.per_class}


def evaluate_voc07(split: Split, results: Results) -> VOC07Scores:
    """The 11-point AP at IoU 0.5 of each class, and their mean. Every detection counts, and no image is opened.

    Both corners of a box are taken as pixels inside it. A crowd is treated as a difficult box.
    """
    check_results(split, results)
    results = results.select(np.lexsort((-results.scores, results.labels)))  # equal scores keep their order
    is_true_positive, counts = _match(split, results)
    starts = starts_of(np.bincount(results.labels[counts], minlength=len(split.classes)))
    objects = np.bincount(split.labels[split.is_object()], minlength=len(split.classes))
    by_class = np.split(is_true_positive[counts], starts[1:-1])
    per_class = {
        name: _eleven_point_ap(outcomes, total) if total else None
        for name, outcomes, total in zip(split.classes, by_class, objects.tolist())
    }
    defined = [ap for ap in per_class.values() if ap is not None]
    return VOC07Scores(sum(defined) / len(defined) if defined else None, per_class)


def _match(split: Split, results: Results) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each detection is a true positive, and whether it counts. Within a class, the best must come first.

    A detection can match only the box of its class that it overlaps most. Unlike in COCO, it does not move on to
    another if that one is taken or difficult.
    """
    no_crowds = np.zeros_like(split.crowd)
    truth = split.labelled + _LAST_PIXEL
    pairs = overlapping(results.images, results.boxes + _LAST_PIXEL, split.starts, truth, no_crowds)
    pairs = pairs.select(results.labels[pairs.detections] == split.labels[pairs.boxes])
    pairs = pairs.select(np.lexsort((pairs.boxes, -pairs.ious)))
    matches = pairs.select(np.unique(pairs.detections, return_index=True)[1])  # each detection's best box
    on_object = split.is_object()[matches.boxes]
    counts = np.ones(len(results), bool)
    counts[matches.detections[~on_object]] = False
    matches = matches.select(on_object)
    is_true_positive = np.zeros(len(results), bool)
    is_true_positive[matches.detections[np.unique(matches.boxes, return_index=True)[1]]] = True
    return is_true_positive, counts


def _eleven_point_ap(is_true_positive: NDArray[np.bool_], objects: int) -> float:
    """The mean, over recalls of 0, 0.1, ..., 1, of the best precision at that recall or a higher one."""
    true_positives = is_true_positive.cumsum()
    precision = true_positives / np.arange(1, len(true_positives) + 1)
    best = [precision[10 * true_positives >= tenths * objects].max(initial=0) for tenths in range(11)]
    return float(np.mean(best))
