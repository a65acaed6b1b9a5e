"""Running a detector over images, whole or in tiles, with results in their own pixels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tridet.core.structures import Batch, Detections
from tridet.data import EvalLoader, LoadedBatch, Split, check_images
from tridet.data.images import decode, pixels_of
from tridet.data.loading.batches import host_tensor
from tridet.data.loading.frames import Picture, frame_batches
from tridet.data.loading.sampling import evaluation_plans, padded
from tridet.evaluation import Results
from tridet.inference.seams import merge_tiles
from tridet.inference.step import InferenceStep, adjusted
from tridet.inference.tiles import Tiles, check_tile_size, input_side, plan_tiles
from tridet.models.detector import Detector
from tridet.models.faster_rcnn import FasterRCNN
from tridet.ops.augment.augment_images import resize_pixels
from tridet.ops.detections.candidates import Candidates
from tridet.runtime.ahead import read_ahead
from tridet.runtime.devices import Precision, autocast, compute_dtype, default_workers, device_of
from tridet.runtime.distributed import ALONE, Ranks

PROPOSALS = 1000  # per image or tile, for the proposal recall

Progress = Callable[[int, int], object]  # is told how many batches are done, and of how many


class Detected(NamedTuple):
    """Some images' detections, and how far the cap on detections cut into them."""

    results: Results
    # For each image, in any order: the score of the weakest box where the cap was filled, or else -1.
    cutoffs: NDArray[np.float64]

    @classmethod
    def concat(cls, parts: Iterable[Detected]) -> Detected:
        parts = list(parts)
        cutoffs = np.concatenate([np.zeros(0), *(part.cutoffs for part in parts)])
        return cls(Results.concat(part.results for part in parts), cutoffs)


class Runner:
    """A model, with `adjustments`, which are the fields of `Adjustments`. With `proposals`, only its RPN runs."""

    def __init__(
        self,
        model: Detector,
        *,
        proposals: bool = False,
        batch_size: int = 4,
        precision: Precision = "auto",
        workers: int | None = None,
        compile: bool = False,
        capture: bool = False,
        **adjustments: Any,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self.model = adjusted(model, adjustments)
        self.config = self.model.config
        check_tile_size(self.config.tile_size)
        self.batch_size = batch_size
        self._device = device_of(model)
        self._dtype = compute_dtype(precision, self._device)
        self._workers = default_workers(self._device) if workers is None else workers
        self._few_shapes = compile or capture
        step = InferenceStep(self.model, precision=precision, compile=compile, capture=capture)
        self._step = self._propose if proposals else step

    def on_split(self, split: Split, ranks: Ranks = ALONE, progress: Progress | None = None) -> Detected:
        """The `ranks` share the images out, and each gets all the results."""
        run = self._on_split_in_tiles if self.config.tile_size else self._on_split_whole
        share = Detected.concat(run(split, ranks, progress or (lambda done, total: None)))
        return Detected.concat(ranks.gather(share))

    def in_order(self, pictures: Iterable[Picture]) -> Iterator[tuple[Picture, Detected]]:
        """Each picture with its detections, best first. At most a batch of them is read ahead."""
        config = self.config
        if config.tile_size:
            for picture in pictures:
                yield picture, self._in_tiles(pixels_of(picture.decoded(config.pixel_range)), index=0)
            return
        batches = frame_batches(pictures, self.batch_size, config.min_size, config.max_size, config.pixel_range)
        for members, loaded in batches:
            results, cutoffs = self._on_batch(loaded)
            yield from zip(members, map(Detected, results.by_image(len(members)), cutoffs[:, None]))

    def _on_split_whole(self, split: Split, ranks: Ranks, progress: Progress) -> Iterator[Detected]:
        loader = EvalLoader(
            split,
            batch_size=self.batch_size,
            min_size=self.config.min_size,
            max_size=self.config.max_size,
            rank=ranks.rank,
            world_size=ranks.size,
            workers=self._workers,
            pin_memory=self._device.type == "cuda",
            few_shapes=self._few_shapes,
            pixel_range=self.config.pixel_range,
        )
        for done, loaded in enumerate(loader, 1):
            yield self._on_batch(loaded)
            progress(done, len(loader))

    def _on_batch(self, loaded: LoadedBatch) -> Detected:
        detections = self._step(loaded.batch).to("cpu")
        cutoffs = self._cutoffs(detections.scores, detections.labels)[: len(loaded.indices)]
        return Detected(Results.from_batch(detections, loaded), cutoffs.double().numpy())

    def _on_split_in_tiles(self, split: Split, ranks: Ranks, progress: Progress) -> Iterator[Detected]:
        check_images(split)
        indices = range(ranks.rank, len(split), ranks.size)
        sizes = split.sizes.tolist()
        total = sum(len(self._plan(sizes[index]).windows) for index in indices)
        done = 0

        def advance(tile_count: int) -> None:
            nonlocal done
            done += tile_count
            progress(done, total)

        def read(index: int) -> NDArray[np.uint8]:
            return pixels_of(decode(split.files[index], tuple(sizes[index]), pixel_range=self.config.pixel_range))

        images = read_ahead(map(read, indices), 1) if self._workers else map(read, indices)
        for index in indices:
            yield self._in_tiles(next(images), index, advance)

    def _plan(self, image_size: Iterable[int]) -> Tiles:
        size = torch.tensor(list(image_size), device="cpu")
        return plan_tiles(size, self.config.tile_size, input_side(self.config))

    def _in_tiles(self, pixels: NDArray[np.uint8], index: int, advance: Callable[[int], object] = int) -> Detected:
        """One image's detections. Nothing is read from the device until all of its tiles have run."""
        tiles = self._plan(pixels.shape[:2])
        order: list[int] = []
        parts: list[Detections] = []
        for members, batch in self._tile_batches(pixels, tiles):
            parts.append(Detections(*(tensor[: len(members)] for tensor in self._step(batch))))
            order += members
            advance(len(members))
        by_tile = torch.from_numpy(np.argsort(order)).to(self._device)
        detections = Candidates(*(tensor[by_tile] for tensor in _stacked(parts)))
        boxes, scores, labels = (
            tensor.cpu() for tensor in merge_tiles(detections, tiles.to(self._device), self.config)
        )
        corners = boxes.double().numpy()
        xywh = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)
        results = Results(np.full(len(xywh), index, np.int64), xywh, scores.double().numpy(), labels.numpy())
        return Detected(results, np.array([self._cutoffs(detections.scores, detections.labels).max().item()]))

    def _tile_batches(self, pixels: NDArray[np.uint8], tiles: Tiles) -> Iterator[tuple[list[int], Batch]]:
        """Tiles of one padded shape, and their indices. For a compiled or captured model all batches have one shape."""
        sizes, windows = tiles.sizes.numpy(), tiles.windows.tolist()
        shapes = padded(np.full_like(sizes, input_side(self.config)) if self._few_shapes else sizes)
        pin_memory = self._device.type == "cuda"
        for plan in evaluation_plans(sizes, shapes, self.batch_size):
            if self._few_shapes:
                plan = plan._replace(blanks=self.batch_size - len(plan.indices))
            images = torch.zeros(plan.pixel_shape, dtype=torch.uint8, device="cpu", pin_memory=pin_memory)
            for slot, tile, (height, width) in zip(images.numpy(), plan.indices, plan.sizes):
                left, top, right, bottom = windows[tile]
                slot[:height, :width] = resize_pixels(pixels[top:bottom, left:right], (height, width))
            image_sizes = host_tensor(plan.sizes + [plan.shape] * plan.blanks, pin_memory)
            yield plan.indices, Batch(images.permute(0, 3, 1, 2), image_sizes)

    def _cutoffs(self, scores: Tensor, labels: Tensor) -> Tensor:
        is_full = (labels >= 0).sum(1) >= self.config.max_detections
        return scores[:, -1].where(is_full, -1)

    def _propose(self, batch: Batch) -> Detections:
        assert isinstance(self.model, FasterRCNN)
        with autocast(self._device, self._dtype):
            boxes, scores, counts = self.model.propose(batch.to(self._device, non_blocking=True), PROPOSALS)
        is_real = torch.arange(scores.shape[1], device=counts.device) < counts[:, None]
        return Detections(boxes, scores, labels=is_real.long() - 1, counts=counts)


def _stacked(parts: list[Detections]) -> Candidates:
    """Several batches' detections as one. A small input has fewer slots, which are padded."""
    slots = max(part.scores.shape[1] for part in parts)
    return Candidates(
        torch.cat([F.pad(part.boxes, (0, 0, 0, slots - part.scores.shape[1])) for part in parts]),
        torch.cat([F.pad(part.scores, (0, slots - part.scores.shape[1])) for part in parts]),
        torch.cat([F.pad(part.labels, (0, slots - part.scores.shape[1]), value=-1) for part in parts]),
    )


def run_model(
    model: Detector, split: Split, *, ranks: Ranks = ALONE, progress: Progress | None = None, **options: Any
) -> Results:
    """The model's detections on every image or, with `proposals=True`, its RPN's.

    Args:
        ranks: They share the images out, and each gets all the results.
        progress: Is told how many of this rank's batches or tiles are done, and of how many.
        options: `batch_size`, `precision`, `workers`, `compile`, `capture`, and the fields of `Adjustments`.
    """
    return Runner(model, **options).on_split(split, ranks, progress).results


def class_names(model: Detector) -> tuple[str, ...]:
    """The model's names for its classes, or their numbers."""
    count = model.config.num_classes
    if model.class_names and len(model.class_names) != count:
        raise ValueError(f"the model has {count} classes, and its class_names has {len(model.class_names)}")
    return model.class_names or tuple(map(str, range(count)))
