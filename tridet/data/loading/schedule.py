"""What each training batch shows, as a pure function of the seed and its number. No pixel is touched here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.data.loading.batches import PaddedRows
from tridet.data.loading.epochs import Crops, Framing, Visit, WholeImages
from tridet.data.loading.jitter import DRAWS, Jitter
from tridet.data.loading.patches import (
    Patches,
    PlacedBoxes,
    Rectangles,
    corners_around,
    mosaic_cells,
    placed_boxes,
    windows_and_places,
)
from tridet.data.loading.sources import Sources
from tridet.data.split import Split, starts_of

CROPS_ON_OBJECTS = 0.75  # the others lie anywhere, and so mostly on background
_FEWEST_ROWS = 32


class TrainPlan(NamedTuple):
    """One batch, before any of it is read."""

    shape: tuple[int, int]  # after padding
    frames: NDArray[np.int64]  # [B, 2] each image's height and width before padding
    patches: Patches
    targets: PaddedRows
    seeds: list[int]  # for a user's transforms
    held: frozenset[int]  # the images that the next batches are drawn from too

    @property
    def indices(self) -> NDArray[np.int64]:
        """[B] the image whose turn it is. In a mosaic, it is that of the first quadrant."""
        return self.patches.images[:, 0].copy()


class _Drawn(NamedTuple):
    """The random choices for B images of P patches."""

    images: NDArray[np.int64]  # [B, P]
    flips: NDArray[np.bool_]  # [B, P]
    jitter: NDArray[np.float64]  # [B, P, DRAWS]
    cells: Rectangles  # [B, P] the part of the frame that each image may fill
    is_cut: NDArray[np.bool_]  # [B] whether it is a crop or a mosaic


class TrainSchedule:
    """Batch number to `TrainPlan`. Plans are drawn for the joint batch of all ranks.

    The order of the random draws is fixed, since a paused run of any version must go on with its own batches.
    """

    def __init__(
        self, split: Split, order: WholeImages | Crops, seed: int, flip: bool, jitter: Jitter, mosaic: float
    ) -> None:
        self._split = split
        self._order = order
        self._seed = seed
        self._flip = flip
        self._jitter = jitter
        self._mosaic = mosaic
        self._crops = isinstance(order, Crops)
        smallest = jitter.zoomed(order.smallest, np.zeros(DRAWS))
        largest = jitter.zoomed(order.largest, np.ones(DRAWS))
        self.sources = Sources(split, smallest, largest, one_level=self._crops)
        self._box_counts = split.box_counts()
        self._objects = np.flatnonzero(split.is_object())
        self._object_starts = starts_of(split.object_counts())
        self._lengths = [_FEWEST_ROWS] if self._crops else _box_rows(int(self._box_counts.max()))

    def plans(self, start: int, stop: int, share: slice, mosaic_until: int | None = None) -> Iterator[TrainPlan]:
        """One rank's `share` of the batches from `start` to before `stop`."""
        visits: list[Visit] = []
        for step in range(start, stop):
            epoch, position = divmod(step, self._order.steps)
            if position == 0 or not visits:
                visits = self._order.epoch(self._random(epoch, 0))
            with_mosaic = self._mosaic > 0 and (mosaic_until is None or step < mosaic_until)
            yield self._plan(self._random(epoch, 1 + position), visits[position], with_mosaic, share)

    def _random(self, epoch: int, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed % 2**64, spawn_key=(epoch, stream)))

    def _plan(self, random: np.random.Generator, visit: Visit, with_mosaic: bool, share: slice) -> TrainPlan:
        count = len(visit.indices)
        framing = self._order.framing(random, visit)
        flips = self._draw_flips(random, (count, 1))
        jitter = random.random((count, 1, DRAWS)) if any(self._jitter) or with_mosaic else np.zeros((count, 1, DRAWS))
        seeds = random.integers(2**32, size=count)
        cells = Rectangles(np.zeros((count, 1, 2), np.int64), framing.frames[:, None])
        drawn = _Drawn(visit.indices[:, None], flips, jitter, cells, np.full(count, self._crops))
        if with_mosaic:
            drawn = self._with_mosaics(random, drawn, visit.pool, framing.frames)
        patches = self._patches(random, drawn, framing)
        boxes = placed_boxes(self._split, patches, framing.frames, drawn.is_cut)
        least_rows = 0 if self._crops else int(self._box_counts[visit.indices].max())
        targets = self._padded(boxes, count, least_rows)
        return TrainPlan(
            framing.shape,
            framing.frames[share],
            Patches._make(field[share] for field in patches),
            (targets[0][share], targets[1][share], targets[2][share]),
            seeds[share].tolist(),
            visit.held,
        )

    def _draw_flips(self, random: np.random.Generator, shape: tuple[int, int]) -> NDArray[np.bool_]:
        return (random.random(shape) < 0.5) & self._flip

    def _with_mosaics(
        self, random: np.random.Generator, drawn: _Drawn, pool: NDArray[np.int64], frames: NDArray[np.int64]
    ) -> _Drawn:
        """Three more patches for each image, which are empty unless it becomes a mosaic."""
        count = len(frames)
        is_mosaic = random.random(count) < self._mosaic
        return _Drawn(
            np.concatenate([drawn.images, pool[random.integers(len(pool), size=(count, 3))]], axis=1),
            np.concatenate([drawn.flips, self._draw_flips(random, (count, 3))], axis=1),
            np.concatenate([drawn.jitter, random.random((count, 3, DRAWS))], axis=1),
            mosaic_cells(frames, is_mosaic, random.random((count, 2))),
            drawn.is_cut | is_mosaic,
        )

    def _patches(self, random: np.random.Generator, drawn: _Drawn, framing: Framing) -> Patches:
        scaled = self._order.scaled(drawn.images, framing)
        sizes = self._jitter.zoomed(scaled, drawn.jitter)
        if self._crops:
            corners = self._crop_corners(random, drawn, sizes)
        else:
            corners = np.rint((drawn.cells.sizes - sizes) * self._jitter.shifts(drawn.jitter)).astype(np.int64)
        sources = self.sources.choose(drawn.images, sizes)
        source_sizes = self.sources.sizes[sources]
        is_cut = drawn.is_cut[:, None, None]
        windows, places = windows_and_places(Rectangles(corners, sizes), drawn.cells, source_sizes, is_cut)
        colours = self._jitter.colours(drawn.jitter)
        return Patches(drawn.images, sources, source_sizes, windows, places, drawn.flips, colours)

    def _crop_corners(self, random: np.random.Generator, drawn: _Drawn, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """Put most of the zoomed images so that one of their objects is in view, and the others anywhere."""
        room = drawn.cells.sizes - sizes
        shifts = random.random(sizes.shape)
        corners = np.rint(room * shifts).astype(np.int64)
        first = self._object_starts[drawn.images]
        counts = self._object_starts[drawn.images + 1] - first
        chosen = first + random.integers(np.maximum(counts, 1))
        aimed = (counts > 0) & (random.random(counts.shape) < CROPS_ON_OBJECTS)
        zoom = (sizes / self._split.sizes[drawn.images])[aimed]
        boxes = self._split.boxes[self._objects[chosen[aimed]]] * zoom[:, [1, 0, 1, 0]]
        corners[aimed] = corners_around(boxes, room[aimed], drawn.cells.sizes[aimed], shifts[aimed])
        return corners

    def _padded(self, placed: PlacedBoxes, images: int, least_rows: int) -> PaddedRows:
        """The box dimension has one of a few lengths, a factor of four apart, so that batches have few shapes."""
        counts = np.bincount(placed.slots, minlength=images)
        needed = max(least_rows, int(counts.max()))
        rows = next((rows for rows in self._lengths if rows >= needed), self._lengths[-1])
        while rows < needed:
            rows *= 4
        boxes = np.zeros((images, rows, 4), np.float32)
        labels = np.zeros((images, rows), np.int64)
        is_box = np.arange(rows) < counts[:, None]
        boxes[is_box] = placed.boxes
        labels[is_box] = placed.labels
        return boxes, labels, counts


def _box_rows(most: int) -> list[int]:
    """At most three lengths for whole images' boxes. Most data sets need one."""
    lengths = [-(-max(most, 1) // (8 * factor)) * 8 for factor in (16, 4, 1)]
    return [length for length in lengths[:-1] if length >= _FEWEST_ROWS] + lengths[-1:]
