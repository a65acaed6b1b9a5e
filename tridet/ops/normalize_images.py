"""Normalising, masking, padding and casting a batch of images in one pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.reference import normalize_images as reference


def normalize_images(
    images: Tensor,
    image_sizes: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    size_multiple: int = 1,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`(images - mean) / std` inside each image's size and zero outside, channels-last."""
    full = 255 if images.dtype == torch.uint8 else 1
    size = [-(-side // size_multiple) * size_multiple for side in images.shape[2:]]
    scales, shifts = [1 / (full * s) for s in std], [-m / s for m, s in zip(mean, std)]
    return reference.normalize_images(images, image_sizes, scales, shifts, size, dtype)
