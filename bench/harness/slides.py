"""AP on slides that are pasted together from a split's images: one by one, in tridet's tiles, and in SAHI's.

python -m bench.harness.slides --data BCCD --split test --checkpoint RUN --tile-size 640
"""

from __future__ import annotations

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import tridet
from tridet.data import Split, load_dataset
from tridet.data.records import Box, Record, build_split
from tridet.evaluation import Results, evaluate
from tridet.inference import evaluate_model

_ROWS, _COLUMNS = 6, 4
Detect = Callable[[NDArray[np.uint8]], NDArray[np.float64]]  # an image to [N, 6]: xywh, score and label


def paste_slides(split: Split) -> tuple[list[NDArray[np.uint8]], Split]:
    """The slides, and their labels. The images must have one size."""
    [(height, width)] = np.unique(split.sizes, axis=0).tolist()
    slides, records = [], []
    for first in range(0, len(split), _ROWS * _COLUMNS):
        slide = np.zeros((_ROWS * height, _COLUMNS * width, 3), np.uint8)
        boxes = []
        for place, index in enumerate(range(first, min(first + _ROWS * _COLUMNS, len(split)))):
            top, left = place // _COLUMNS * height, place % _COLUMNS * width
            slide[top : top + height, left : left + width] = Image.open(split.files[index]).convert("RGB")
            rows = split.rows(index)
            for (x, y, w, h), label, hard in zip(split.labelled[rows], split.labels[rows], split.difficult[rows]):
                boxes.append(Box(x + left, y + top, w, h, split.classes[label], difficult=bool(hard)))
        records.append(Record(len(slides), f"{len(slides)}.png", True, "slides", slide.shape[:2], boxes))
        slides.append(slide)
    return slides, build_split("slides", records, dict(zip(split.classes, split.category_ids)))


def report(name: str, detect: Detect, slides: list[NDArray[np.uint8]], labels: Split) -> None:
    start = time.process_time()
    tables = list(map(detect, slides))
    seconds = (time.process_time() - start) / len(slides)
    images = np.repeat(range(len(tables)), list(map(len, tables)))
    table = np.concatenate(tables)
    scores = evaluate(labels, Results(images, table[:, :4], table[:, 4], table[:, 5].astype(np.int64)))
    print(f"{name}: AP {scores.ap:.3f}, AP50 {scores.figures['AP50']:.3f}, {seconds:.2f} CPU seconds a slide")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--data", "--split", "--checkpoint"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--tile-size", type=int, required=True)
    arguments = parser.parse_args()
    model, split = tridet.load(arguments.checkpoint), load_dataset(arguments.data).split(arguments.split)
    scores = evaluate_model(model, split).scores
    print(f"one by one: AP {scores.ap:.3f}, AP50 {scores.figures['AP50']:.3f}")

    def in_tiles(slide: NDArray[np.uint8]) -> NDArray[np.float64]:
        [result] = tridet.detect(model, slide, tile_size=arguments.tile_size)
        boxes = result["boxes"].numpy()
        return np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], result["scores"], result["labels"]])

    slides, labels = paste_slides(split)
    in_tiles(slides[0])  # which allocates the memory that every later call reuses
    report("tridet", in_tiles, slides, labels)
    if importlib.util.find_spec("sahi"):
        from bench.harness.sahi import sahi_detect

        for merging, metric in (("GREEDYNMM", "IOS"), ("NMS", "IOU"), ("NMS", "IOS")):
            options = {"postprocess_type": merging, "postprocess_match_metric": metric}
            detect = partial(sahi_detect, model, tile_size=arguments.tile_size, **options)
            report(f"SAHI, {merging} by {metric}", detect, slides, labels)


if __name__ == "__main__":
    main()
