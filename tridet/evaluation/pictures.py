"""Detections drawn on their images."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from tridet.data import DataError, Split, draw_detections, measure_pixel_range
from tridet.data.discovery.names import distinct_names
from tridet.data.errors import StrPath
from tridet.data.images import decode
from tridet.data.pixels import PixelRange
from tridet.evaluation.results import Results, check_results


def save_drawings(
    folder: StrPath,
    split: Split,
    results: Results,
    min_score: float = 0.3,
    limit: int | None = None,
    pixel_range: PixelRange | None = None,
) -> list[Path]:
    """Draw the detections on the first `limit` images, or on all, and save them as JPEGs under the images' names.

    `pixel_range` scales 16-bit images. By default it is measured on the split.
    """
    check_results(split, results)
    files = list(split.files)
    paths = [Path(folder) / f"{name}.jpg" for name in distinct_names(files)[:limit]]
    refuse_originals(paths, split)
    pixel_range = pixel_range or measure_pixel_range(split)
    confident = results.select(results.scores >= min_score).by_image(len(split))
    for path, file, (height, width), detections in zip(paths, files, split.sizes.tolist(), confident):
        image = decode(file, (height, width), pixel_range=pixel_range)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = draw_detections(
            image, detections.corners(), detections.labels, detections.scores, split.classes, enlarge=True
        )
        picture.save(path, quality=92, subsampling=0)
    return paths


def refuse_originals(drawings: Iterable[Path], split: Split) -> None:
    originals = {os.path.realpath(file) for file in split.files}
    for path in drawings:
        if os.path.realpath(path) in originals:
            raise DataError(f"a drawing would replace the image {path}: choose another output folder")
