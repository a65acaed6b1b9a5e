"""Recolouring, resizing, flipping, cropping, tiling and normalising a batch of images in one pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.cpu.augment import augment_images as cpu
from tridet.cpu.augment.augment_images import HostPatch, Pixels, draw_image, resize_pixels
from tridet.ops.checks import check_tensor
from tridet.ops.op import Op
from tridet.reference.augment import augment_images as reference

# The loaders call the host's form on their own threads, one image at a time, whichever backend is forced.
__all__ = ["HostPatch", "Pixels", "augment_images", "draw_image", "resize_pixels"]

_DTYPES = (torch.uint8, torch.float32, torch.float16, torch.bfloat16)


def _batch(
    pixels: Tensor, patches: Tensor, *_: Tensor, size: Sequence[int], dtype: torch.dtype, **__: object
) -> Tensor:
    height, width = size
    strides = height * width * 3, 1, width * 3, 3
    return pixels.new_empty_strided((patches.shape[0], 3, height, width), strides, dtype=dtype)


_augment_images = Op(
    "augment.augment_images.augment_images", reference.augment_images, _batch, cpu=cpu.augment_images, reads_values=True
)


def augment_images(
    pixels: Tensor,
    patches: Tensor,
    colours: Tensor,
    image_sizes: Tensor,
    size: Sequence[int],
    dtype: torch.dtype = torch.uint8,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Tensor:
    """Put each of B images together from P patches, as a channels-last batch that is padded with zeros to `size`.

    A patch is a window of `pixels` that is recoloured, resized bilinearly with antialiasing, flipped, and put in its
    place. A later patch covers an earlier one, and an image is grey where it has none. A patch that is empty, or
    whose window is not all within `pixels`, is left out.

    Args:
        pixels: [N, 3] uint8: decoded RGB images, row after row and end to end.
        patches: [B, P, 9] int64. The window's first pixel, its image's width, and its own height and width; the top,
            left, height and width of its place, which may overhang the image; and 1 to flip it left to right.
        colours: [B, P, 3, 4] float32: for each channel, the weights of red, green and blue, and an offset.
        image_sizes: [B, 2] int64: each image's height and width before padding.
        dtype: uint8, or a float type for values from 0 to 1, which `mean` and `std` then normalise.
    """
    check_tensor("pixels", pixels, ("N", 3))
    check_tensor("patches", patches, ("B", "P", len(reference.Patch._fields)), pixels)
    check_tensor("colours", colours, (*patches.shape[:2], 3, 4), pixels)
    check_tensor("image_sizes", image_sizes, (patches.shape[0], 2), pixels)
    given = pixels.dtype, patches.dtype, colours.dtype, image_sizes.dtype
    if given != (torch.uint8, torch.int64, torch.float32, torch.int64):
        raise TypeError(
            f"pixels, patches, colours and image_sizes must be uint8, int64, float32 and int64, got {given}"
        )
    if dtype not in _DTYPES:
        raise TypeError(f"dtype must be uint8, float32, float16 or bfloat16, got {dtype}")
    if len(size) != 2 or min(size) < 1 or max(size) > reference.LONGEST_SIDE:
        raise ValueError(f"size must be a height and a width from 1 to {reference.LONGEST_SIDE}, got {list(size)}")
    if dtype == torch.uint8 and (mean is not None or std is not None):
        raise ValueError("mean and std need a float dtype")
    mean = (0, 0, 0) if mean is None else mean
    std = (1, 1, 1) if std is None else std
    if not len(mean) == len(std) == 3 or min(std) <= 0:
        raise ValueError(f"mean and std must have 3 values each, and std must be positive, got {mean} and {std}")
    full = 1 if dtype == torch.uint8 else 255
    return _augment_images(
        pixels.contiguous(),
        patches.contiguous(),
        colours.detach().contiguous(),
        image_sizes.contiguous(),
        size=tuple(size),
        scales=tuple(1 / (full * deviation) for deviation in std),
        shifts=tuple(-centre / deviation for centre, deviation in zip(mean, std)),
        dtype=dtype,
    )
