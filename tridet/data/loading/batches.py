"""Padded batches, the threads that fill them, and the batches of images that are only resized."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tridet.core.structures import IGNORED, Batch, Detections
from tridet.data.images import decode
from tridet.data.loading.sampling import BatchPlan
from tridet.data.pixels import PixelRange
from tridet.data.split import Split
from tridet.ops.augment.augment_images import resize_pixels

GroundTruth = tuple[NDArray[np.float64], NDArray[np.int64]]  # an image's boxes [N, 4] and labels [N]
PaddedRows = tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.int64]]  # the fields of `Targets`
_PREFETCH = 2  # batches, or images per thread if that is more


class LoadedBatch(NamedTuple):
    """A batch, and where its images came from. Any images of the batch after these B are blank."""

    batch: Batch
    indices: Tensor  # [B] int64, into the split
    original_sizes: Tensor  # [B, 2] int64: height and width before resizing

    def to_original(self, detections: Detections) -> Detections:
        """Detections in this batch's pixels, as detections in each image's own pixels."""
        device = detections.boxes.device
        real = slice(len(self.indices))
        detections = Detections(*(tensor[real] for tensor in detections))
        original, resized = (
            sizes.to(device).flip(1).repeat(1, 2)[:, None].float()
            for sizes in (self.original_sizes, self.batch.image_sizes[real])
        )
        boxes = detections.boxes.float() * (original / resized)
        return detections._replace(boxes=boxes.clamp(min=0).minimum(original))


class Work(NamedTuple):
    """One batch. Its pinned memory is allocated on the caller's thread, where that disturbs no CUDA graph's capture."""

    jobs: Sequence[Callable[[], object]]  # which any thread may run
    finish: Callable[[], LoadedBatch]  # which the caller's thread runs after them


def loaded_ahead(batches: Iterable[Work], batch_size: int, workers: int) -> Iterator[LoadedBatch]:
    """The finished batches, in order. Threads suffice, since Pillow, NumPy and PyTorch release the GIL."""
    if workers == 0:
        for work in batches:
            for job in work.jobs:
                job()
            yield work.finish()
        return

    pool = ThreadPoolExecutor(workers, "tridet-decode")
    under_way: deque[tuple[Work, list[Future[object]]]] = deque()

    def oldest() -> LoadedBatch:
        work, jobs = under_way.popleft()
        for job in jobs:
            job.result()
        return work.finish()

    try:
        for work in batches:
            under_way.append((work, [pool.submit(job) for job in work.jobs]))
            if len(under_way) > _PREFETCH * max(1, workers // batch_size):
                yield oldest()
        while under_way:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def resizing_work(split: Split, plan: BatchPlan, pin_memory: bool, pixel_range: PixelRange) -> Work:
    """Each job decodes and resizes one image straight into its place in the batch, which has no targets."""
    pixels = torch.empty(plan.pixel_shape, dtype=torch.uint8, device="cpu", pin_memory=pin_memory)
    targets = pixels.numpy()
    targets[len(plan.indices) :] = 0

    def fill(target: NDArray[np.uint8], index: int, size: tuple[int, int]) -> None:
        resize_into(target, decode(split.files[index], tuple(split.sizes[index].tolist()), size, pixel_range), size)

    tensor = partial(host_tensor, pin_memory=pin_memory)
    batch = Batch(pixels.permute(0, 3, 1, 2), tensor(plan.sizes + [plan.shape] * plan.blanks))
    loaded = LoadedBatch(batch, tensor(plan.indices), tensor(split.sizes[plan.indices]))
    return Work([partial(fill, *image) for image in zip(targets, plan.indices, plan.sizes)], lambda: loaded)


def resize_into(target: NDArray[np.uint8], image: Image.Image, size: tuple[int, int]) -> None:
    """Overwrite the [H, W, 3] `target` with the RGB image at `size`, and with zeros to its right and below."""
    height, width = size
    target[:height, :width] = resize_pixels(np.array(image), size)
    target[:height, width:] = 0
    target[height:] = 0


def host_tensor(values: object, pin_memory: bool) -> Tensor:
    plain = torch.from_numpy(np.asarray(values))
    return plain.pin_memory() if pin_memory else plain


def padded_targets(split: Split, plan: BatchPlan, rows: int) -> PaddedRows:
    """Boxes, labels and counts of the resized images."""
    return pad_rows([targets_of_image(split, index, size) for index, size in zip(plan.indices, plan.sizes)], rows)


def targets_of_image(split: Split, index: int, size: tuple[int, int]) -> GroundTruth:
    """An image's boxes at this height and width, and their labels. Crowds and difficult boxes are `IGNORED`."""
    rows = split.rows(index)
    boxes = split.boxes[rows] * np.tile(np.divide(size, split.sizes[index])[::-1], 2)
    return boxes, np.where(split.crowd[rows] | split.difficult[rows], IGNORED, split.labels[rows])


def pad_rows(images: Sequence[GroundTruth], rows: int) -> PaddedRows:
    """Boxes [B, rows, 4], labels [B, rows] and counts [B], without the boxes that have no area."""
    boxes = np.zeros((len(images), rows, 4), dtype=np.float32)
    labels = np.zeros((len(images), rows), dtype=np.int64)
    counts = np.zeros(len(images), dtype=np.int64)
    for slot, (image_boxes, image_labels) in enumerate(images):
        corners = image_boxes.clip(0).astype(np.float32)
        keep = (corners[:, 2:] > corners[:, :2]).all(axis=1)  # rounding can close a sliver
        counts[slot] = count = keep.sum()
        boxes[slot, :count] = corners[keep]
        labels[slot, :count] = image_labels[keep]
    return boxes, labels, counts
