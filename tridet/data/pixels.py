"""Pixels of any depth and with any channels, as 8-bit RGB."""

from __future__ import annotations

import warnings
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

DeepValues = NDArray[np.integer]  # [H, W] or [H, W, C], of more than 8 bits

# The 16-bit values that become 0 and 255, or a rule that finds them in each image:
# - "bit_depth": 0 and the limit of the fewest bits (8, 10, 12, 14 or 16) that hold the image's values.
# - "stretch": the image's darkest and brightest values. It turns an empty frame's noise into texture.
PixelRange = tuple[int, int] | Literal["bit_depth", "stretch"]
FULL_RANGE = (0, 2**16 - 1)
_STRIP_PIXELS = 2**20
_MOST_CLIPPED = 0.9  # the share of an image's values that may lie outside the pixel range without a warning
_LEAST_CLEAR = 0.05  # the share of an image that is wholly clear around a cut-out, however soft its edges are


def rgb_of_deep(values: DeepValues, pixel_range: PixelRange) -> Image.Image:
    """16-bit grey, RGB or RGBA values as an 8-bit RGB image."""
    colours = colour_channels(values)
    low, high = _limits(colours, pixel_range)
    pixels = np.empty(colours.shape, np.uint8)
    clipped = 0
    for rows in strips(*colours.shape[:2]):
        levels = ((colours[rows].astype(np.float32) - low) * (255 / (high - low))).round()
        pixels[rows] = levels.clip(0, 255)
        clipped += int(np.count_nonzero(pixels[rows] != levels))
    if clipped > _MOST_CLIPPED * pixels.size:
        warnings.warn(
            f"a 16-bit image lies almost wholly outside the values {low} to {high}, so it turns black or white. "
            "If it is from another camera, give its range with --pixel-range (in Python, pixel_range)",
            stacklevel=1,
        )
    image = Image.fromarray(pixels)
    if values.shape[2:] == (4,) and is_mask(alpha := Image.fromarray((values[..., 3] >> 8).astype(np.uint8))):
        image.putalpha(alpha)
    return rgb_of(image)


def rgb_of(image: Image.Image) -> Image.Image:
    """An image of 8 bits or of floats, in any mode, as RGB."""
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        if values.min() < 0 or values.max() > 1:
            raise ValueError("its pixels are floats outside 0 to 1; convert it to 8 or 16 bits")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        may_be_a_band = image.format == "TIFF"  # where infrared is 0 wherever there is no data
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if is_mask(alpha) or (_is_cut_out(alpha) and not may_be_a_band):
            # The colour under a clear pixel is arbitrary, and no annotator saw it.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def is_mask(channel: Image.Image) -> bool:
    """Whether a fourth channel is a mask: opaque somewhere, and mostly either opaque or clear.

    Programs also store infrared, depth and padding there, and most of them declare it as alpha all the same.
    """
    counts = channel.histogram()
    return counts[255] > 0 and 2 * (counts[0] + counts[255]) >= sum(counts)


def _is_cut_out(alpha: Image.Image) -> bool:
    """Whether some of the image is wholly clear. The rest may be translucent, as a shadow or a brush stroke is."""
    counts = alpha.histogram()
    return _LEAST_CLEAR <= counts[0] / sum(counts) < 1


def colour_channels(values: DeepValues) -> DeepValues:
    return values[..., :3] if values.ndim == 3 else values


def extremes(colours: DeepValues) -> tuple[int, int]:
    """The darkest and the brightest level that 2x2 pixels reach together, which no dead or hot pixel or column does."""
    if min(colours.shape[:2]) < 2:
        return int(colours.min()), int(colours.max())
    darkest, brightest = [], []
    for rows in strips(len(colours) - 1, colours.shape[1]):
        upper, lower = colours[:-1][rows], colours[1:][rows]
        corners = np.stack([upper[:, :-1], upper[:, 1:], lower[:, :-1], lower[:, 1:]])
        darkest.append(corners.max(axis=0).min())
        brightest.append(corners.min(axis=0).max())
    return int(min(darkest)), int(max(brightest))


def strips(height: int, width: int) -> list[slice]:
    """An image's rows, a few at a time, so that work on a large image needs no temporary copy of all of it."""
    rows = max(1, _STRIP_PIXELS // width)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def _limits(colours: DeepValues, pixel_range: PixelRange) -> tuple[int, int]:
    if pixel_range == "bit_depth":
        bits = max(8, extremes(colours)[1].bit_length())
        return 0, 2 ** (bits + bits % 2) - 1
    if pixel_range == "stretch":
        low, high = int(colours.min()), int(colours.max())
        return (low, high) if low < high else FULL_RANGE
    if isinstance(pixel_range, str) or pixel_range[0] >= pixel_range[1]:
        raise ValueError(f"pixel_range must be a darker value and then a brighter one, got {pixel_range!r}")
    return pixel_range
