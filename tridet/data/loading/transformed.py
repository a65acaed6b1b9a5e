"""Training batches through a user's `torchvision.transforms.v2` pipeline.

A pipeline draws from the process's global random generators. So each image seeds those, and the workers are
processes, where no other thread draws at the same time.
"""

from __future__ import annotations

import contextlib
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.ops import box_convert

from tridet.core.structures import IGNORED
from tridet.data.errors import DataError
from tridet.data.images import decode
from tridet.data.loading.batches import GroundTruth, LoadedBatch, loaded_ahead, pad_rows, resize_into, targets_of_image
from tridet.data.loading.frames import as_pil
from tridet.data.loading.painters import HostPainter, host_batch
from tridet.data.loading.schedule import TrainPlan
from tridet.data.pixels import FULL_RANGE, PixelRange
from tridet.data.records import ROUNDING
from tridet.data.split import Split
from tridet.runtime.nested import map_tensors

Transforms = Callable[[Any, dict[str, Any]], tuple[Any, Mapping[str, Any]]]
_Sample = tuple[Tensor, Tensor, Tensor]  # an image [3, H, W], its boxes and their labels
_OVERSHOOT = 0.5  # interpolation takes floats a little beyond 0 and 1, and a bicubic one by up to 0.45
_CANVAS_ROUNDING = 2  # pixels: `rotate(expand=True)` rounds each edge one way for the image, another for the boxes


def load_transformed(
    split: Split,
    plans: Iterable[TrainPlan],
    transforms: Transforms,
    workers: int,
    pin_memory: bool,
    pixel_range: PixelRange,
    cropper: HostPainter | None,
) -> Iterator[LoadedBatch]:
    """The planned batches, each in its planned shape. Memory is pinned on the caller's thread.

    The pipeline gets each whole image at its own size, or with a `cropper` the planned crop of it.
    """
    loader: DataLoader[LoadedBatch] = DataLoader(
        _Batches(split, transforms, pixel_range, cropper),
        batch_size=None,
        sampler=plans,
        num_workers=workers,
        worker_init_fn=_outlast_signals,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    for loaded in loader:
        yield map_tensors(Tensor.pin_memory, loaded) if pin_memory else loaded


def _outlast_signals(_: int) -> None:
    """Workers must live until the run has saved. Ctrl-C goes to the process group, and a scheduler's SIGTERM to all."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_terminated_by, args=[os.getppid()], daemon=True).start()


def _exit_when_terminated_by(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)


@dataclass
class _Batches(Dataset[LoadedBatch]):
    split: Split
    transforms: Transforms
    pixel_range: PixelRange
    cropper: HostPainter | None

    def __getitem__(self, plan: TrainPlan) -> LoadedBatch:
        pixels = torch.empty((len(plan.frames), *plan.shape, 3), dtype=torch.uint8, device="cpu")
        samples = map(self._whole, plan.indices.tolist()) if self.cropper is None else _crops(self.cropper, plan)
        sizes = []
        targets = []
        for slot, (sample, frame, seed) in enumerate(zip(samples, plan.frames, plan.seeds)):
            image, (boxes, labels) = self._transformed(*sample, seed)
            size = np.array([image.height, image.width])
            scale = min(min(frame) / size.min(), *(plan.shape / size))
            height, width = np.round(size * scale).clip(1).astype(int)
            resize_into(pixels.numpy()[slot], image, (height, width))
            sizes.append((height, width))
            limits = np.tile([width, height], 2)
            targets.append(((boxes * limits / np.tile(size[::-1], 2)).clip(max=limits), labels))
        rows = max(plan.targets[1].shape[1], *(len(labels) for _, labels in targets))
        return host_batch(self.split, plan.indices, pixels, np.array(sizes), pad_rows(targets, rows), pin_memory=False)

    def _whole(self, index: int) -> _Sample:
        size = tuple(self.split.sizes[index].tolist())
        image = tv_tensors.Image(decode(self.split.files[index], size, pixel_range=self.pixel_range))
        boxes, labels = map(torch.from_numpy, targets_of_image(self.split, index, size))
        return image, boxes.float(), labels

    def _transformed(self, image: Tensor, boxes: Tensor, labels: Tensor, seed: int) -> tuple[Image.Image, GroundTruth]:
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=tuple(image.shape[1:]))
        with _seeded(seed):
            result = self.transforms(tv_tensors.Image(image), {"boxes": boxes, "labels": labels})
        return _checked(result, len(self.split.classes))


def _crops(cropper: HostPainter, plan: TrainPlan) -> Iterator[_Sample]:
    [loaded] = loaded_ahead([cropper.start(plan)], len(plan.frames), workers=0)
    for image, (height, width), boxes, labels, count in zip(loaded.batch.images, plan.frames, *plan.targets):
        yield image[:, :height, :width], torch.from_numpy(boxes[:count]), torch.from_numpy(labels[:count])


def _checked(result: object, classes: int) -> tuple[Image.Image, GroundTruth]:
    match result:
        case [image, {"boxes": Tensor() as boxes, "labels": Tensor() as labels}]:
            pass
        case _:
            raise TypeError("transforms must return an image, and a dict with tensors of boxes and labels")
    if boxes.shape != (len(labels), 4):
        raise ValueError(
            f"transforms gave boxes of shape {list(boxes.shape)} for {len(labels)} labels: "
            "each label needs one upright box, of 4 numbers"
        )
    if unknown := set(labels.tolist()) - {IGNORED, *range(classes)}:
        raise ValueError(f"transforms gave the label {unknown.pop()}: labels are 0 to {classes - 1}, or {IGNORED}")
    picture = _picture(image)
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        if np.abs(np.subtract(boxes.canvas_size, (picture.height, picture.width))).max() > _CANVAS_ROUNDING:
            raise ValueError(
                f"transforms gave an image of size {(picture.height, picture.width)}, but boxes on a canvas of "
                f"{tuple(boxes.canvas_size)}: a step that resizes, crops or pads one must do so to both"
            )
        boxes = box_convert(boxes.as_subclass(Tensor), boxes.format.name.lower(), "xyxy")
    if not boxes.isfinite().all():
        raise ValueError(f"transforms gave a box that is not finite: {boxes[~boxes.isfinite().all(1)][0].tolist()}")
    # A crop can leave a sliver in the first pixel too, but that begins at the image's corner.
    if boxes.numel() and boxes.abs().max() <= 1 + ROUNDING and (boxes[:, :2] > 0).all(1).any():
        raise ValueError("transforms gave boxes that all lie in the first pixel: give pixels, not fractions")
    return picture, (boxes.double().numpy(), labels.numpy())


def _picture(image: object) -> Image.Image:
    if isinstance(image, Tensor) and image.is_floating_point():
        clamped = image.clamp(0, 1)
        if not ((image - clamped).abs() <= _OVERSHOOT).all():
            raise DataError(
                f"transforms gave pixels from {image.min():.3g} to {image.max():.3g}, and floats must be from 0 to 1. "
                "Give ToDtype scale=True, and leave Normalize out, since the model normalises its input"
            )
        image = clamped
    try:
        return as_pil(image, FULL_RANGE).convert("RGB")
    except DataError as error:
        raise DataError(f"after transforms, {error}") from None


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """PyTorch's, NumPy's and Python's global generators, which are as before afterwards."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
