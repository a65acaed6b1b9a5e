"""Running a detector: on a batch, and over images, in their own pixels."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import Any, Literal, TypedDict, overload

import numpy as np
import torch
from torch import Tensor

from tridet.core.structures import Batch, Detections
from tridet.data import EvalLoader, Split, image_files
from tridet.data.loading.frames import Images, Source, each_image, frame_batches, one_or_many
from tridet.evaluation import Results
from tridet.evaluation.scores import first_known
from tridet.models.config import ModelConfig
from tridet.models.detector import Detector
from tridet.models.faster_rcnn import FasterRCNN
from tridet.runtime.devices import Precision, autocast, compute_dtype, default_workers, device_of
from tridet.runtime.distributed import ALONE, Ranks
from tridet.runtime.graphs import Compiled, CudaGraphs
from tridet.runtime.settings import FRACTION, POSITIVE, checked, replaced

PROPOSALS = 1000  # per image, for the proposal recall


class ImageDetections(TypedDict):
    """What `detect` gives for one image."""

    file: Path | None
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    names: list[str]


@dataclass(frozen=True)
class Adjustments:
    """What can change on a trained model. None keeps the model's own."""

    min_size: int | None = field(default=None, metadata=POSITIVE | {"help": "images' short side, in pixels"})
    max_size: int | None = field(default=None, metadata=POSITIVE | {"help": "the limit on their long side"})
    max_detections: int | None = field(default=None, metadata=POSITIVE | {"help": "the most boxes in an image"})
    score_threshold: float | None = field(default=None, metadata=FRACTION | {"help": "what a candidate must exceed"})
    nms_threshold: float | None = field(default=None, metadata=FRACTION | {"help": "the IoU that suppresses a box"})
    pixel_range: tuple[int, int] | None = field(default=None, metadata={"help": "16-bit values that become 0 and 255"})

    def applied_to(self, model: Detector) -> Detector:
        """A detector that shares the model's weights. The model itself does not change."""
        config = model.config.with_size(self.min_size, self.max_size)
        if self.max_detections is not None:
            config = config.with_max_detections(self.max_detections)
        thresholds = {name: value for name, value in vars(self).items() if "threshold" in name and value is not None}
        pixel_range = self.pixel_range or config.pixel_range
        config = replaced(config, {config.detection_field: thresholds, "pixel_range": pixel_range})
        if config != model.config:
            model = copy.copy(model)
            model.config = config
        return model


class InferenceStep:
    """`step(batch)` is `model.predict(batch)`, with the options of `TrainStep`.

    A captured step may hold weights that were derived from the model's: after those change, make a new step.
    """

    def __init__(
        self, model: Detector, *, precision: Precision = "auto", compile: bool = False, capture: bool = False
    ) -> None:
        self.device = device_of(model)
        self.dtype = compute_dtype(precision, self.device)
        self._predict = Compiled(model.predict) if compile else model.predict
        self._graphs: CudaGraphs[Batch, Detections] | None = CudaGraphs(self.device) if capture else None

    def __call__(self, batch: Batch) -> Detections:
        batch = batch._replace(targets=None)
        if self._graphs is None:
            return self._run(batch.to(self.device, non_blocking=True))
        return self._graphs.run(self._run, batch)

    def _run(self, batch: Batch) -> Detections:
        with autocast(self.device, self.dtype):
            return self._predict(batch)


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
            Arrays and tensors are uint8, uint16, or floats from 0 to 1.
        stream: Return an iterator, which reads at most `batch_size` images ahead of its results.
        options: `batch_size`, `precision`, `workers`, `compile`, `capture`, and the fields of `Adjustments`.

    Returns:
        For each image its `file` or None, and, best first, `boxes` (xyxy, in the upright image's own pixels),
        `scores`, `labels` and the labels' `names`.
    """
    if not isinstance(getattr(model, "config", None), ModelConfig):  # which `torch.compile`'s wrapper has too
        raise TypeError(f"detect takes a detector from tridet.load or tridet.models, got {type(model).__name__}")
    if min_score is None or not 0 <= min_score <= 1:
        raise ValueError(f"min_score must be from 0 to 1, got {min_score}")
    names = class_names(model)
    sources = one_or_many(images)
    is_path = [isinstance(source, str | os.PathLike) for source in sources] if isinstance(sources, Sequence) else []
    run = _run_on_files if is_path and all(is_path) and not stream else _run_in_order

    def described(file: Path | None, results: Results) -> ImageDetections:
        if options.get("max_detections") is None:
            for note in cap_notes(results, model.config.max_detections, min_score or first_known(model.threshold)):
                warnings.warn(note, stacklevel=2 if stream else 3)
        kept = results.select(results.scores >= min_score)
        return {
            "file": file,
            "boxes": torch.from_numpy(kept.corners()).float(),
            "scores": torch.from_numpy(kept.scores).float(),
            "labels": torch.from_numpy(kept.labels),
            "names": [names[label] for label in kept.labels],
        }

    detections = starmap(described, run(model, sources, **options))
    return detections if stream else list(detections)


def cap_notes(results: Results, cap: int, min_score: float) -> list[str]:
    """A note if the cap on an image's detections was filled by boxes that all reach `min_score`."""
    full_images = int((np.bincount(results.images[results.scores >= min_score]) >= cap).sum())
    if full_images == 0:
        return []
    subject = "an image has" if full_images == 1 else f"{full_images} images have"
    return [
        f"{subject} {cap} detections that reach {min_score}, which is the most that the model gives, "
        "so objects may be missing: raise --max-detections (in Python, max_detections)"
    ]


def _run_on_files(model: Detector, sources: Iterable[Source], **options: Any) -> Iterator[tuple[Path | None, Results]]:
    """All are checked first, and batched by shape. A file that is named twice runs once, and has two results."""
    files = [file for file in each_image(sources) if isinstance(file, Path)]
    split = image_files(files)
    results = run_model(model, split, **options).by_image(len(split))
    by_file = dict(zip(map(Path, split.files), results))
    return ((file, by_file[file]) for file in files)


def _run_in_order(
    model: Detector,
    sources: Iterable[Source],
    *,
    batch_size: int = 4,
    precision: Precision = "auto",
    workers: int | None = None,  # unused: each image is read when its turn comes
    compile: bool = False,
    capture: bool = False,
    **adjustments: Any,
) -> Iterator[tuple[Path | None, Results]]:
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    model = Adjustments(**checked(adjustments, Adjustments)).applied_to(model)
    step = InferenceStep(model, precision=precision, compile=compile, capture=capture)
    config = model.config
    batches = frame_batches(sources, batch_size, config.min_size, config.max_size, config.pixel_range)
    return (
        pair
        for files, loaded in batches
        for pair in zip(files, Results.from_batch(step(loaded.batch), loaded).by_image(len(files)))
    )


def run_model(
    model: Detector,
    split: Split,
    *,
    proposals: bool = False,
    batch_size: int = 4,
    precision: Precision = "auto",
    workers: int | None = None,
    compile: bool = False,
    capture: bool = False,
    ranks: Ranks = ALONE,
    progress: Callable[[int, int], object] | None = None,
    **adjustments: Any,
) -> Results:
    """The model's detections, or its RPN's `proposals`, on every image.

    The `ranks` share the images out, and each gets all the results. `progress` is told how many of this rank's
    batches are done, and of how many. `adjustments` are the fields of `Adjustments`.
    """
    model = Adjustments(**checked(adjustments, Adjustments)).applied_to(model)
    device = device_of(model)
    loader = EvalLoader(
        split,
        batch_size=batch_size,
        min_size=model.config.min_size,
        max_size=model.config.max_size,
        rank=ranks.rank,
        world_size=ranks.size,
        workers=default_workers(device) if workers is None else workers,
        pin_memory=device.type == "cuda",
        few_shapes=compile or capture,
        pixel_range=model.config.pixel_range,
    )

    def propose(batch: Batch) -> Detections:
        assert isinstance(model, FasterRCNN)
        with autocast(device, compute_dtype(precision, device)):
            boxes, scores, counts = model.propose(batch.to(device, non_blocking=True), PROPOSALS)
        return Detections(boxes, scores, labels=counts.new_zeros(scores.shape), counts=counts)

    step = propose if proposals else InferenceStep(model, precision=precision, compile=compile, capture=capture)
    parts = []
    for loaded in loader:
        parts.append(Results.from_batch(step(loaded.batch), loaded))
        if progress is not None:
            progress(len(parts), len(loader))
    return Results.concat(ranks.gather(Results.concat(parts)))


def class_names(model: Detector) -> tuple[str, ...]:
    """The model's names for its classes, or their numbers."""
    count = model.config.num_classes
    if model.class_names and len(model.class_names) != count:
        raise ValueError(f"the model has {count} classes, and its class_names has {len(model.class_names)}")
    return model.class_names or tuple(map(str, range(count)))
