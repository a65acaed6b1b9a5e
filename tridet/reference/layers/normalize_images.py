"""From pixels to a network's input."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def normalize_images(
    images: Sequence[Tensor],
    image_sizes: Tensor | None,
    *,
    scales: Sequence[float],
    shifts: Sequence[float],
    size: Sequence[int],
    dtype: torch.dtype,
    resize_to: Sequence[Sequence[int]] | None,
) -> Tensor:
    """`images * scales + shifts` per channel inside each image, and zero from there to `size`; channels-last.

    Args:
        images: Each [C, H, W]; or a single padded [B, C, H, W], with `image_sizes`.
        image_sizes: [B, 2]: each padded image's own height and width.
        resize_to: For [C, H, W] images, the height and width that each gets first, bilinearly.
    """
    height, width = size
    wide = torch.promote_types(dtype, torch.float32)
    padded = []
    for index, image in enumerate(images):
        image = image.to(wide)
        if resize_to is not None:
            image = F.interpolate(image[None], tuple(resize_to[index]), mode="bilinear")[0]
        padding = (0, width - image.shape[-1], 0, height - image.shape[-2])
        channels = [F.pad(x * scale + shift, padding) for x, scale, shift in zip(image.unbind(-3), scales, shifts)]
        if image_sizes is not None:
            above = torch.arange(height, device=image.device)[:, None] < image_sizes[:, 0, None, None]
            inside = above & (torch.arange(width, device=image.device) < image_sizes[:, 1, None, None])
            channels = [channel.where(inside, 0) for channel in channels]
        padded.append(torch.stack(channels, -3))
    batch = torch.stack(padded) if image_sizes is None else padded[0]
    return batch.to(dtype).contiguous(memory_format=torch.channels_last)
