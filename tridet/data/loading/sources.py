"""The decoded images that training batches are drawn from: at what sizes, and for how long they are held."""

from __future__ import annotations

import threading
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from tridet.data.images import decode, pixels_of
from tridet.data.pixels import PixelRange
from tridet.data.split import Split
from tridet.ops.augment.augment_images import Pixels, resize_pixels

LEVELS = 4  # a JPEG can be decoded whole, or at a half, a quarter or an eighth of its size
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo")


class Sources:
    """The sizes at which each image is decoded. Source `image * LEVELS + level` is one of them.

    A JPEG is read at the smallest level that is as large as it is shown, as in evaluation. Any other image has one
    level, which is halved for as long as that leaves it twice as large as it is ever shown. Nothing here depends on
    whether images are cached, so neither does a batch.

    Args:
        smallest: [N, 2] the least height and width at which each image is shown.
        largest: [N, 2] the greatest.
        one_level: Treat JPEGs as other images, since they are too large to decode more than once.
    """

    def __init__(self, split: Split, smallest: NDArray[np.int64], largest: NDArray[np.int64], one_level: bool) -> None:
        self.split = split
        has_levels = np.array([not one_level and file.lower().endswith(_JPEG_SUFFIXES) for file in split.files])
        halvings = np.log2((split.sizes / (2 * largest)).min(axis=1)).clip(0).astype(np.int64)
        factors = 2 ** np.where(has_levels[:, None], np.arange(LEVELS), halvings[:, None])[..., None]
        full = split.sizes[:, None]
        sizes = -(-full // factors)
        # Reduced decoding rounds the size up, which stretches the picture: `decode` allows half a pixel of that.
        stretch = 1 - full / (sizes * factors)
        limits = np.minimum(sizes, np.rint(0.5 / np.maximum(stretch, 1e-9))).astype(np.int64)
        limits -= limits * stretch > 0.5
        self._limits = np.where(has_levels[:, None, None] & (full >= factors), limits, 0)  # the most that each shows
        self._wanted = np.where(has_levels[:, None, None], limits, sizes).reshape(-1, 2)
        self.sizes: NDArray[np.int64] = sizes.reshape(-1, 2)

        images = np.arange(len(split))
        numbers = np.arange(len(self.sizes)).reshape(-1, LEVELS)
        used = (numbers >= self.choose(images, largest)[:, None]) & (numbers <= self.choose(images, smallest)[:, None])
        self.pixel_counts: NDArray[np.int64] = self.sizes.prod(axis=1) * used.ravel()  # 0 for a source never shown

    def choose(self, images: NDArray[np.int64], shown: NDArray[np.int64]) -> NDArray[np.int64]:
        """The source from which to show each image at its height and width in `shown`."""
        suffices = (self._limits[images] >= shown[..., None, :]).all(axis=-1)
        return images * LEVELS + (suffices * np.arange(LEVELS)).max(axis=-1)

    def read(self, source: int, pixel_range: PixelRange) -> Pixels:
        index = source // LEVELS
        labelled, wanted, size = (
            tuple(sides.tolist()) for sides in (self.split.sizes[index], self._wanted[source], self.sizes[source])
        )
        return resize_pixels(pixels_of(decode(self.split.files[index], labelled, wanted, pixel_range)), size)


class Decoded:
    """One source, which the first thread to ask for it decodes."""

    def __init__(self, sources: Sources, source: int, pixel_range: PixelRange) -> None:
        self._arguments = source, pixel_range
        self._sources = sources
        self._lock = threading.Lock()
        self._pixels: Pixels | None = None

    def pixels(self) -> Pixels:
        with self._lock:
            if self._pixels is None:
                self._pixels = self._sources.read(*self._arguments)
            return self._pixels


class HostImages:
    """The sources that the host holds. Only the thread that plans the batches may call its methods."""

    def __init__(self, sources: Sources, pixel_range: PixelRange) -> None:
        self.sources = sources
        self._pixel_range = pixel_range
        self._held: dict[int, Decoded] = {}

    def get(self, source: int) -> Decoded:
        if source not in self._held:
            self._held[source] = Decoded(self.sources, source, self._pixel_range)
        return self._held[source]

    def drop(self, source: int) -> None:
        self._held.pop(source, None)

    def keep_only(self, images: Collection[int]) -> None:
        """A source that a batch under way still needs lives until that batch is drawn."""
        self._held = {source: held for source, held in self._held.items() if source // LEVELS in images}
