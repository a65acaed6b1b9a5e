"""Where the parts of decoded images go in a training batch, and where that puts their boxes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.core.structures import IGNORED
from tridet.data.split import Split

LEAST_VISIBLE = 0.3  # of a box's area; an object that is cut to less becomes a region to ignore
MOSAIC_CUTS = (0.25, 0.75)  # the shares of a side between which a mosaic is cut
_QUADRANTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)  # whether each is below the cut, and right of it


class Rectangles(NamedTuple):
    corners: NDArray[np.int64]  # [..., 2] top and left
    sizes: NDArray[np.int64]  # [..., 2] height and width


class Patches(NamedTuple):
    """B images of P patches each. A patch is a window of a source, resized to a place that the image's frame crops."""

    images: NDArray[np.int64]  # [B, P] into the split
    sources: NDArray[np.int64]  # [B, P]
    source_sizes: NDArray[np.int64]  # [B, P, 2]
    windows: NDArray[np.int64]  # [B, P, 4] top, left, height and width in the source
    places: NDArray[np.int64]  # [B, P, 4] likewise in the frame; empty for a patch that is not used
    flips: NDArray[np.bool_]  # [B, P]
    colours: NDArray[np.float32]  # [B, P, 3, 4]

    def used(self) -> NDArray[np.bool_]:
        """[B, P]."""
        return self.places[..., 2] * self.places[..., 3] > 0


class PlacedBoxes(NamedTuple):
    """The M boxes of a batch, image after image."""

    slots: NDArray[np.int64]  # [M] the image of the batch that each is in
    boxes: NDArray[np.float32]  # [M, 4]
    labels: NDArray[np.int64]  # [M]


def mosaic_cells(frames: NDArray[np.int64], is_mosaic: NDArray[np.bool_], draws: NDArray[np.float64]) -> Rectangles:
    """[B, 4] quadrants of each frame. Where it is no mosaic, the first is all of it and the others are empty."""
    least, most = MOSAIC_CUTS
    cuts = np.ceil(frames * np.where(is_mosaic[:, None], least + (most - least) * draws, 1)).astype(np.int64)[:, None]
    return Rectangles(np.where(_QUADRANTS, cuts, 0), np.where(_QUADRANTS, frames[:, None] - cuts, cuts))


def corners_around(
    boxes: NDArray[np.float64], room: NDArray[np.int64], cell_sizes: NDArray[np.int64], shifts: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Where to put each image in its cell, so that this xyxy box lies in the cell, or covers it if it is larger."""
    at_start = -boxes[..., [1, 0]]
    at_end = cell_sizes - boxes[..., [3, 2]]
    corners = np.rint(at_start + shifts * (at_end - at_start)).astype(np.int64)
    return corners.clip(np.minimum(room, 0), np.maximum(room, 0))


def windows_and_places(
    zoomed: Rectangles, cells: Rectangles, source_sizes: NDArray[np.int64], is_cut: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The patches that show the `zoomed` images, whose corners count from those of their cells.

    Where `is_cut`, the window has only the source's pixels that the cell shows. Any other is all of its source.
    """
    first = np.where(is_cut, np.maximum(-zoomed.corners, 0), 0)
    last = np.where(is_cut, np.minimum(cells.sizes - zoomed.corners, zoomed.sizes), zoomed.sizes)
    scale = source_sizes / zoomed.sizes
    window_corners = np.minimum(np.rint(first * scale), source_sizes - 1)
    window_sizes = np.maximum(np.rint(last * scale) - window_corners, 1)
    windows = np.concatenate([window_corners, window_sizes], axis=-1).astype(np.int64)
    place_sizes = np.where(cells.sizes > 0, last - first, 0)
    return windows, np.concatenate([cells.corners + zoomed.corners + first, place_sizes], axis=-1)


def placed_boxes(split: Split, patches: Patches, frames: NDArray[np.int64], is_cut: NDArray[np.bool_]) -> PlacedBoxes:
    """The boxes that the patches show, cut to them. Crowds, difficult boxes and mostly hidden objects are `IGNORED`.

    In the images that `is_cut` marks, an object that is larger than the frame need only fill enough of the frame.
    """
    # Each patch maps its image's own y and x to `value * gain + offset`.
    place_corners, place_sizes = patches.places[..., :2], patches.places[..., 2:]
    zoom = place_sizes / patches.windows[..., 2:]
    gain = zoom * patches.source_sizes / split.sizes[patches.images]
    offset = -zoom * patches.windows[..., :2]
    gain[patches.flips, 1] *= -1
    offset[patches.flips, 1] = place_sizes[patches.flips, 1] - offset[patches.flips, 1]
    lowest = np.maximum(place_corners, 0)
    highest = np.minimum(place_corners + place_sizes, frames[:, None])
    maps = np.stack([gain, offset + place_corners, lowest, highest])[..., ::-1].reshape(4, -1, 2)

    starts = split.starts[patches.images].ravel()
    counts = (split.starts[patches.images + 1].ravel() - starts) * patches.used().ravel()
    owners = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(owners)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
    gain, offset, lowest, highest = maps.repeat(counts, axis=1)
    boxes = split.boxes[rows]
    one, other = boxes[:, :2] * gain + offset, boxes[:, 2:] * gain + offset
    first = np.maximum(np.minimum(one, other), lowest).astype(np.float32)
    last = np.minimum(np.maximum(one, other), highest).astype(np.float32)

    slots = owners // patches.images.shape[1]
    whole, shown = np.abs(other - one), last - first
    largest_areas = np.where(is_cut, frames.prod(axis=1), np.inf)
    needed = LEAST_VISIBLE * np.minimum(whole[:, 0] * whole[:, 1], largest_areas[slots])
    ignored = split.crowd[rows] | split.difficult[rows] | (shown[:, 0] * shown[:, 1] < needed)
    keep = (shown[:, 0] > 0) & (shown[:, 1] > 0)
    labels = np.where(ignored, IGNORED, split.labels[rows])
    return PlacedBoxes(slots[keep], np.concatenate([first[keep], last[keep]], axis=1), labels[keep])
