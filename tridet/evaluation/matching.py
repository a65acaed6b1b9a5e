"""Matching detections to the ground truth, by COCO's rule at IoU 0.5.

The evaluators know this too, but reading it out of hotcoco takes over ten times as long as computing the AP, and
neither compares boxes of different classes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.data import Split
from tridet.data.split import starts_of
from tridet.evaluation.results import Results

MIN_IOU = 0.5
_PAIRS_AT_ONCE = 1 << 20


class Pairs(NamedTuple):
    """Detections and ground-truth boxes of the same image."""

    detections: NDArray[np.int64]  # [P] rows of the results
    boxes: NDArray[np.int64]  # [P] rows of the split
    ious: NDArray[np.float64]  # [P]

    def select(self, rows: NDArray[Any]) -> Pairs:
        return Pairs(self.detections[rows], self.boxes[rows], self.ious[rows])


@dataclass(frozen=True, eq=False)
class Matches:
    """The outcome of D detections on a split's M ground-truth boxes.

    Detections are matched best first, so dropping those below a threshold changes nothing for the rest.
    """

    scores: NDArray[np.float64]  # [D]
    labels: NDArray[np.int64]  # [D]
    images: NDArray[np.int64]  # [D]
    is_true_positive: NDArray[np.bool_]  # [D]
    is_false_positive: NDArray[np.bool_]  # [D]; one on a crowd or a difficult box, or beyond the limit, is neither
    box_labels: NDArray[np.int64]  # [M]
    box_images: NDArray[np.int64]  # [M]
    is_object: NDArray[np.bool_]  # [M]
    matched_scores: NDArray[np.float64]  # [M] the score of the true positive on it, or -inf
    confusions: Pairs  # false positives on objects of another class, best score first
    classes: tuple[str, ...]


def match(split: Split, results: Results, max_detections: int) -> Matches:
    """Each detection, best first, takes the free object of its class that it overlaps most.

    Failing that, it takes a free difficult box or any crowd, and does not count. Nor does one that is not among the
    best `max_detections` of its image and class.
    """
    is_object = split.is_object()
    counted = _ranks_within_class(results) < max_detections
    pairs = overlapping(results.images, results.boxes, split.starts, split.labelled, split.crowd)
    pairs = pairs.select(counted[pairs.detections])
    # Of boxes that overlap equally, COCO's evaluators take the last.
    box_preference = -pairs.boxes, -pairs.ious, ~is_object[pairs.boxes]
    pairs = pairs.select(np.lexsort((*box_preference, pairs.detections, -results.scores[pairs.detections])))
    same_class = results.labels[pairs.detections] == split.labels[pairs.boxes]

    matched = take_in_order(pairs.select(same_class), shared=split.crowd)
    true_positives = matched.select(is_object[matched.boxes])
    is_true_positive = np.zeros(len(results), bool)
    is_true_positive[true_positives.detections] = True
    is_false_positive = counted.copy()
    is_false_positive[matched.detections] = False
    matched_scores = np.full(len(is_object), -np.inf)
    matched_scores[true_positives.boxes] = results.scores[true_positives.detections]
    return Matches(
        scores=results.scores,
        labels=results.labels,
        images=results.images,
        is_true_positive=is_true_positive,
        is_false_positive=is_false_positive,
        box_labels=split.labels,
        box_images=split.box_images(),
        is_object=is_object,
        matched_scores=matched_scores,
        confusions=pairs.select(~same_class & is_false_positive[pairs.detections] & is_object[pairs.boxes]),
        classes=split.classes,
    )


def overlapping(
    images: NDArray[np.int64],
    detected: NDArray[np.float64],
    starts: NDArray[np.int64],
    truth: NDArray[np.float64],
    crowd: NDArray[np.bool_],
) -> Pairs:
    """The pairs of xywh boxes, of any class, whose IoU reaches `MIN_IOU`.

    `images` has the image of each `detected` box, and image `i`'s rows of `truth` begin at `starts[i]`. With a crowd,
    the intersection is divided by the detection's area.
    """
    from pycocotools.mask import iou

    order = np.argsort(images, kind="stable")
    detected_counts = np.bincount(images, minlength=len(starts) - 1)
    detected_starts = starts_of(detected_counts)
    parts = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for image in np.flatnonzero(detected_counts * np.diff(starts)).tolist():
        in_image = order[detected_starts[image] : detected_starts[image + 1]]
        rows = slice(starts[image], starts[image + 1])
        step = max(1, _PAIRS_AT_ONCE // len(truth[rows]))
        for first in range(0, len(in_image), step):
            chunk = in_image[first : first + step]
            ious = iou(detected[chunk], truth[rows], crowd[rows].astype(np.uint8))
            detections, boxes = np.nonzero(ious >= MIN_IOU)
            parts.append(Pairs(chunk[detections], rows.start + boxes, ious[detections, boxes]))
    return Pairs(*map(np.concatenate, zip(*parts)))


def take_in_order(pairs: Pairs, shared: NDArray[np.bool_] | None = None) -> Pairs:
    """Those pairs whose detection and box no earlier pair has taken. A `shared` box can be taken many times."""
    reusable = np.zeros(len(pairs.boxes), bool) if shared is None else shared[pairs.boxes]
    taken_detections: set[int] = set()
    taken_boxes: set[int] = set()
    kept = []
    for row, (detection, box) in enumerate(zip(pairs.detections.tolist(), pairs.boxes.tolist())):
        if detection not in taken_detections and box not in taken_boxes:
            kept.append(row)
            taken_detections.add(detection)
            if not reusable[row]:
                taken_boxes.add(box)
    return pairs.select(np.array(kept, dtype=np.int64))


def _ranks_within_class(results: Results) -> NDArray[np.int64]:
    """[D] how many detections of its image and class come before each, by score and then by row."""
    groups = results.images * (results.labels.max(initial=0) + 1) + results.labels
    order = np.lexsort((-results.scores, groups))
    ranks = np.empty(len(results), np.int64)
    ranks[order] = np.arange(len(results)) - np.searchsorted(groups[order], groups[order])
    return ranks
