"""Pasting the masks of one image or of a whole batch, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from tridet.core.precision import widen
from tridet.core.structures import upload
from tridet.ops.checks import ShapeError, check_floating, check_tensor
from tridet.ops.op import Op
from tridet.reference.instances import paste_masks as reference

MOST_PIXELS = 2**31 - 2**14  # in one image

_paste_masks = Op(
    "instances.paste_masks.paste_masks",
    reference.paste_masks,
    lambda masks, *_, length, **__: masks.new_empty(length),
    reads_values=True,
)


@overload
def paste_masks(masks: Tensor, boxes: Tensor, image_size: Sequence[int], padding: int = ...) -> Tensor: ...
@overload
def paste_masks(
    masks: Sequence[Tensor], boxes: Sequence[Tensor], image_size: Sequence[Sequence[int]], padding: int = ...
) -> list[Tensor]: ...
def paste_masks(
    masks: Tensor | Sequence[Tensor],
    boxes: Tensor | Sequence[Tensor],
    image_size: Sequence[int] | Sequence[Sequence[int]],
    padding: int = 1,
) -> Tensor | list[Tensor]:
    """Each mask resized to its box on a blank image, [N, 1, H, W], as torchvision's `paste_masks_in_image` gives it.

    For a batch, give three lists with an entry for each image. The results are then views of one tensor.
    They have the masks' dtype, or float32 under autocast.

    Args:
        masks: [N, 1, M, M].
        boxes: [N, 4], xyxy in pixels. One that is not finite, or lies outside the image, gets an empty mask.
        image_size: Height and width.
        padding: Each mask gets a border of this many zeros, and its box grows to match.
    """
    if isinstance(masks, Tensor):
        return _paste_batch([masks], [boxes], [image_size], padding)[0]  # type: ignore[list-item]
    return _paste_batch(masks, boxes, image_size, padding)  # type: ignore[arg-type]


def _paste_batch(
    masks: Sequence[Tensor], boxes: Sequence[Tensor], sizes: Sequence[Sequence[int]], padding: int
) -> list[Tensor]:
    _check(masks, boxes, sizes, padding)
    shapes = [(len(image_masks), 1, int(size[0]), int(size[1])) for image_masks, size in zip(masks, sizes)]
    planes = []
    length = 0
    for count, _, height, width in shapes:
        planes += [(length + index * height * width, height, width) for index in range(count)]
        length += count * height * width
    joined = _joined(masks)[:, 0]
    if not joined.is_meta and torch.is_autocast_enabled(joined.device.type):  # as torchvision does on a GPU
        joined = widen(joined)
    differentiated = joined.requires_grad and torch.is_grad_enabled()
    pasted = (reference.paste_masks if differentiated else _paste_masks)(
        joined,
        widen(_joined(boxes).detach()),
        upload(planes, torch.int64, joined.device).view(len(planes), 3),
        padding=padding,
        length=length,
        largest=max([height * width for _, _, height, width in shapes]),
    )
    parts = pasted.split([count * height * width for count, _, height, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return (tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))).contiguous()


def _check(masks: Sequence[Tensor], boxes: Sequence[Tensor], sizes: Sequence[Sequence[int]], padding: int) -> None:
    if not len(masks) == len(boxes) == len(sizes) > 0:
        raise ValueError(
            f"masks, boxes and image_size need an entry for each image, got {len(masks)}, {len(boxes)} and {len(sizes)}"
        )
    if not isinstance(padding, int) or padding < 0:
        raise ValueError(f"padding must be a whole number from 0 up, got {padding!r}")
    check_tensor("masks", masks[0], ("N", 1, "M", "M"))
    check_floating("masks", masks[0])
    if 0 in masks[0].shape[2:]:
        raise ShapeError(f"masks have no pixels: {list(masks[0].shape)}")
    for image_masks, image_boxes, size in zip(masks, boxes, sizes):
        check_tensor("masks", image_masks, ("N", *masks[0].shape[1:]), masks[0])
        check_tensor("boxes", image_boxes, (image_masks.shape[0], 4), masks[0])
        if len(size) != 2 or min(size[0], size[1]) < 1 or size[0] * size[1] > MOST_PIXELS:
            raise ValueError(f"image_size must be a height and a width, of under 2^31 pixels in all, got {size}")
