"""The built-in augmentation: each training image is zoomed, shifted and recoloured within a frame of its usual size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tridet.core.structures import IGNORED

MOST_JITTER = 3
GREY = 114  # of the frame around an image that was made smaller
LEAST_VISIBLE = 0.3  # of a box's area; an object that is cut to less becomes a region to ignore
_LUMA = (0.299, 0.587, 0.114)


class View(NamedTuple):
    """How one image is shown in its frame."""

    zoomed: tuple[int, int]  # the whole image's height and width
    corner: tuple[int, int]  # the row and column of its first pixel in the frame: negative where it is cropped
    colours: tuple[float, ...] | None  # 3 rows of weights for red, green and blue, and an offset

    def recoloured(self, image: Image.Image) -> Image.Image:
        """Do this before the image becomes an array: converting it back would hold the GIL, and stall other threads."""
        return image if self.colours is None else image.convert("RGB", self.colours)

    def draw_into(self, pixels: NDArray[np.uint8], frame: NDArray[np.uint8]) -> None:
        """Overwrite `frame` with the zoomed image's `pixels`. Both are [H, W, 3]."""
        top, left = self.corner
        visible = pixels[max(0, -top) :, max(0, -left) :][: frame.shape[0], : frame.shape[1]]
        if visible.shape != frame.shape:
            frame[:] = GREY
        frame[max(0, top) :, max(0, left) :][: visible.shape[0], : visible.shape[1]] = visible

    def moved(
        self, boxes: NDArray[np.float64], labels: NDArray[np.int64], frame: tuple[int, int]
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The zoomed image's boxes, in the frame and cut to it, and their labels."""
        cut = (boxes + np.tile(self.corner[::-1], 2)).clip(0, np.tile(frame[::-1], 2))
        before, after = ((corners[:, 2:] - corners[:, :2]).prod(axis=1) for corners in (boxes, cut))
        return cut, np.where(after < LEAST_VISIBLE * before, IGNORED, labels)


class Jitter(NamedTuple):
    """Each amount `x` stands for a factor from `1 / (1 + x)` to `1 + x`, whose logarithm is uniform."""

    scale: float = 0.0
    color: float = 0.0  # of brightness, contrast and saturation, each on its own

    def draw(self, random: np.random.Generator, frame: tuple[int, int]) -> View:
        zoom = (1 + self.scale) ** random.uniform(-1, 1)
        height, width = (max(1, round(side * zoom)) for side in frame)
        top, left = (round(room * random.random()) for room in (frame[0] - height, frame[1] - width))
        brightness, contrast, saturation = (1 + self.color) ** random.uniform(-1, 1, 3)
        mix = saturation * np.eye(3) + (1 - saturation) * np.array(_LUMA)
        colours = np.column_stack([brightness * contrast * mix, np.full(3, brightness * (1 - contrast) * 128)])
        return View((height, width), (top, left), tuple(colours.ravel().tolist()) if self.color else None)
