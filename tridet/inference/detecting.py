"""`detect`: from images and videos in any form to their objects."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, overload

import torch
from torch import Tensor

from tridet.data import image_files
from tridet.data.loading.frames import Images, Picture, Source, each_image, each_picture, one_or_many
from tridet.data.video.reading import is_video
from tridet.evaluation.scores import first_known
from tridet.inference.notes import cap_notes
from tridet.inference.running import Detected, Runner, class_names
from tridet.models.config import ModelConfig
from tridet.models.detector import Detector


class ImageDetections(TypedDict):
    """What `detect` gives for one image."""

    file: Path | None
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    names: list[str]
    frame: NotRequired[int]
    time: NotRequired[float]


@overload
def detect(
    model: Detector, images: Images, min_score: float = ..., *, stream: Literal[False] = ..., **options: Any
) -> list[ImageDetections]: ...
@overload
def detect(
    model: Detector, images: Images, min_score: float = ..., *, stream: Literal[True], **options: Any
) -> Iterator[ImageDetections]: ...
def detect(
    model: Detector, images: Images, min_score: float = 0.0, *, stream: bool = False, **options: Any
) -> Iterable[ImageDetections]:
    """The objects in one image or in many.

    Args:
        images: A file, a folder, a PIL image, an RGB array [H, W, 3] or a tensor [3, H, W], or any iterable of those.
            A video file stands for its frames. Arrays and tensors are uint8, uint16, or floats from 0 to 1.
        stream: Return an iterator, which reads at most `batch_size` images ahead of its results.
        options: `batch_size`, `precision`, `workers`, `compile`, `capture`, and the fields of `Adjustments`.

    Returns:
        For each image its `file` or None, and, best first, `boxes` (xyxy, in the upright image's own pixels),
        `scores`, `labels` and the labels' `names`. A video's frame also has its number `frame`, and `time` in seconds.
    """
    if not isinstance(getattr(model, "config", None), ModelConfig):  # which `torch.compile`'s wrapper has too
        raise TypeError(f"detect takes a detector from tridet.load or tridet.models, got {type(model).__name__}")
    if min_score is None or not 0 <= min_score <= 1:
        raise ValueError(f"min_score must be from 0 to 1, got {min_score}")
    names = class_names(model)
    sources = one_or_many(images)
    runner = Runner(model, **options)

    def described(picture: Picture, detected: Detected) -> ImageDetections:
        if options.get("max_detections") is None:
            for note in cap_notes(detected.cutoffs, runner.config, min_score or first_known(model.threshold)):
                warnings.warn(note, stacklevel=2 if stream else 3)
        kept = detected.results.select(detected.results.scores >= min_score)
        description: ImageDetections = {
            "file": picture.file,
            "boxes": torch.from_numpy(kept.corners()).float(),
            "scores": torch.from_numpy(kept.scores).float(),
            "labels": torch.from_numpy(kept.labels),
            "names": [names[label] for label in kept.labels],
        }
        if picture.frame is not None:
            description["frame"], description["time"] = picture.frame.number, float(picture.frame.time)
        return description

    if not stream and isinstance(sources, Sequence) and sources and all(map(_is_image_path, sources)):
        return list(starmap(described, _on_files(runner, sources)))
    pictures = each_picture(sources, runner.config.pixel_range, frames_ahead=runner.batch_size)
    detections = starmap(described, runner.in_order(pictures))
    return detections if stream else list(detections)


def _is_image_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and not is_video(source)


def _on_files(runner: Runner, sources: Iterable[Source]) -> Iterator[tuple[Picture, Detected]]:
    """All are checked first, and batched by shape. A file that is named twice runs once, and has two results."""
    files = [file for file in each_image(sources) if isinstance(file, Path)]
    split = image_files(files)
    results, cutoffs = runner.on_split(split)
    by_file = dict(zip(map(Path, split.files), results.by_image(len(split))))
    for file in files:
        yield Picture(file, file), Detected(by_file[file], cutoffs)
        cutoffs = cutoffs[:0]  # one warning counts them all
