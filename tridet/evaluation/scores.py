"""COCO's average precision and recall, by pycocotools or, if it is installed, the faster hotcoco."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import multiprocessing
import os
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tridet.data import Split
from tridet.data.errors import quoted
from tridet.evaluation.matching import Matches, match
from tridet.evaluation.results import Results, check_results
from tridet.evaluation.thresholds import OperatingPoint, ScoreCurve, operating_point, ratios_by_score, score_curve

Engine = Literal["pycocotools", "hotcoco"]
COCO_MAX_DETECTIONS = 100
DEFAULT_MIN_SCORE = 0.5  # where no threshold is known
IOU_50, IOU_75 = 0, 5  # among COCO's ten thresholds, from 0.5 to 0.95
_CLASSES_AT_ONCE = 16  # the evaluators' time and memory grow as classes times images

# hotcoco's threads do not survive a fork, and a child that waited for them would never return.
_hotcoco_is_inherited = "hotcoco" in sys.modules and multiprocessing.parent_process() is not None


def _after_fork() -> None:
    global _hotcoco_is_inherited
    _hotcoco_is_inherited = "hotcoco" in sys.modules


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True, eq=False)
class Scores:
    """Ratios from 0 to 1, or None where there was nothing to find."""

    figures: dict[str, float | None]  # COCO's twelve, in its order
    per_class: dict[str, float | None]  # AP
    per_class_50: dict[str, float | None]  # AP at IoU 0.5
    precision: NDArray[np.float64]  # [10 IoU thresholds, 101 recalls, classes]; -1 for a class without objects
    max_detections: int  # per image and class
    threshold: float | None  # the minimum score with the best F1 over all classes, at IoU 0.5; None without any match
    matches: Matches = field(repr=False)

    @property
    def ap(self) -> float:
        return self.figures["AP"] or 0.0

    def at(self, min_score: float | None = None) -> OperatingPoint:
        """Precision, recall, F1 and the confusion matrix at this score: by default `threshold`, or else 0.5."""
        return operating_point(self.matches, first_known(min_score, self.threshold))

    def by_score(self, name: str | None = None) -> ScoreCurve:
        """Precision, recall and F1 at every score, of the class with this name or of all classes together."""
        classes = self.matches.classes
        if name is not None and name not in classes:
            raise ValueError(f"there is no class {quoted(name)}; the classes are {quoted(list(classes))}")
        return score_curve(self.matches, None if name is None else classes.index(name))

    def to_dict(self, min_score: float | None = None) -> dict[str, Any]:
        """What JSON can hold. `min_score` is as for `at`."""
        return {
            **self.figures,
            "max_detections": self.max_detections,
            "per_class": self.per_class,
            "threshold": self.threshold,
            "at": self.at(min_score).to_dict(),
            "by_score": ratios_by_score(self.matches, [step / 20 for step in range(1, 20)]),
        }


def first_known(*thresholds: float | None) -> float:
    """The first of these minimum scores that is not None, or else the default."""
    return next((threshold for threshold in thresholds if threshold is not None), DEFAULT_MIN_SCORE)


def evaluate(
    split: Split, results: Results, max_detections: int | None = None, *, engine: Engine | None = None
) -> Scores:
    """Score detections against the boxes as they were labelled. No image is opened.

    COCO counts the best 100 detections per image and class. So does the default, unless an image has more objects of
    one class than that: then every detection counts.

    Both engines give the same figures. A process forked from one that has loaded hotcoco always uses pycocotools.
    """
    check_results(split, results)
    if max_detections is None:
        max_detections = _default_max_detections(split, results)
    if max_detections < 1:
        raise ValueError(f"max_detections must be at least 1, got {max_detections}")
    limits = sorted({min(1, max_detections), min(10, max_detections), max_detections})
    ranks = _ranks_by_id(split)
    curves = np.full((10, 101, len(split.classes)), -1.0)
    precision = np.full((10, len(split.classes), 4), -1.0)  # by threshold, class and area: the mean over recalls
    recall = np.full((10, len(split.classes), 4, len(limits)), -1.0)
    present = np.unique(split.labels)  # the other classes have no AP
    for first in range(0, len(present), _CLASSES_AT_ONCE):
        labels = present[first : first + _CLASSES_AT_ONCE]
        by_recall, recall[:, labels] = _accumulate(split, results, ranks, labels, limits, engine)
        curves[..., labels] = by_recall[..., 0, -1]
        precision[:, labels] = by_recall[..., -1].mean(axis=1)

    # pycocotools' own summary looks for a limit of 100, and gives -1 under any other.
    figures = {"AP": _mean(precision[..., 0])}
    figures |= {"AP50": _mean(precision[IOU_50, ..., 0]), "AP75": _mean(precision[IOU_75, ..., 0])}
    figures |= {f"AP{size}": _mean(precision[..., area]) for area, size in enumerate("sml", 1)}
    figures |= {f"AR{limit}": _mean(recall[..., 0, position]) for position, limit in enumerate(limits)}
    figures |= {f"AR{size}": _mean(recall[..., area, -1]) for area, size in enumerate("sml", 1)}
    matches = match(split, results, max_detections)
    return Scores(
        figures,
        {name: _mean(precision[:, label, 0]) for label, name in enumerate(split.classes)},
        {name: _mean(precision[IOU_50, label, :1]) for label, name in enumerate(split.classes)},
        curves,
        max_detections,
        score_curve(matches).best_threshold(),
        matches,
    )


def _mean(values: NDArray[np.float64]) -> float | None:
    defined = values[values > -1]
    # pycocotools adds an epsilon to precision's denominator, which leaves a perfect score just under 1.
    return round(float(defined.mean()), 12) if defined.size else None


def _default_max_detections(split: Split, results: Results) -> int:
    objects = split.is_object()
    if _most_of_one_class(split.box_images()[objects], split.labels[objects]) <= COCO_MAX_DETECTIONS:
        return COCO_MAX_DETECTIONS
    return max(COCO_MAX_DETECTIONS, _most_of_one_class(results.images, results.labels))


def _most_of_one_class(images: NDArray[np.int64], labels: NDArray[np.int64]) -> int:
    pairs = images * (labels.max(initial=0) + 1) + labels
    return int(np.unique(pairs, return_counts=True)[1].max(initial=0))


def _ranks_by_id(split: Split) -> NDArray[np.int64]:
    """Image ids from 1, since the evaluators take 0 for "unmatched" and cannot sort mixed types.

    Their order is kept, because it settles equal scores.
    """
    ids = [split.image_id(index) for index in range(len(split))]
    return np.argsort(sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))) + 1


def _accumulate(
    split: Split,
    results: Results,
    image_ids: NDArray[np.int64],
    labels: NDArray[np.int64],
    limits: list[int],
    engine: Engine | None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For a run of the classes that are present: precision [T, R, K, A, M] and recall [T, K, A, M]."""
    results = results.select(np.isin(results.labels, labels))
    rows = np.flatnonzero(np.isin(split.labels, labels))
    true_ids = image_ids[np.searchsorted(split.starts, rows, side="right") - 1]
    detected_ids = image_ids[results.images]
    common = {
        "images": [{"id": number, "height": 0, "width": 0} for number in np.union1d(true_ids, detected_ids).tolist()],
        "categories": [{"id": label + 1, "name": str(label)} for label in labels.tolist()],
    }
    # A box outside every range of areas is ignored but, unlike a crowd, still matched by plain IoU: VOC's `difficult`.
    areas = np.where(split.difficult[rows], -1.0, split.areas[rows])
    truth = _annotations(true_ids, split.labels[rows], split.labelled[rows], areas, iscrowd=split.crowd[rows] * 1)
    detected = _annotations(
        detected_ids, results.labels, results.boxes, results.boxes[:, 2:].prod(1), score=results.scores
    )
    engine = engine or ("hotcoco" if importlib.util.find_spec("hotcoco") else "pycocotools")
    if engine == "hotcoco" and _hotcoco_is_inherited:
        engine = "pycocotools"
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = _evaluator(engine, common | {"annotations": truth}, common | {"annotations": detected})
        evaluator.params.maxDets = limits
        evaluator.evaluate()
        evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"]), np.asarray(evaluator.eval["recall"])


def _annotations(
    images: NDArray[Any], labels: NDArray[Any], boxes: NDArray[Any], areas: NDArray[Any], **more: NDArray[Any]
) -> list[dict[str, Any]]:
    ids = np.arange(1, len(images) + 1)
    columns = {"id": ids, "image_id": images, "category_id": labels + 1, "bbox": boxes, "area": areas, **more}
    return [dict(zip(columns, row)) for row in zip(*(column.tolist() for column in columns.values()))]


def _evaluator(engine: Engine, truth: dict[str, Any], detected: dict[str, Any]) -> Any:
    if engine == "hotcoco":
        import hotcoco

        return hotcoco.COCOeval(hotcoco.COCO(truth), hotcoco.COCO(detected), "bbox")
    if engine != "pycocotools":
        raise ValueError(f"engine must be 'pycocotools' or 'hotcoco', got {engine!r}")
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    indexes = COCO(), COCO()
    for index, content in zip(indexes, (truth, detected)):
        index.dataset = content
        index.createIndex()
    return COCOeval(*indexes, "bbox")
