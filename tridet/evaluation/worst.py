"""The images with the most mistakes, and pictures of what went wrong in them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tridet.data import Split, draw_detections, measure_pixel_range
from tridet.data.drawing import Colour, Key, side_by_side
from tridet.data.errors import StrPath
from tridet.data.images import decode
from tridet.data.pixels import PixelRange
from tridet.evaluation.pictures import refuse_originals
from tridet.evaluation.results import Results, corners_of
from tridet.evaluation.scores import Scores, first_known
from tridet.evaluation.thresholds import Counts, outcomes, tally

WORST_IMAGES = 12
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
DETECTED, FALSE_NEGATIVE, IGNORED = (86, 180, 233), (240, 228, 66), (140, 140, 140)
TRUE_POSITIVE, FALSE_POSITIVE = (0, 158, 115), (213, 94, 0)
_LONGEST_SIDE = 1600  # of each half of a picture


class WorstImage(NamedTuple):
    image: int  # an index into the split
    counts: Counts


def worst_images(scores: Scores, min_score: float | None = None, limit: int = WORST_IMAGES) -> list[WorstImage]:
    """The images with the most false positives and false negatives. Ties go to the fewest true positives.

    `min_score` is as for `Scores.at`.
    """
    if limit < 0:
        raise ValueError(f"limit must be at least 0, got {limit}")
    matches = scores.matches
    true_positives, false_positives, false_negatives = outcomes(matches, first_known(min_score, scores.threshold))
    groups = matches.images[true_positives], matches.images[false_positives], matches.box_images[false_negatives]
    table = tally(*groups, length=1 + max(images.max(initial=0) for images in groups))
    mistakes = table[:, 1:].sum(axis=1)
    order = np.lexsort((table[:, 0], -mistakes))[:limit]
    return [WorstImage(image, Counts(*table[image].tolist())) for image in order.tolist() if mistakes[image]]


def save_worst_images(
    folder: StrPath,
    split: Split,
    results: Results,
    scores: Scores,
    min_score: float | None = None,
    limit: int = WORST_IMAGES,
    pixel_range: PixelRange | None = None,
) -> list[Path]:
    """Save the `worst_images` as 01.jpg, 02.jpg and so on. `scores` must be those of these `results` on this `split`.

    The left half of a picture has the ground truth, as detected, false negative or ignored. The right half has the
    detections, as true positive, false positive or ignored. `pixel_range` is as for `save_drawings`.
    """
    matches = scores.matches
    if not (np.array_equal(matches.scores, results.scores) and np.array_equal(matches.box_images, split.box_images())):
        raise ValueError("the scores are not those of these results on this split")
    min_score = first_known(min_score, scores.threshold)
    worst = worst_images(scores, min_score, limit)
    paths = [Path(folder) / f"{rank:02}.jpg" for rank in range(1, len(worst) + 1)]
    refuse_originals(paths, split)
    pixel_range = pixel_range or measure_pixel_range(split)
    for path, (index, _) in zip(paths, worst):
        picture = _picture(split, results, scores, min_score, index, pixel_range)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, quality=92, subsampling=0)
    return paths


def _picture(
    split: Split, results: Results, scores: Scores, min_score: float, index: int, pixel_range: PixelRange
) -> Image.Image:
    height, width = split.sizes[index].tolist()
    image = decode(split.file(index), (height, width), pixel_range=pixel_range)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    scale = np.tile([image.width / width, image.height / height], 2)
    true_positives, false_positives, false_negatives = outcomes(scores.matches, min_score)

    rows = split.rows(index)
    truth_colours = _colours({FALSE_NEGATIVE: false_negatives[rows], DETECTED: scores.matches.is_object[rows]})
    truth = corners_of(split.labelled[rows]) * scale
    left = draw_detections(image, truth, split.labels[rows], None, split.classes, enlarge=True, colours=truth_colours)

    kept = np.flatnonzero((results.images == index) & (results.scores >= min_score))
    colours = _colours({TRUE_POSITIVE: true_positives[kept], FALSE_POSITIVE: false_positives[kept]})
    shown = results.select(kept)
    boxes = shown.corners() * scale
    right = draw_detections(image, boxes, shown.labels, shown.scores, split.classes, enlarge=True, colours=colours)

    left_key = _key("Ground truth", truth_colours, {DETECTED: "detected", FALSE_NEGATIVE: "false negatives"})
    meanings: dict[Colour, str] = {TRUE_POSITIVE: "true positives", FALSE_POSITIVE: "false positives"}
    right_key = _key(f"Detections from {min_score:g}", colours, meanings)
    return side_by_side(split.file(index).name, [(left, left_key), (right, right_key)])


def _colours(masks: dict[Colour, NDArray[np.bool_]]) -> list[Colour]:
    """For each box, the colour of the first mask that has it, or else `IGNORED`."""
    return [next(compress(masks, row), IGNORED) for row in zip(*masks.values())]


def _key(heading: str, colours: Sequence[Colour], meanings: dict[Colour, str]) -> Key:
    meanings = meanings | ({IGNORED: "ignored"} if IGNORED in colours else {})
    return [(heading, None), *((f"{meaning}: {colours.count(colour)}", colour) for colour, meaning in meanings.items())]
