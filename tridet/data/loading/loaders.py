"""The loaders for training and for evaluation, which decode on threads: Pillow and PyTorch release the GIL."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from tridet.data.checking import check_images
from tridet.data.loading.batches import LoadedBatch, assemble, fill_slot, padded_targets
from tridet.data.loading.jitter import MOST_JITTER, Jitter
from tridet.data.loading.pixel_range import measure_pixel_range
from tridet.data.loading.sampling import BatchPlan, TrainSchedule, evaluation_plans, few_padded, padded, resized
from tridet.data.loading.transformed import Transforms, load_transformed
from tridet.data.pixels import PixelRange
from tridet.data.split import Split

_PREFETCH = 2  # batches, or images per thread if that is more


class TrainLoader:
    """Shuffled, augmented batches in a few padded shapes, which depend only on the seed and the batch's number.

    Args:
        batch_size: Per rank.
        min_size: Several values turn on multi-scale training.
        scale_jitter: Zoom each image in or out, by a factor of up to 1 plus this, about a random point.
        color_jitter: Likewise for its brightness, contrast and saturation.
        transforms: A `torchvision.transforms.v2` pipeline, in place of `flip` and the jitter. It takes and returns
            an image and a dict of `boxes` and `labels`. Its result is resized and padded.
        pixel_range: The 16-bit values that become 0 and 255: the model's, or by default measured on the split.
        workers: Threads that decode ahead; with `transforms`, processes.
    """

    def __init__(
        self,
        split: Split,
        *,
        batch_size: int,
        min_size: int | Sequence[int],
        max_size: int,
        flip: bool = True,
        scale_jitter: float = 0.0,
        color_jitter: float = 0.0,
        transforms: Transforms | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        pin_memory: bool = False,
        pixel_range: PixelRange | None = None,
    ) -> None:
        min_sizes = list(min_size) if isinstance(min_size, Sequence) else [min_size]
        _check_arguments(batch_size, min(min_sizes, default=0), max_size, rank, world_size, workers)
        jitter = Jitter(scale_jitter, color_jitter)
        if not all(0 <= amount <= MOST_JITTER for amount in jitter):
            raise ValueError(f"scale_jitter and color_jitter must be from 0 to {MOST_JITTER}, got {tuple(jitter)}")
        check_images(split)
        self.split = split
        self.transforms = transforms
        self.batch_size = batch_size
        self.workers = workers
        self.pin_memory = pin_memory
        self.pixel_range = pixel_range or measure_pixel_range(split)
        self._share = slice(rank * batch_size, (rank + 1) * batch_size)
        self._schedule = TrainSchedule(
            split.sizes, split.box_counts(), batch_size * world_size, min_sizes, max_size, flip, seed, jitter
        )
        self.steps_per_epoch = self._schedule.steps_per_epoch
        self.shapes = self._schedule.shapes  # every padded height and width that a batch can have

    def batches(self, start: int, stop: int) -> Iterator[LoadedBatch]:
        """The batches numbered from `start` to before `stop`. Epoch `e` begins at `e * steps_per_epoch`."""
        if start < 0:
            raise ValueError(f"batches are numbered from 0, got start={start}")
        plans = self._schedule.plans(start, stop, self._share)
        if self.transforms is not None:
            return load_transformed(self.split, plans, self.transforms, self.workers, self.pin_memory, self.pixel_range)
        return _load(self.split, plans, self.workers, self.pin_memory, self.pixel_range)


class EvalLoader:
    """This rank's share of the images, each once, without augmentation or targets.

    An image is padded as if it were alone. With `few_shapes`, for a compiled or captured model, images are padded
    further and short batches are filled up, so that batches have at most five shapes.
    """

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
        pixel_range: PixelRange | None = None,
        few_shapes: bool = False,
    ) -> None:
        _check_arguments(batch_size, min_size, max_size, rank, world_size, workers)
        check_images(split)
        self.split = split
        self.workers = workers
        self.pin_memory = pin_memory
        self.pixel_range = pixel_range or measure_pixel_range(split)
        sizes = resized(split.sizes, min_size, max_size)
        shapes = few_padded(sizes, min_size, max_size) if few_shapes else padded(sizes)
        self._plans = evaluation_plans(sizes, shapes, batch_size, rank, world_size)
        if few_shapes:
            longest = max((len(plan.indices) for plan in self._plans), default=0)
            self._plans = [plan._replace(blanks=longest - len(plan.indices)) for plan in self._plans]

    def __len__(self) -> int:
        return len(self._plans)

    def __iter__(self) -> Iterator[LoadedBatch]:
        return _load(self.split, self._plans, self.workers, self.pin_memory, self.pixel_range)


def _load(
    split: Split, plans: Iterable[BatchPlan], workers: int, pin_memory: bool, pixel_range: PixelRange
) -> Iterator[LoadedBatch]:
    """Tensors are allocated on the caller's thread, so that no other disturbs the capture of a CUDA graph."""
    pool = ThreadPoolExecutor(max(1, workers), "tridet-decode")
    under_way: deque[tuple[LoadedBatch, list[Future[None]]]] = deque()

    def oldest() -> LoadedBatch:
        loaded, jobs = under_way.popleft()
        for job in jobs:
            job.result()
        return loaded

    try:
        for plan in plans:
            pixels = torch.empty(plan.pixel_shape, dtype=torch.uint8, device="cpu", pin_memory=pin_memory)
            jobs = [pool.submit(fill_slot, split, plan, slot, pixels, pixel_range) for slot in range(len(pixels))]
            rows = None if plan.box_rows is None else padded_targets(split, plan, plan.box_rows)
            under_way.append((assemble(split, plan, pixels, rows, pin_memory), jobs))
            if workers == 0 or len(under_way) > _PREFETCH * max(1, workers // len(jobs)):
                yield oldest()
        while under_way:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def _check_arguments(batch_size: int, min_size: int, max_size: int, rank: int, world_size: int, workers: int) -> None:
    for name, value in (("batch_size", batch_size), ("min_size", min_size), ("max_size", max_size)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, got rank={rank} and world_size={world_size}")
    if workers < 0:
        raise ValueError(f"workers cannot be negative, got {workers}")
