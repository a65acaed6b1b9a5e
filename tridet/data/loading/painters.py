"""A `TrainPlan` to a batch: on the host's threads, or by one kernel from images that are cached or streamed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tridet.core.structures import Batch, Targets
from tridet.data.loading.batches import LoadedBatch, PaddedRows, Work, host_tensor
from tridet.data.loading.schedule import TrainPlan
from tridet.data.loading.sources import Decoded, HostImages
from tridet.data.split import Split, starts_of
from tridet.ops.augment.augment_images import HostPatch, Pixels, augment_images, draw_image


class HostPainter:
    """Each image is decoded, unless it is cached, and drawn by one job."""

    def __init__(self, images: HostImages, cached: bool, pin_memory: bool) -> None:
        self._images = images
        self._cached = cached
        self._pin_memory = pin_memory

    def start(self, plan: TrainPlan) -> Work:
        shape = len(plan.frames), *plan.shape, 3
        pixels = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._pin_memory)
        if not self._cached:
            self._images.keep_only(plan.held)
        jobs = []
        for slot, (target, used) in enumerate(zip(pixels.numpy(), plan.patches.used())):
            decoded = {
                number: self._images.get(int(plan.patches.sources[slot, number])) for number in used.nonzero()[0]
            }
            jobs.append(partial(_draw, target, plan, slot, decoded))
        split = self._images.sources.split
        return Work(jobs, partial(host_batch, split, plan.indices, pixels, plan.frames, plan.targets, self._pin_memory))


def _draw(target: Pixels, plan: TrainPlan, slot: int, decoded: dict[int, Decoded]) -> None:
    def patches() -> Iterator[HostPatch]:
        for number, source in decoded.items():
            at = slot, number
            window = _window(source, plan.patches.windows[at])
            yield HostPatch(window, plan.patches.places[at].tolist(), plan.patches.flips[at], plan.patches.colours[at])

    draw_image(target, plan.frames[slot].tolist(), patches())


def _window(source: Decoded, window: NDArray[np.int64]) -> Pixels:
    top, left, rows, columns = window.tolist()
    return source.pixels()[top : top + rows, left : left + columns]


def host_batch(
    split: Split,
    indices: NDArray[np.int64],
    pixels: Tensor,
    sizes: NDArray[np.int64],
    targets: PaddedRows,
    pin_memory: bool,
) -> LoadedBatch:
    """A batch of these [B, H, W, 3] pixels."""
    tensor = partial(host_tensor, pin_memory=pin_memory)
    batch = Batch(pixels.permute(0, 3, 1, 2), tensor(sizes), Targets(*map(tensor, targets)))
    return LoadedBatch(batch, tensor(indices), tensor(split.sizes[indices]))


class CachingPainter:
    """Each source has its place on the device, and is decoded and sent there when a batch first needs it."""

    def __init__(self, images: HostImages, device: torch.device) -> None:
        self._images = images
        self._starts = starts_of(images.sources.pixel_counts)
        self._pixels = torch.empty((int(self._starts[-1]), 3), dtype=torch.uint8, device=device)
        self._is_sent = np.zeros(len(self._starts) - 1, bool)

    def start(self, plan: TrainPlan) -> Work:
        needed = plan.patches.sources[plan.patches.used()]
        missing = {source: self._images.get(source) for source in needed[~self._is_sent[needed]].tolist()}
        return Work([decoded.pixels for decoded in missing.values()], partial(self._finish, plan, missing))

    def _finish(self, plan: TrainPlan, missing: dict[int, Decoded]) -> LoadedBatch:
        for source, decoded in missing.items():
            if not self._is_sent[source]:  # an earlier batch may have sent it meanwhile
                place = self._pixels[self._starts[source] : self._starts[source + 1]]
                place.copy_(torch.from_numpy(decoded.pixels().reshape(-1, 3)), non_blocking=True)
                self._is_sent[source] = True
                self._images.drop(source)
        patches = plan.patches
        strides = patches.source_sizes[..., 1]
        starts = self._starts[patches.sources] + patches.windows[..., 0] * strides + patches.windows[..., 1]
        return _launched(self._images.sources.split, plan, self._pixels, starts, strides)


class StreamingPainter:
    """Each job copies one window into a buffer, which goes to the device in one piece."""

    def __init__(self, images: HostImages, device: torch.device) -> None:
        self._images = images
        self._device = device

    def start(self, plan: TrainPlan) -> Work:
        patches = plan.patches
        used = patches.used()
        areas = patches.windows[..., 2] * patches.windows[..., 3] * used
        starts = np.cumsum(areas).reshape(areas.shape) - areas
        pinned = self._device.type == "cuda"
        buffer = torch.empty((int(areas.sum()), 3), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._images.keep_only(plan.held)
        targets = np.split(buffer.numpy(), starts[used][1:])
        jobs = [
            partial(_copy_window, target, self._images.get(source), window)
            for target, source, window in zip(targets, patches.sources[used].tolist(), patches.windows[used])
        ]
        return Work(jobs, partial(self._finish, plan, buffer, starts))

    def _finish(self, plan: TrainPlan, buffer: Tensor, starts: NDArray[np.int64]) -> LoadedBatch:
        pixels = buffer.to(self._device, non_blocking=True)
        return _launched(self._images.sources.split, plan, pixels, starts, plan.patches.windows[..., 3])


def _copy_window(target: NDArray[np.uint8], source: Decoded, window: NDArray[np.int64]) -> None:
    pixels = _window(source, window)
    target.reshape(pixels.shape)[:] = pixels


def _launched(
    split: Split, plan: TrainPlan, pixels: Tensor, starts: NDArray[np.int64], strides: NDArray[np.int64]
) -> LoadedBatch:
    """The batch on the device of `pixels`, in which each window has these [B, P] starts and strides."""

    def sent(values: object) -> Tensor:
        return host_tensor(values, pixels.is_cuda).to(pixels.device, non_blocking=True)

    patches = plan.patches
    columns = starts[..., None], strides[..., None], patches.windows[..., 2:], patches.places, patches.flips[..., None]
    sizes = sent(plan.frames)
    images = augment_images(pixels, sent(np.concatenate(columns, axis=-1)), sent(patches.colours), sizes, plan.shape)
    indices = plan.indices
    batch = Batch(images, sizes, Targets(*map(sent, plan.targets)))
    return LoadedBatch(batch, torch.from_numpy(indices), torch.from_numpy(split.sizes[indices]))
