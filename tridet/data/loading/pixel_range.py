"""The range of values in a data set's 16-bit images, by which all of them are scaled alike."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tridet.data.errors import DataError
from tridet.data.images import read_deep_values
from tridet.data.pixels import PixelRange, colour_channels, extremes
from tridet.data.split import Split

_DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".ppm", ".pgm")
_SAMPLED_IMAGES = 100
_OUTLIERS = 0.02  # the share of images that may exceed the range at each end, as a blank or a blinded frame does


def measure_pixel_range(split: Split, earlier: PixelRange = "bit_depth") -> PixelRange:
    """The darkest and the brightest value of the split's 16-bit images, from a sample of those with objects.

    The `earlier` range, such as that of a model to fine-tune, stays if there is no such image or if it still fits.
    """
    with_objects = np.flatnonzero(split.object_counts()).tolist()
    files = [split.files[index] for index in with_objects] or list(split.files)
    files = [file for file in files if file.lower().endswith(_DEEP_SUFFIXES)]
    levels = []
    for file in files[:: 1 + len(files) // _SAMPLED_IMAGES]:
        with suppress(DataError):  # which `check_images` reports, together with all the others
            if (values := read_deep_values(file)) is not None:
                levels.append(extremes(colour_channels(values)))
    if not levels:
        return earlier
    lows, highs = np.sort(levels, axis=0).T
    outliers = int(_OUTLIERS * len(levels))
    measured = int(lows[outliers]), int(highs[-1 - outliers])
    return measured if measured[0] < measured[1] and not _still_fits(earlier, measured) else earlier


def _still_fits(earlier: PixelRange, measured: tuple[int, int]) -> bool:
    """Whether the earlier range covers nine tenths of the measured one, and is at most twice as wide."""
    if isinstance(earlier, str):
        return False
    width = measured[1] - measured[0]
    overlap = min(earlier[1], measured[1]) - max(earlier[0], measured[0])
    return overlap >= 0.9 * width and earlier[1] - earlier[0] <= 2 * width
