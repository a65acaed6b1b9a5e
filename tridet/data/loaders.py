"""The loaders for training and for evaluation, on PyTorch's `DataLoader`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils import data

from tridet.data.batches import LoadedBatch, PixelJob, assemble
from tridet.data.errors import DataError
from tridet.data.images import checked_header
from tridet.data.sampling import BatchPlan, TrainSchedule, evaluation_plans, resized
from tridet.data.split import Split

_PREFETCH = 2  # batches per worker


class TrainLoader:
    """Shuffled, augmented batches in a few padded shapes, which depend only on the seed and the batch's number.

    `batch_size` is per rank. Several values of `min_size` turn on multi-scale training.
    """

    def __init__(
        self,
        split: Split,
        *,
        batch_size: int,
        min_size: int | Sequence[int],
        max_size: int,
        flip: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        min_sizes = list(min_size) if isinstance(min_size, Sequence) else [min_size]
        _check_arguments(batch_size, min(min_sizes, default=0), max_size, rank, world_size, workers)
        check_images(split)
        self.split, self.batch_size, self.workers, self.pin_memory = split, batch_size, workers, pin_memory
        self._share = slice(rank * batch_size, (rank + 1) * batch_size)
        self._schedule = TrainSchedule(
            split.sizes, split.object_counts(), batch_size * world_size, min_sizes, max_size, flip, seed
        )
        self.steps_per_epoch = self._schedule.steps_per_epoch
        self.shapes = self._schedule.shapes  # every padded height and width that a batch can have
        self.box_rows = self._schedule.box_rows  # every length that its box dimension can have

    def batches(self, start: int, stop: int) -> Iterator[LoadedBatch]:
        """The batches numbered from `start` to before `stop`. Epoch `e` begins at `e * steps_per_epoch`."""
        if start < 0:
            raise ValueError(f"batches are numbered from 0, got start={start}")
        most_bytes = self.batch_size * 3 * max(height * width for height, width in self.shapes)
        workers = min(self.workers, max(0, stop - start))
        return _load(self.split, self._schedule.plans(start, stop, self._share), most_bytes, workers, self.pin_memory)


class EvalLoader:
    """This rank's share of the images, each once, without augmentation or targets."""

    def __init__(
        self,
        split: Split,
        *,
        batch_size: int,
        min_size: int,
        max_size: int,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        _check_arguments(batch_size, min_size, max_size, rank, world_size, workers)
        check_images(split)
        self.split, self.batch_size, self.workers, self.pin_memory = split, batch_size, workers, pin_memory
        self._plans = evaluation_plans(resized(split.sizes, min_size, max_size), batch_size, rank, world_size)

    def __len__(self) -> int:
        return len(self._plans)

    def __iter__(self) -> Iterator[LoadedBatch]:
        most_bytes = max((math.prod(plan.pixel_shape) for plan in self._plans), default=0)
        return _load(self.split, self._plans, most_bytes, min(self.workers, len(self)), self.pin_memory)


def check_images(split: Split) -> None:
    """Raise unless every image is there, is whole, and has the size that its labels state."""
    if len(split) == 0:
        raise DataError(f"the {split.name} split has no images")
    missing = [split.files[index] for index in range(len(split)) if not os.path.isfile(split.files[index])]
    if missing:
        raise DataError(f"the image {missing[0]} is missing ({len(missing)} of the {len(split)} in {split.name} are)")
    for index, (height, width) in enumerate(split.sizes.tolist()):
        file = split.files[index]
        header = checked_header(file)
        if (height, width) == header.upright:
            continue
        sizes = f"{file} is {header.upright[1]}x{header.upright[0]} pixels, but its labels say {width}x{height}"
        if (height, width) != header.stored:
            raise DataError(f"{sizes}: was it resized or turned after it was labelled?")
        if split.dropped[index] or split.clipped[index]:
            raise DataError(f"{sizes}, its size before its EXIF rotation, and some of its boxes do not fit that size")


class _Decoder(data.Dataset["tuple[int, BatchPlan] | DataError"]):
    """Runs in the workers, and writes each batch into the shared buffer whose turn it is.

    `DataLoader` would send every batch in new shared memory, whose page faults take as long as decoding does.
    """

    def __init__(self, buffers: int, length: int) -> None:
        self.buffers = torch.empty((buffers, length), dtype=torch.uint8, device="cpu").share_memory_()

    def pixels(self, number: int, plan: BatchPlan) -> Tensor:
        return self.buffers[number % len(self.buffers), : math.prod(plan.pixel_shape)].view(plan.pixel_shape)

    def __getitem__(self, numbered: tuple[int, PixelJob]) -> tuple[int, BatchPlan] | DataError:
        number, job = numbered
        try:
            job.run(self.pixels(number, job.plan))
        except DataError as error:
            return error  # raised here, its message would be buried in the worker's traceback
        return number, job.plan


def _load(split: Split, plans: Iterable[BatchPlan], most_bytes: int, workers: int, pin: bool) -> Iterator[LoadedBatch]:
    def new_pixels(plan: BatchPlan) -> Tensor:
        return torch.empty(plan.pixel_shape, dtype=torch.uint8, device="cpu", pin_memory=pin)

    jobs = (PixelJob.of(split, plan) for plan in plans)
    if workers == 0:
        for job in jobs:
            job.run(pixels := new_pixels(job.plan))
            yield assemble(split, job.plan, pixels, pin)
        return
    # No more than workers * _PREFETCH batches are under way while one is copied out, so no two share a buffer.
    decoder = _Decoder(workers * _PREFETCH + 1, most_bytes)
    for done in data.DataLoader(
        decoder,
        batch_size=None,
        sampler=enumerate(jobs),
        num_workers=workers,
        prefetch_factor=_PREFETCH,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or starting the workers would draw from the global one
    ):
        if isinstance(done, DataError):
            raise done
        number, plan = done
        yield assemble(split, plan, new_pixels(plan).copy_(decoder.pixels(number, plan)), pin)


def _unchanged(value: object) -> object:
    return value


def _check_arguments(batch_size: int, min_size: int, max_size: int, rank: int, world_size: int, workers: int) -> None:
    for name, value in (("batch_size", batch_size), ("min_size", min_size), ("max_size", max_size)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, got rank={rank} and world_size={world_size}")
    if workers < 0:
        raise ValueError(f"workers cannot be negative, got {workers}")
