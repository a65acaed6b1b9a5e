"""The sizes that images are resized and padded to, and evaluation's batches. No pixel is touched here."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SIZE_DIVISOR = 32
MAX_EVALUATION_SHAPES = 5


class BatchPlan(NamedTuple):
    """One batch of images that are only resized, before any of it is read."""

    indices: list[int]
    sizes: list[tuple[int, int]]  # after resizing
    shape: tuple[int, int]  # after padding
    blanks: int = 0  # black images that follow the real ones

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
            shape = pair(shapes[groups[run[0]]])
            plans.append(BatchPlan(indices.tolist(), list(map(pair, sizes[indices])), shape))
    return plans


def pair(values: NDArray[np.int64]) -> tuple[int, int]:
    return int(values[0]), int(values[1])
