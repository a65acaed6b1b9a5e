"""Padded batches: fixed shapes, with the true counts in a tensor, so that no step has to read the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BACKGROUND = -1  # in place of a box index or a label: learn that nothing is here
IGNORED = -2  # likewise: learn nothing here. As a box's label, it makes the box a region to ignore, such as a crowd


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host values as a tensor on `device`, without waiting for the work queued there."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return torch.tensor(values, dtype=dtype, device="cpu").pin_memory().to(device, non_blocking=True)


def pad_rows(tensors: Sequence[Tensor], length: int) -> Tensor:
    """Stack [N_i, ...] tensors as [B, length, ...], zero-filled, in two launches at any batch size."""
    counts = [tensor.shape[0] for tensor in tensors]
    if min(counts) == length:
        return torch.stack(list(tensors))
    _, *trailing = tensors[0].shape
    zeros = tensors[0].new_zeros((length, *trailing))
    pieces: list[Tensor] = []
    for tensor, count in zip(tensors, counts):
        pieces += (tensor,) if count == length else (tensor, zeros[count:])
    return torch.cat(pieces).view(len(tensors), length, *trailing)


class Targets(NamedTuple):
    """The objects in a batch of images. Rows from `counts[i]` on are padding, and may hold anything."""

    boxes: Tensor  # [B, N, 4], xyxy in pixels
    labels: Tensor  # [B, N], integers: a class, or `IGNORED` for a region that is neither object nor background
    counts: Tensor  # [B], integers

    @classmethod
    def from_list(cls, targets: Sequence[Mapping[str, Tensor]], max_boxes: int | None = None) -> Targets:
        """Pad torchvision's `{"boxes": [N, 4], "labels": [N]}` dicts to `max_boxes` rows, or to the longest."""
        if len(targets) == 0:
            raise ValueError("targets is empty: give one dict per image")
        boxes, labels = zip(*[checked_target(index, target) for index, target in enumerate(targets)])
        counts = [rows.shape[0] for rows in boxes]
        length = max(1, *counts) if max_boxes is None else max_boxes
        if max(counts) > length:
            raise ValueError(f"an image has {max(counts)} boxes, more than max_boxes={length}")
        padded = pad_rows(boxes, length)
        if padded.dtype != torch.float64:
            padded = padded.float()
        return cls(padded, pad_rows(labels, length).long(), upload(counts, torch.int64, padded.device))

    def to_list(self) -> list[dict[str, Tensor]]:
        """torchvision's form. Reads the counts from the device."""
        return _unpad(self.counts, boxes=self.boxes, labels=self.labels)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Targets:
        return Targets(*(tensor.to(device, non_blocking=non_blocking) for tensor in self))


class FlatTargets(NamedTuple):
    """A batch's objects in one list, in any order. A row whose image is not in the batch is padding."""

    boxes: Tensor  # [T, 4], xyxy in pixels
    labels: Tensor  # [T], integers, as in `Targets`
    image_index: Tensor  # [T], integers


class Detections(NamedTuple):
    """Scored boxes, best first. Rows from `counts[i]` on are padding: zero boxes and scores, label -1."""

    boxes: Tensor  # [B, N, 4] float32, xyxy in the batch's pixels
    scores: Tensor  # [B, N] float32
    labels: Tensor  # [B, N] int64
    counts: Tensor  # [B] int64

    def to_list(self) -> list[dict[str, Tensor]]:
        """torchvision's form. Reads the counts from the device."""
        return _unpad(self.counts, boxes=self.boxes, scores=self.scores, labels=self.labels)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Detections:
        return Detections(*(tensor.to(device, non_blocking=non_blocking) for tensor in self))


class Proposals(NamedTuple):
    """Boxes that may hold an object, best first. Rows from `counts[i]` on are padding."""

    boxes: Tensor  # [B, R, 4] float32, xyxy in the batch's pixels
    scores: Tensor  # [B, R] float32
    counts: Tensor  # [B] int64


class Assignment(NamedTuple):
    """What each of a dense head's L locations should predict. L runs level by level, row by row."""

    box_index: Tensor  # [B, L] int64, into that image's boxes; or `BACKGROUND`, or `IGNORED`
    labels: Tensor  # [B, L] int64: that box's class; or `BACKGROUND`, or `IGNORED`
    quality: Tensor  # [B, L] float32: the target of that class's probability; 0 where there is no box


class Batch(NamedTuple):
    """Images padded at the right and bottom to one size, and their targets if known."""

    images: Tensor  # [B, 3, H, W], uint8 or floats from 0 to 1
    image_sizes: Tensor  # [B, 2] int64: height and width before padding
    targets: Targets | None = None

    @classmethod
    def from_lists(
        cls,
        images: Sequence[Tensor],
        targets: Sequence[Mapping[str, Tensor]] | Targets | None = None,
        *,
        size: tuple[int, int] | None = None,
        max_boxes: int | None = None,
    ) -> Batch:
        """Pad CHW images to `size` (height, width), or to the largest. Nothing is resized or normalised."""
        _check_images(images)
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        largest = max(height for height, _ in sizes), max(width for _, width in sizes)
        height, width = size or largest
        if largest[0] > height or largest[1] > width:
            raise ValueError(f"the images need {largest[0]}x{largest[1]} pixels, more than size={size}")
        padded = images[0].new_zeros((len(images), height, width, 3)).permute(0, 3, 1, 2)
        for slot, image in zip(padded, images):
            slot[:, : image.shape[1], : image.shape[2]] = image
        if targets is not None:
            targets = targets if isinstance(targets, Targets) else Targets.from_list(targets, max_boxes)
            targets = as_targets(targets, len(images), padded.device)
        return cls(padded, upload(sizes, torch.int64, padded.device), targets)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Batch:
        return Batch(
            self.images.to(device, non_blocking=non_blocking),
            self.image_sizes.to(device, non_blocking=non_blocking),
            None if self.targets is None else self.targets.to(device, non_blocking),
        )


TargetsLike = Targets | Sequence[Mapping[str, Tensor]]


def as_targets(targets: TargetsLike, images: int | None = None, device: torch.device | None = None) -> Targets:
    """Either form of targets as checked, contiguous `Targets` with at least one row, for `images` on `device`."""
    boxes, labels, counts = targets if isinstance(targets, Targets) else Targets.from_list(targets)
    if labels.dim() != 2 or boxes.shape != (*labels.shape, 4) or counts.shape != (labels.shape[0],):
        raise ValueError(
            "Targets need boxes [B, N, 4], labels [B, N] and counts [B], "
            f"got {list(boxes.shape)}, {list(labels.shape)} and {list(counts.shape)}"
        )
    if labels.is_floating_point() or counts.is_floating_point():
        raise TypeError(f"labels and counts must be integers, got {labels.dtype} and {counts.dtype}")
    if images is not None and boxes.shape[0] != images:
        raise ValueError(f"there are {images} images but targets for {boxes.shape[0]}")
    device = device or boxes.device
    for name, tensor in (("boxes", boxes), ("labels", labels), ("counts", counts)):
        if tensor.device != device:
            raise ValueError(f"the targets' {name} are on {tensor.device}, expected {device}")
    if boxes.shape[1] == 0:
        rows = (boxes.shape[0], 1)
        boxes, labels, counts = boxes.new_zeros((*rows, 4)), labels.new_zeros(rows), torch.zeros_like(counts)
    if boxes.dtype != torch.float64:
        boxes = boxes.float()
    return Targets(boxes.detach().contiguous(), labels.long().contiguous(), counts.long().contiguous())


def real_rows(targets: Targets) -> Tensor:
    """[B, N]: which rows are not padding."""
    return torch.arange(targets.labels.shape[1], device=targets.counts.device) < targets.counts[:, None]


def unknown_label(targets: Targets, classes: int) -> Tensor:
    """Whether any box has a label that is neither a class nor `IGNORED`."""
    labels = targets.labels
    return (real_rows(targets) & (labels != IGNORED) & ((labels < 0) | (labels >= classes))).any()


def checked_target(index: int, target: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    fields = target if isinstance(target, (dict, Mapping)) else {}  # testing for `Mapping` alone is slow
    boxes, labels = fields.get("boxes"), fields.get("labels")
    if not (isinstance(boxes, Tensor) and isinstance(labels, Tensor)):
        key = "labels" if isinstance(boxes, Tensor) else "boxes"
        raise TypeError(f"targets[{index}] must be a dict with a tensor under {key!r}")
    if boxes.numel() == 0 and labels.numel() == 0:  # as `torch.tensor([])` makes them: flat and floating
        return boxes.reshape(0, 4), labels.reshape(0).long()
    if labels.dim() != 1 or boxes.shape != (labels.numel(), 4):
        raise ValueError(
            f"targets[{index}] needs boxes [N, 4] and labels [N], got {list(boxes.shape)} and {list(labels.shape)}"
        )
    if labels.is_floating_point():
        raise TypeError(f"targets[{index}]['labels'] must be integers, got {labels.dtype}")
    return boxes, labels


def _check_images(images: Sequence[Tensor]) -> None:
    if len(images) == 0:
        raise ValueError("images is empty: a batch needs at least one")
    for index, image in enumerate(images):
        if not isinstance(image, Tensor):
            raise TypeError(f"images[{index}] must be a tensor, got {type(image).__name__}")
        if image.dim() != 3 or image.shape[0] != 3 or image.numel() == 0:
            raise ValueError(f"images[{index}] must be [3, H, W], got {list(image.shape)}")
        if image.dtype != torch.uint8 and not image.is_floating_point():
            raise TypeError(f"images[{index}] must be uint8 or floating point, got {image.dtype}")
        if (image.dtype, image.device) != (images[0].dtype, images[0].device):
            raise ValueError(
                f"images[{index}] is {image.dtype} on {image.device}, "
                f"but images[0] is {images[0].dtype} on {images[0].device}"
            )


def _unpad(counts: Tensor, **fields: Tensor) -> list[dict[str, Tensor]]:
    return [
        {name: values[image, :count] for name, values in fields.items()} for image, count in enumerate(counts.tolist())
    ]
