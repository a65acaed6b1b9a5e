"""Which images make up each training batch, at what size and in what padded shape. No pixel is touched here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.data.loading.jitter import Jitter, View

SIZE_DIVISOR = 32
MAX_ASPECT_GROUPS = 4
MAX_SCALE_GROUPS = 2
MAX_EVALUATION_SHAPES = 5
_WORTHWHILE_SAVING = 0.03  # of the padded pixels, for one more shape
_MAX_CUTS = 64


class BatchPlan(NamedTuple):
    """One batch, before any of it is read."""

    indices: list[int]
    sizes: list[tuple[int, int]]  # after resizing
    flips: list[bool]
    shape: tuple[int, int]  # after padding
    box_rows: int | None  # None for a batch without targets
    blanks: int = 0  # black images that follow the real ones
    views: list[View] | None = None  # None where each image fills its frame as it is
    seeds: Sequence[int] = ()  # for a user's transforms

    @property
    def pixel_shape(self) -> tuple[int, int, int, int]:
        return len(self.indices) + self.blanks, *self.shape, 3


def resized(sizes: NDArray[np.int64], min_size: int | NDArray[np.int64], max_size: int) -> NDArray[np.int64]:
    """[N, 2] sizes with the short side at `min_size`, or less where the long side would pass `max_size`."""
    # Multiplying first keeps a half exact, so that it rounds as in an exported file's integer arithmetic.
    by_short_side = sizes * np.reshape(min_size, (-1, 1)) / sizes.min(axis=1, keepdims=True)
    by_long_side = sizes * max_size / sizes.max(axis=1, keepdims=True)
    return np.maximum(1, np.round(np.minimum(by_short_side, by_long_side))).astype(np.int64)


def padded(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return -(-sizes // SIZE_DIVISOR) * SIZE_DIVISOR


def few_padded(sizes: NDArray[np.int64], min_size: int, max_size: int) -> NDArray[np.int64]:
    """[N, 2] padded sizes of at most five kinds: square, and moderately or very wide or tall.

    Each kind is only as large as its largest image needs.
    """
    shapes = padded(sizes)
    if len(np.unique(shapes, axis=0)) <= MAX_EVALUATION_SHAPES:
        return shapes
    limits = padded(np.array([min(min_size, max_size), (min_size + max_size) // 2]))
    kinds = np.searchsorted(limits, shapes.max(axis=1)) * np.sign(shapes[:, 1] - shapes[:, 0])
    for kind in np.unique(kinds):
        shapes[kinds == kind] = shapes[kinds == kind].max(axis=0)
    return shapes


class TrainSchedule:
    """Batch number to `BatchPlan`, as a pure function of the seed.

    Plans are drawn for the joint batch of all ranks. Each image is seen once an epoch, and the last batch of an
    aspect group is filled up with that group's first images.
    """

    def __init__(
        self,
        sizes: NDArray[np.int64],
        counts: NDArray[np.int64],
        batch_size: int,
        min_sizes: Sequence[int],
        max_size: int,
        flip: bool,
        seed: int,
        jitter: Jitter = Jitter(),  # noqa: B008
    ) -> None:
        self._sizes = sizes
        self._counts = counts
        self._batch_size = batch_size
        self._max_size = max_size
        self._flip = flip
        self._jitter = jitter
        self._seed = seed
        scales = np.sort(min_sizes)
        self._scale_groups = np.array_split(scales, min(MAX_SCALE_GROUPS, len(scales)))
        self._groups = _aspect_groups(padded(resized(sizes, scales[-1], max_size)), batch_size)
        self._shapes = [  # by aspect group, then by scale group
            [_pair(padded(resized(sizes[group], tier[-1], max_size)).max(axis=0)) for tier in self._scale_groups]
            for group in self._groups
        ]
        self.shapes = sorted({shape for shapes in self._shapes for shape in shapes})
        self.box_rows = _box_rows(int(counts.max()))
        self.steps_per_epoch = sum(-(-len(group) // batch_size) for group in self._groups)

    def plans(self, start: int, stop: int, share: slice) -> Iterator[BatchPlan]:
        """One rank's `share` of the batches from `start` to before `stop`."""
        batches: list[tuple[int, NDArray[np.int64]]] = []
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or not batches:
                batches = self._epoch(epoch)
            group, indices = batches[position]
            random = self._random(epoch, 1 + position)
            # A scale group is drawn by its size, so that every scale is as likely as every other.
            ends = np.cumsum([len(scales) for scales in self._scale_groups])
            tier = int(np.searchsorted(ends, random.integers(int(ends[-1])), side="right"))
            short_sides = random.choice(self._scale_groups[tier], len(indices))
            sizes = [_pair(size) for size in resized(self._sizes[indices], short_sides, self._max_size)]
            flips = (random.random(len(indices)) < 0.5) & self._flip
            views = [self._jitter.draw(random, size) for size in sizes][share] if any(self._jitter) else None
            seeds = random.integers(2**32, size=len(indices))
            rows = next(rows for rows in self.box_rows if rows >= self._counts[indices].max())
            yield BatchPlan(
                indices[share].tolist(),
                sizes[share],
                flips[share].tolist(),
                self._shapes[group][tier],
                rows,
                views=views,
                seeds=seeds[share].tolist(),
            )

    def _random(self, epoch: int, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed % 2**64, spawn_key=(epoch, stream)))

    def _epoch(self, epoch: int) -> list[tuple[int, NDArray[np.int64]]]:
        random = self._random(epoch, 0)
        batches = []
        for number, group in enumerate(self._groups):
            shape = -(-len(group) // self._batch_size), self._batch_size
            batches += [(number, indices) for indices in np.resize(random.permutation(group), shape)]
        return [batches[position] for position in random.permutation(len(batches))]


def evaluation_plans(
    sizes: NDArray[np.int64], padded_sizes: NDArray[np.int64], batch_size: int, rank: int = 0, world_size: int = 1
) -> list[BatchPlan]:
    """Batches of images that pad to the same shape, so that no image's result depends on its neighbours."""
    shapes, groups = np.unique(padded_sizes, axis=0, return_inverse=True)
    groups = groups.reshape(-1)
    share = np.argsort(groups, kind="stable")[rank::world_size]
    plans = []
    for run in np.split(share, np.flatnonzero(np.diff(groups[share])) + 1):
        for first in range(0, len(run), batch_size):
            indices = run[first : first + batch_size]
            flips = [False] * len(indices)
            shape = _pair(shapes[groups[run[0]]])
            plans.append(BatchPlan(indices.tolist(), list(map(_pair, sizes[indices])), flips, shape, box_rows=None))
    return plans


def _pair(values: NDArray[np.int64]) -> tuple[int, int]:
    return int(values[0]), int(values[1])


def _box_rows(most: int) -> list[int]:
    """At most three lengths for the box dimension, a factor of four apart. Most data sets need one."""
    lengths = [-(-max(most, 1) // (8 * factor)) * 8 for factor in (16, 4, 1)]
    return [length for length in lengths[:-1] if length >= 32] + lengths[-1:]


class _Grouping(NamedTuple):
    pixels: float  # after padding
    cuts: list[int]  # between its groups


def _aspect_groups(shapes: NDArray[np.int64], batch_size: int) -> list[NDArray[np.int64]]:
    """Cut the images, sorted from tall to wide, into the few runs that need the fewest padded pixels."""
    aspects = shapes[:, 1] / shapes[:, 0]
    order = np.argsort(aspects, kind="stable")
    cuts = np.flatnonzero(np.diff(aspects[order])) + 1
    cuts = np.concatenate([[0], cuts[:: len(cuts) // _MAX_CUTS + 1], [len(order)]])
    largest = np.maximum.reduceat(shapes[order], cuts[:-1])  # of each run between two cuts

    def pixels(first: int, last: int) -> float:
        images = cuts[last] - cuts[first]
        if images < min(2 * batch_size, len(order)):  # filling its last batch would repeat too many of them
            return np.inf
        return float(-(-images // batch_size) * largest[first:last].max(axis=0).prod())

    def with_another_group(last: int) -> _Grouping:
        options = (_Grouping(best[cut].pixels + pixels(cut, last), [*best[cut].cuts, cut]) for cut in range(1, last))
        return min(options, default=_Grouping(np.inf, []))

    # best[last] is the cheapest grouping of the images before cuts[last], with the number of groups so far.
    best = [_Grouping(pixels(0, last) if last else np.inf, []) for last in range(len(cuts))]
    chosen = best[-1]
    for _ in range(MAX_ASPECT_GROUPS - 1):
        best = [with_another_group(last) for last in range(len(cuts))]
        if best[-1].pixels < chosen.pixels * (1 - _WORTHWHILE_SAVING):
            chosen = best[-1]
    return [np.sort(group) for group in np.split(order, cuts[chosen.cuts])]
