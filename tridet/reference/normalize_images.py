"""From padded pixels to a network's input."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.reference.precision import widen


def normalize_images(
    images: Tensor,
    image_sizes: Tensor,
    scales: Sequence[float],
    shifts: Sequence[float],
    size: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """`images * scales + shifts` per channel inside each image's size, and zero from there to `size`."""
    batch, channels, height, width = images.shape
    device, wide = images.device, widen(images.new_empty(0)).dtype
    # Whole rows at a time: PyTorch is slow to broadcast over three channels.
    scale, shift = torch.tensor([scales, shifts], dtype=wide).to(device, non_blocking=True).repeat(1, width)
    rows = images.permute(0, 2, 3, 1).to(wide, memory_format=torch.contiguous_format, copy=True).flatten(2)
    rows = rows.mul_(scale).add_(shift)
    below = torch.arange(height, device=device)[:, None] >= image_sizes[:, 0, None, None]
    beside = torch.arange(width * channels, device=device) >= image_sizes[:, 1, None, None] * channels
    rows = rows.masked_fill_(below | beside, 0).to(dtype)
    if (size[0], size[1]) != (height, width):
        rows = torch.nn.functional.pad(rows, (0, (size[1] - width) * channels, 0, size[0] - height))
    return rows.view(batch, size[0], size[1], channels).permute(0, 3, 1, 2)
