"""The order in which an epoch visits the images: each one whole, or as many crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.data.loading.sampling import padded, pair, resized

MAX_ASPECT_GROUPS = 4
MAX_SCALE_GROUPS = 2
GROUP_PIXELS = 2**28  # of the images whose crops are shuffled together, and so are held in memory together
_WORTHWHILE_SAVING = 0.03  # of the padded pixels, for one more shape
_MAX_CUTS = 64
_LEAST_CROPS = 4
_OBJECTS_PER_CROP = 8  # about as many as a photo has, so that an epoch teaches as much as one of photos does


class Visit(NamedTuple):
    """The images of one batch."""

    indices: NDArray[np.int64]
    pool: NDArray[np.int64]  # the images that may join them in a mosaic
    aspect_group: int = 0
    held: frozenset[int] = frozenset()  # the images that the next batches are drawn from too


class Framing(NamedTuple):
    """How large one batch's images are."""

    shape: tuple[int, int]  # after padding
    frames: NDArray[np.int64]  # [B, 2] before padding
    short_sides: NDArray[np.int64] | None  # [B] that whole images are resized to


class WholeImages:
    """Each image is seen once an epoch. The last batch of an aspect group is filled up with its first images."""

    def __init__(self, sizes: NDArray[np.int64], batch_size: int, min_sizes: Sequence[int], max_size: int) -> None:
        self._sizes = sizes
        self._batch_size = batch_size
        self._max_size = max_size
        scales = np.sort(min_sizes)
        self.smallest, self.largest = (resized(sizes, scale, max_size) for scale in scales[[0, -1]])
        self._scale_groups = np.array_split(scales, min(MAX_SCALE_GROUPS, len(scales)))
        self._scale_ends = np.cumsum([len(scales) for scales in self._scale_groups])
        self._groups = _aspect_groups(padded(self.largest), batch_size)
        self._shapes = [  # by aspect group, then by scale group
            [pair(padded(resized(sizes[group], tier[-1], max_size)).max(axis=0)) for tier in self._scale_groups]
            for group in self._groups
        ]
        self.shapes = sorted({shape for shapes in self._shapes for shape in shapes})
        self.steps = sum(-(-len(group) // batch_size) for group in self._groups)

    def epoch(self, random: np.random.Generator) -> list[Visit]:
        every_image = np.arange(len(self._sizes))
        visits = []
        for number, group in enumerate(self._groups):
            shape = -(-len(group) // self._batch_size), self._batch_size
            visits += [Visit(indices, every_image, number) for indices in np.resize(random.permutation(group), shape)]
        return [visits[position] for position in random.permutation(len(visits))]

    def framing(self, random: np.random.Generator, visit: Visit) -> Framing:
        # A scale group is drawn by its size, so that every scale is as likely as every other.
        tier = int(np.searchsorted(self._scale_ends, random.integers(int(self._scale_ends[-1])), side="right"))
        short_sides = random.choice(self._scale_groups[tier], len(visit.indices))
        frames = resized(self._sizes[visit.indices], short_sides, self._max_size)
        return Framing(self._shapes[visit.aspect_group][tier], frames, short_sides)

    def scaled(self, images: NDArray[np.int64], framing: Framing) -> NDArray[np.int64]:
        """[B, P, 2] the sizes of these [B, P] images before they are zoomed."""
        assert framing.short_sides is not None
        short_sides = framing.short_sides.repeat(images.shape[1])
        return resized(self._sizes[images.ravel()], short_sides, self._max_size).reshape(*images.shape, 2)


class Crops:
    """An epoch has a few crops of an image, and more for its objects, but no more than have its area.

    It takes the images in groups, and shuffles the crops within each. So an image is decoded once an epoch, however
    many there are.
    """

    def __init__(
        self, sizes: NDArray[np.int64], objects: NDArray[np.int64], batch_size: int, tile_size: int, tile_scale: float
    ) -> None:
        self._batch_size = batch_size
        self._pixels = sizes.prod(axis=1)
        self.smallest = self.largest = np.maximum(1, np.rint(sizes * tile_scale)).astype(np.int64)
        self._frames = np.minimum(self.largest, tile_size)
        covering = -(-self.largest.prod(axis=1) // self._frames.prod(axis=1))
        self._counts = np.minimum(covering, _LEAST_CROPS + objects // _OBJECTS_PER_CROP)
        self.shapes = [pair(padded(self._frames.max(axis=0)))]
        self.steps = int(-(-self._counts.sum() // batch_size))

    def epoch(self, random: np.random.Generator) -> list[Visit]:
        order = random.permutation(len(self._counts))
        pixels_before = np.cumsum(self._pixels[order]) - self._pixels[order]
        groups = pixels_before // GROUP_PIXELS  # of each image of `order`
        crops = np.repeat(np.arange(len(order)), self._counts[order])
        crops = crops[np.lexsort((random.random(len(crops)), groups[crops]))]
        crops = np.pad(crops, (0, self.steps * self._batch_size - len(crops)), "symmetric")
        visits = []
        pools: dict[tuple[int, int], Visit] = {}
        for batch in crops.reshape(self.steps, self._batch_size):
            first, last = span = int(groups[batch].min()), int(groups[batch].max())
            if span not in pools:
                pool = order[(groups >= first) & (groups <= last)]
                pools[span] = Visit(batch, pool, held=frozenset(pool.tolist()))
            visits.append(pools[span]._replace(indices=order[batch]))
        return visits

    def framing(self, random: np.random.Generator, visit: Visit) -> Framing:
        return Framing(self.shapes[0], self._frames[visit.indices], None)

    def scaled(self, images: NDArray[np.int64], framing: Framing) -> NDArray[np.int64]:
        return self.largest[images]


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
