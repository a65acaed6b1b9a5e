"""A batch whose images are put together from recoloured, resized and flipped windows of other images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.reference.layers.normalize_images import normalize_images

GREY = 114  # of an image, wherever no patch lies
LONGEST_SIDE = 2**24  # the limit on a patch's sizes and on its place


class Patch(NamedTuple):
    """One row of the table: a window of a decoded image, and the place that it is resized to."""

    start: int  # the window's first pixel
    stride: int  # pixels from one of its rows to the next
    rows: int
    columns: int
    top: int  # the place may overhang the image, which crops it
    left: int
    height: int
    width: int
    flip: int

    def is_drawn(self, pixel_count: int) -> bool:
        """A patch is left out if it is empty, or if its window is not among the pixels."""
        sides = self.stride, self.rows, self.columns, self.height, self.width
        end = self.start + (self.rows - 1) * self.stride + self.columns
        in_range = min(sides) > 0 and max(*sides, abs(self.top), abs(self.left)) <= LONGEST_SIDE
        return in_range and self.start >= 0 and end <= pixel_count

    def window(self, pixels: Tensor) -> Tensor:
        """[rows, columns, 3] of `pixels`, which is [N, 3]."""
        return pixels[self.start :].as_strided((self.rows, self.columns, 3), (3 * self.stride, 3, 1))


def overlap(corner: int, side: int, limit: int) -> tuple[slice, slice]:
    """Along one axis, the part of a place that lies between 0 and `limit`: in the image, and in the place itself."""
    first = max(corner, 0)
    last = max(first, min(corner + side, limit))
    return slice(first, last), slice(first - corner, last - corner)


def augment_images(
    pixels: Tensor,
    patches: Tensor,
    colours: Tensor,
    image_sizes: Tensor,
    *,
    size: Sequence[int],
    scales: Sequence[float],
    shifts: Sequence[float],
    dtype: torch.dtype,
) -> Tensor:
    """[B, 3, *size], channels-last: `value * scales + shifts` inside each image, and zero outside it.

    Args:
        pixels: [N, 3] uint8.
        patches: [B, P, 9], with the fields of `Patch`. A later one covers an earlier one.
        colours: [B, P, 3, 4]: for each channel, the weights of red, green and blue, and an offset.
        image_sizes: [B, 2].
    """
    batch = torch.full((len(patches), 3, *size), GREY, dtype=torch.float64, device=pixels.device)
    for image, table, matrices in zip(batch, patches.tolist(), colours.double()):
        for patch, matrix in zip(map(Patch._make, table), matrices):
            if not patch.is_drawn(len(pixels)):
                continue
            recoloured = (patch.window(pixels).double() @ matrix[:, :3].T + matrix[:, 3]).clamp(0, 255)
            place = patch.height, patch.width
            resized = F.interpolate(recoloured.permute(2, 0, 1)[None], place, mode="bilinear", antialias=True)[0]
            if patch.flip:
                resized = resized.flip(2)
            rows, rows_of_place = overlap(patch.top, patch.height, size[0])
            columns, columns_of_place = overlap(patch.left, patch.width, size[1])
            image[:, rows, columns] = resized[:, rows_of_place, columns_of_place]
    if dtype == torch.uint8:
        batch = (batch + 0.5).floor()
    return normalize_images([batch], image_sizes, scales=scales, shifts=shifts, size=size, dtype=dtype, resize_to=None)
