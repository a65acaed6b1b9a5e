"""Normalising, masking, padding and casting a batch of images in one pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.ops.checks import check_tensor
from tridet.ops.op import Op
from tridet.reference.layers import normalize_images as reference

LARGEST = 2**31 - 2**13  # values in one image


def _batch(
    images: Sequence[Tensor], image_sizes: Tensor | None, *, size: Sequence[int], dtype: torch.dtype, **_: object
) -> Tensor:
    count = len(images) if image_sizes is None else image_sizes.shape[0]
    channels = images[0].shape[-3]
    height, width = size
    strides = height * width * channels, 1, width * channels, channels
    return images[0].new_empty_strided((count, channels, height, width), strides, dtype=dtype)


_normalize_images = Op("layers.normalize_images.normalize_images", reference.normalize_images, _batch)


def normalize_images(
    images: Tensor | Sequence[Tensor],
    image_sizes: Tensor | None,
    mean: Sequence[float],
    std: Sequence[float],
    size: Sequence[int],
    dtype: torch.dtype = torch.float32,
    *,
    resize_to: Sequence[Sequence[int]] | None = None,
) -> Tensor:
    """`(images - mean) / std` inside each image and zero from there to `size`, channels-last. uint8 counts to 255.

    Args:
        images: Padded [B, C, H, W], or a list of [C, H, W].
        image_sizes: [B, 2]: each padded image's own height and width. None for a list.
        resize_to: For a list, the height and width that each image gets first, bilinearly.
    """
    first = images if isinstance(images, Tensor) else images[0]
    shapes = [images.shape[1:]] if isinstance(images, Tensor) else [image.shape for image in images]
    if resize_to is not None and (image_sizes is not None or len(resize_to) != len(images)):
        raise ValueError("resize_to goes with a list of images, and needs a height and a width for each")
    for index, shape in enumerate(shapes):
        resized = shape[1:] if resize_to is None else resize_to[index]
        if len(shape) != 3 or not shape[0] == len(mean) == len(std) or resized[0] > size[0] or resized[1] > size[1]:
            raise ValueError(f"an image of {list(shape)} does not fit {len(mean)} means and a size of {list(size)}")
        if resize_to is not None and 0 in (*shape, *resized):
            raise ValueError(f"an image of {list(shape)} cannot be resized to {list(resized)}")
        if max(size[0] * size[1], shape[1] * shape[2]) * len(mean) > LARGEST:
            raise ValueError(f"an image must have fewer than 2^31 values, got {list(shape)} padded to {list(size)}")
    full = 255 if first.dtype == torch.uint8 else 1
    if isinstance(images, Tensor) and image_sizes is not None:
        check_tensor("image_sizes", image_sizes, (images.shape[0], 2), first)
        images, image_sizes = [images], image_sizes.long().contiguous()
    elif image_sizes is not None:
        raise ValueError("image_sizes goes with a padded [B, C, H, W] batch, not with a list")
    images = list(images)
    if any(image.device != first.device for image in images):
        raise ValueError(f"the images are on several devices: {[str(image.device) for image in images]}")
    differentiated = torch.is_grad_enabled() and any(image.requires_grad for image in images)
    normalize = reference.normalize_images if differentiated or dtype == torch.float64 else _normalize_images
    return normalize(
        images,
        image_sizes,
        scales=[1 / (full * deviation) for deviation in std],
        shifts=[-centre / deviation for centre, deviation in zip(mean, std)],
        size=tuple(size),
        dtype=dtype,
        resize_to=resize_to,
    )
