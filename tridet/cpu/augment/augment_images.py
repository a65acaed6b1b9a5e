"""Augmentation on the host. It works on bytes, so its pixels are within two levels of the reference's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tridet.reference.augment.augment_images import GREY, Patch, overlap
from tridet.reference.layers.normalize_images import normalize_images

Pixels = NDArray[np.uint8]  # [H, W, 3]
_UNCHANGED_COLOURS = np.eye(3, 4, dtype=np.float32)
_PIXELS_AT_ONCE = 14_000  # whose floats stay in the cache, and whose product BLAS gives to no other thread


class HostPatch(NamedTuple):
    window: Pixels
    place: Sequence[int]  # top, left, height and width
    flip: bool
    colours: NDArray[np.float32]  # [3, 4]


def draw_image(target: Pixels, size: Sequence[int], patches: Iterable[HostPatch]) -> None:
    """Overwrite `target` with an image of this height and width, and with zeros to its right and below."""
    image = target[: size[0], : size[1]]
    target[: size[0], size[1] :] = 0
    target[size[0] :] = 0
    is_blank = True
    for window, (top, left, height, width), flip, colours in patches:
        rows, rows_of_place = overlap(top, height, image.shape[0])
        columns, columns_of_place = overlap(left, width, image.shape[1])
        if is_blank and image[rows, columns].shape != image.shape:
            image[:] = GREY
        is_blank = False
        flips_first = flip and window.shape[0] * window.shape[1] < height * width  # where there are fewer pixels
        window = _recoloured(window, colours, _rows_read(rows_of_place, height, len(window)))
        drawn = resize_pixels(_flipped(window) if flips_first else window, (height, width))
        image[rows, columns] = (_flipped(drawn) if flip and not flips_first else drawn)[rows_of_place, columns_of_place]
    if is_blank:
        image[:] = GREY


def _flipped(pixels: Pixels) -> Pixels:
    return torch.from_numpy(pixels).flip(1).numpy()  # NumPy would copy byte by byte


def _rows_read(shown: slice, height: int, window_height: int) -> range:
    """The rows of a window that go into these rows of its place."""
    scale = window_height / height
    reach = max(scale, 1) + 1
    return range(max(0, int(shown.start * scale - reach)), min(window_height, int(shown.stop * scale + reach)))


def resize_pixels(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Bilinearly, with antialiasing."""
    if pixels.shape[:2] == size:
        return pixels
    # With the batch dimension added first the strides say channels-last, which PyTorch resizes three times as fast.
    source = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    return F.interpolate(source, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def _recoloured(pixels: Pixels, colours: NDArray[np.float32], rows: range) -> Pixels:
    """Only these `rows` of the result are set."""
    if np.array_equal(colours, _UNCHANGED_COLOURS):
        return pixels
    height, width, _ = pixels.shape
    weights = np.zeros((6, 6), np.float32)  # for two pixels at a time, which BLAS multiplies faster than one
    weights[:3, :3] = weights[3:, 3:] = colours[:, :3].T
    offsets = np.tile(colours[:, 3] + 0.5, width)  # the half turns the cast to bytes into rounding
    result = np.empty((height, 3 * width), np.uint8)
    step = 2 * max(1, _PIXELS_AT_ONCE // (2 * width))
    for top in rows[::step]:
        band = pixels[top : top + step].astype(np.float32)
        side = 3 if band.size % 6 else 6
        band = (band.reshape(-1, side) @ weights[:side, :side]).reshape(-1, 3 * width)
        band += offsets
        result[top : top + step] = band.clip(0, 255, out=band)
    return result.reshape(height, width, 3)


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
    targets = np.empty((len(patches), size[0], size[1], 3), np.uint8)
    images = zip(targets, image_sizes.clamp(min=0).tolist(), patches.tolist(), colours.numpy(force=True))
    for target, image_size, table, matrices in images:
        drawn = [
            HostPatch(p.window(pixels).numpy(force=True), (p.top, p.left, p.height, p.width), bool(p.flip), matrix)
            for p, matrix in zip(map(Patch._make, table), matrices)
            if p.is_drawn(len(pixels))
        ]
        draw_image(target, image_size, drawn)
    batch = torch.from_numpy(targets).to(pixels.device).permute(0, 3, 1, 2)
    if dtype == torch.uint8:
        return batch
    return normalize_images([batch], image_sizes, scales=scales, shifts=shifts, size=size, dtype=dtype, resize_to=None)
