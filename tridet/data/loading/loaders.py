"""The loaders for training and for evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from tridet.data.checking import check_images
from tridet.data.loading.batches import LoadedBatch, loaded_ahead, resizing_work
from tridet.data.loading.epochs import Crops, WholeImages
from tridet.data.loading.jitter import MOST_JITTER, Jitter
from tridet.data.loading.painters import CachingPainter, HostPainter, StreamingPainter
from tridet.data.loading.pixel_range import measure_pixel_range
from tridet.data.loading.sampling import evaluation_plans, few_padded, padded, resized
from tridet.data.loading.schedule import TrainSchedule
from tridet.data.loading.sources import HostImages
from tridet.data.loading.transformed import Transforms, load_transformed
from tridet.data.pixels import PixelRange
from tridet.data.split import Split
from tridet.runtime.backend import uses_triton

HOST_CACHE_GIB = 2.0
GPU_CACHE_SHARE = 0.1  # of its memory
_GIB = 2**30


class TrainLoader:
    """Shuffled, augmented batches in a few padded shapes, which depend only on the seed and the batch's number.

    Args:
        batch_size: Per rank.
        min_size: Several values turn on multi-scale training.
        scale_jitter: Zoom each image in or out, by a factor of up to 1 plus this, about a random point.
        color_jitter: Likewise for its brightness, contrast and saturation.
        mosaic: The share of samples that are cut in four, with a part of another image in each quadrant.
        mosaic_until: The number of the first batch without mosaics. It may be assigned later.
        tile_size: Unless 0, each sample is a crop of this height and width, and `min_size` and `max_size` are unused.
        tile_scale: The factor by which images are resized before they are cropped.
        transforms: A `torchvision.transforms.v2` pipeline, in place of `flip`, the jitter and `mosaic`. It takes and
            returns an image, or a crop, and a dict of `boxes` and `labels`. Its result is resized and padded.
        device: Where the batches are wanted. On a GPU, one kernel draws each of them there.
        cache_gib: Keep the decoded images if they all fit in this many GiB: by default, a tenth of the GPU's memory
            where the kernel runs, and otherwise 2 of the host's. The batches are the same either way.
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
        mosaic: float = 0.0,
        mosaic_until: int | None = None,
        tile_size: int = 0,
        tile_scale: float = 1.0,
        transforms: Transforms | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        pin_memory: bool = False,
        device: torch.device | str | None = None,
        cache_gib: float | None = None,
        pixel_range: PixelRange | None = None,
    ) -> None:
        min_sizes = list(min_size) if isinstance(min_size, Sequence) else [min_size]
        _check_arguments(batch_size, min(min_sizes, default=0), max_size, rank, world_size, workers)
        jitter = Jitter(scale_jitter, color_jitter)
        _check_training_arguments(jitter, mosaic, tile_size, tile_scale, cache_gib)
        check_images(split)
        self.split = split
        self.transforms = transforms
        self.batch_size = batch_size
        self.workers = workers
        self.pin_memory = pin_memory
        self.mosaic_until = mosaic_until
        self.tile_size = tile_size
        self.device = None if device is None else torch.device(device)
        self.pixel_range = pixel_range or measure_pixel_range(split)
        self._share = slice(rank * batch_size, (rank + 1) * batch_size)

        order: WholeImages | Crops
        if tile_size:
            order = Crops(split.sizes, split.object_counts(), batch_size * world_size, tile_size, tile_scale)
        else:
            order = WholeImages(split.sizes, batch_size * world_size, min_sizes, max_size)
        if transforms is not None:
            flip, mosaic = False, 0.0
            jitter = Jitter() if tile_size else jitter  # whole images ignore it, but their seeds are drawn after it
        self._schedule = TrainSchedule(split, order, seed, flip, jitter, mosaic)
        self.steps_per_epoch = order.steps
        self.shapes = order.shapes  # every padded height and width that a batch can have

        uses_kernel = device is not None and transforms is None and uses_triton(torch.empty(0, device=device))
        self._kernel_device = self.device if uses_kernel else None
        self.cache_gib = _default_cache_gib(self._kernel_device) if cache_gib is None else cache_gib
        self.decoded_gib = 3 * int(self._schedule.sources.pixel_counts.sum()) / _GIB
        self.is_cached = transforms is None and self.decoded_gib <= self.cache_gib
        self._painter = self._make_painter()

    def batches(self, start: int, stop: int) -> Iterator[LoadedBatch]:
        """The batches numbered from `start` to before `stop`. Epoch `e` begins at `e * steps_per_epoch`."""
        if start < 0:
            raise ValueError(f"batches are numbered from 0, got start={start}")
        plans = self._schedule.plans(start, stop, self._share, self.mosaic_until)
        if self.transforms is None:
            batches = loaded_ahead(map(self._painter.start, plans), self.batch_size, self.workers)
        else:
            images = HostImages(self._schedule.sources, self.pixel_range)
            cropper = HostPainter(images, cached=False, pin_memory=False) if self.tile_size else None
            options = self.workers, self.pin_memory, self.pixel_range, cropper
            batches = load_transformed(self.split, plans, self.transforms, *options)
        device = self.device
        if device is None or self._kernel_device is not None:
            return batches
        return (loaded._replace(batch=loaded.batch.to(device, non_blocking=True)) for loaded in batches)

    def describe(self) -> str:
        """Whether the decoded images are kept, as a line of text."""
        if self.transforms is not None:
            return "Images are decoded for each epoch, and the transforms run on the CPU"
        if self.is_cached:
            place = "in memory" if self._kernel_device is None else f"on {self._kernel_device}"
            return f"Decoded images are kept {place}: {self.decoded_gib:.2f} of at most {self.cache_gib:.3g} GiB"
        return (
            f"Images are decoded for each epoch: keeping them takes {self.decoded_gib:.2f} GiB, "
            f"and cache_gib allows {self.cache_gib:.3g}"
        )

    def _make_painter(self) -> HostPainter | CachingPainter | StreamingPainter:
        images = HostImages(self._schedule.sources, self.pixel_range)
        if self._kernel_device is None:
            return HostPainter(images, self.is_cached, self.pin_memory)
        return (CachingPainter if self.is_cached else StreamingPainter)(images, self._kernel_device)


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
        self.batch_size = batch_size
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
        work = (resizing_work(self.split, plan, self.pin_memory, self.pixel_range) for plan in self._plans)
        return loaded_ahead(work, self.batch_size, self.workers)


def _default_cache_gib(kernel_device: torch.device | None) -> float:
    if kernel_device is None or kernel_device.type != "cuda":
        return HOST_CACHE_GIB
    return GPU_CACHE_SHARE * torch.cuda.get_device_properties(kernel_device).total_memory / _GIB


def _check_training_arguments(
    jitter: Jitter, mosaic: float, tile_size: int, tile_scale: float, cache_gib: float | None
) -> None:
    if not all(0 <= amount <= MOST_JITTER for amount in jitter):
        raise ValueError(f"scale_jitter and color_jitter must be from 0 to {MOST_JITTER}, got {tuple(jitter)}")
    if not 0 <= mosaic <= 1:
        raise ValueError(f"mosaic is a share of the samples, so it must be from 0 to 1, got {mosaic}")
    if tile_size < 0:
        raise ValueError(f"tile_size must be positive, or 0 for whole images, got {tile_size}")
    if not 0 < tile_scale < math.inf:
        raise ValueError(f"tile_scale must be a positive number, got {tile_scale}")
    if cache_gib is not None and not cache_gib >= 0:
        raise ValueError(f"cache_gib must be 0 or more, got {cache_gib}")


def _check_arguments(batch_size: int, min_size: int, max_size: int, rank: int, world_size: int, workers: int) -> None:
    for name, value in (("batch_size", batch_size), ("min_size", min_size), ("max_size", max_size)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, got rank={rank} and world_size={world_size}")
    if workers < 0:
        raise ValueError(f"workers cannot be negative, got {workers}")
