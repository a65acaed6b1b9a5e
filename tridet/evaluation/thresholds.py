"""What a score threshold gives: precision, recall and F1, and the confusion matrix."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.evaluation.matching import Matches, take_in_order

_RATIOS = ("precision", "recall", "f1")


@dataclass(frozen=True)
class Counts:
    """Detections and objects at IoU 0.5. A ratio is None where it would be 0 / 0."""

    hits: int  # true positives
    false_alarms: int  # false positives
    misses: int  # false negatives

    @property
    def precision(self) -> float | None:
        return _ratio(self.hits, self.hits + self.false_alarms)

    @property
    def recall(self) -> float | None:
        return _ratio(self.hits, self.hits + self.misses)

    @property
    def f1(self) -> float | None:
        return _ratio(2 * self.hits, 2 * self.hits + self.false_alarms + self.misses)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_RATIOS, "hits", "false_alarms", "misses")}


@dataclass(frozen=True, eq=False)
class OperatingPoint:
    """What the detections that score at least `min_score` get right and wrong."""

    min_score: float
    overall: Counts
    per_class: dict[str, Counts]
    # The confusion matrix's cells that are not 0, by true and detected label. The last label is the background.
    confusions: dict[tuple[int, int], int]

    def confusion_matrix(self) -> NDArray[np.int64]:
        """[classes + 1, classes + 1]: a row for each true class, a column for each detected one, background last.

        True positives are on the diagonal. A false positive on a missed object of another class is in that class's row.
        """
        matrix = np.zeros((len(self.per_class) + 1,) * 2, np.int64)
        for cell, count in self.confusions.items():
            matrix[cell] = count
        return matrix

    def to_dict(self) -> dict[str, Any]:
        names = [*self.per_class, None]
        return {
            "min_score": self.min_score,
            **self.overall.to_dict(),
            "per_class": {name: counts.to_dict() for name, counts in self.per_class.items()},
            "confusion": [
                {"truth": names[truth], "detected": names[detected], "count": count}
                for (truth, detected), count in self.confusions.items()
            ],
        }


class ScoreCurve(NamedTuple):
    """The figures of the detections that reach each score, from the highest score down."""

    scores: NDArray[np.float64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]  # 0 if there is nothing to find
    f1: NDArray[np.float64]

    def best_threshold(self) -> float | None:
        """A short number midway between the lowest score that the best F1 keeps and the next. None if F1 is 0."""
        if not self.f1.any():
            return None
        best = int(self.f1.argmax())
        kept = float(self.scores[best])
        dropped = float(self.scores[best + 1]) if best + 1 < len(self.scores) else min(kept, 0.0)
        rounded = (round((kept + dropped) / 2, digits) for digits in range(2, 17))
        return next((threshold for threshold in rounded if dropped < threshold <= kept), kept)


def score_curve(matches: Matches, label: int | None = None) -> ScoreCurve:
    """Of one class, or of all classes' detections together."""
    counted = matches.is_true_positive | matches.is_false_positive
    objects = matches.is_object
    if label is not None:
        counted = counted & (matches.labels == label)
        objects = objects & (matches.box_labels == label)
    negated, places = np.unique(-matches.scores[counted], return_inverse=True)  # equal scores stay together
    detections = np.bincount(places).cumsum()
    true_positives = np.bincount(places[matches.is_true_positive[counted]], minlength=len(negated)).cumsum()
    total = int(objects.sum())
    f1 = 2 * true_positives / (detections + total)
    return ScoreCurve(-negated, true_positives / detections, true_positives / max(total, 1), f1)


class Outcomes(NamedTuple):
    true_positives: NDArray[np.bool_]  # [D]
    false_positives: NDArray[np.bool_]  # [D]
    false_negatives: NDArray[np.bool_]  # [M]


def outcomes(matches: Matches, min_score: float) -> Outcomes:
    if not math.isfinite(min_score):
        raise ValueError(f"the minimum score must be a finite number, got {min_score}")
    kept = matches.scores >= min_score
    missed = matches.is_object & (matches.matched_scores < min_score)
    return Outcomes(matches.is_true_positive & kept, matches.is_false_positive & kept, missed)


def tally(*groups: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """[length, groups] how often each index occurs in each group."""
    return np.stack([np.bincount(group, minlength=length) for group in groups], axis=1)


def operating_point(matches: Matches, min_score: float) -> OperatingPoint:
    true_positives, false_positives, false_negatives = outcomes(matches, min_score)
    background = len(matches.classes)
    groups = matches.labels[true_positives], matches.labels[false_positives], matches.box_labels[false_negatives]
    table = tally(*groups, length=background)

    pairs = matches.confusions
    pairs = take_in_order(pairs.select(false_positives[pairs.detections] & false_negatives[pairs.boxes]))
    true_labels = np.where(true_positives, matches.labels, background)
    true_labels[pairs.detections] = matches.box_labels[pairs.boxes]
    false_negatives[pairs.boxes] = False  # these are in the cell of their false positive
    counted = true_positives | false_positives
    cells = Counter(zip(true_labels[counted].tolist(), matches.labels[counted].tolist()))
    cells.update((label, background) for label in matches.box_labels[false_negatives].tolist())
    return OperatingPoint(
        float(min_score),
        Counts(*table.sum(axis=0).tolist()),
        {name: Counts(*row) for name, row in zip(matches.classes, table.tolist())},
        dict(sorted(cells.items())),
    )


def ratios_by_score(matches: Matches, min_scores: list[float]) -> dict[str, Any]:
    """Lists of the precision, recall and F1 at these scores, overall and for each class, as JSON can hold them."""

    def lists(counts: list[Counts]) -> dict[str, list[float | None]]:
        return {name: [getattr(each, name) for each in counts] for name in _RATIOS}

    points = [operating_point(matches, min_score) for min_score in min_scores]
    per_class = {name: lists([point.per_class[name] for point in points]) for name in matches.classes}
    return {"min_score": min_scores, **lists([point.overall for point in points]), "per_class": per_class}


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
