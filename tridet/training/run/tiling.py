"""Whether a run learns from crops of its images, and at what size and scale."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tridet.data import Split, TrainLoader
from tridet.data.loading.sampling import padded, resized
from tridet.data.loading.transformed import Transforms
from tridet.data.records import Box, Record, build_split
from tridet.evaluation.input_size import LARGEST_MIN_SIZE, InputSize, common_classes
from tridet.inference.tiles import SMALLEST_TILE, check_tile_size, input_side
from tridet.models.config import ModelConfig
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig

_CLEAR_SIDE = 16  # network pixels: crops are not shrunk so far that small objects' short sides fall below this
_LEAST_SIDE = 8  # and are enlarged until they reach this
_MOST_ENLARGING = 2
_LOST_DETAIL = 0.75  # of the wanted scale: whole images are given up below this
_OBJECTS_ACROSS = 4  # how many large objects fit side by side in a crop, if the model's size allows
_PROBES = 8
_PROBE_GRID = 48  # boxes a side
_CROPPING_ZOOM = 2  # a pipeline that usually magnifies this much is taken to crop. Augmentation magnifies less.


class Tiling(NamedTuple):
    tile_size: int  # in the image's pixels
    side: int | None  # in the network's; None keeps the model's size

    def applied_to(self, model: ModelConfig, train: Split) -> ModelConfig:
        if self.side is None:
            return replace(model, tile_size=self.tile_size, trained_size=typical_size(train))
        size = self.tile_size, self.tile_size
        return replace(model, tile_size=self.tile_size, trained_size=size, min_size=self.side, max_size=self.side)


def choose_tiling(
    config: TrainConfig,
    model: ModelConfig,
    train: Split,
    whole: Callable[[], InputSize] | None,
    transforms: Transforms | None,
    reporter: Reporter,
) -> Tiling | None:
    """None for whole images. `whole` finds the size that those would get, and is None if the user gave one."""
    if zoom := _cropping_zoom(model, train, transforms):
        if config.tile_size is None:
            cause = f"the transforms crop, and show objects about {zoom:.1f} times as large as whole images would"
            tile_size = max(SMALLEST_TILE, round(max(typical_size(train)) / zoom))
            reporter.notes([f"{cause}, so validation and prediction run in tiles of {tile_size} px"])
            return Tiling(tile_size, None)
        if config.tile_size == 0:
            reporter.notes(
                [f"the transforms crop, so validation on whole images sees objects {zoom:.1f} times smaller than "
                 "training does, and AP may stay near 0: leave out tile_size=0"]
            )  # fmt: skip
    if config.tile_size == 0:
        return None
    short_sides, long_sides = np.sort(np.diff(train.boxes[train.is_object()].reshape(-1, 2, 2), axis=1)[:, 0]).T
    scale = _wanted_scale(short_sides, train.labels[train.is_object()], config.object_size)
    if config.tile_size is not None:
        check_tile_size(config.tile_size)
        if config.train_sizes:
            raise ValueError("crops have one size: give tile_size or train_sizes, not both")
        side = max(round(config.tile_size * scale), min(config.tile_size, model.min_size))
        return Tiling(config.tile_size, model.min_size if whole is None else _padded(side))
    if model.tile_size:  # that of the model to fine-tune
        if np.median(long_sides) <= model.tile_size:
            return Tiling(model.tile_size, input_side(model) if whole is not None else model.min_size)
        reporter.notes([f"the model's tiles of {model.tile_size} px are dropped, since most objects are larger"])
    if whole is None or config.max_size is not None:
        return None

    large = float(np.percentile(long_sides, 95)) * scale
    side = _padded(int(np.clip(_OBJECTS_ACROSS * large, model.min_size, max(model.min_size, model.max_size))))
    if not _needs_crops(typical_size(train), scale, whole, all_objects_fit=2 * large <= side):
        return None
    tile_size = max(SMALLEST_TILE, round(side / scale))
    reporter.notes(
        [f"shrinking whole images would lose their small objects, so the model learns from crops of {tile_size} px, "
         "and is run in tiles of that size. --tile-size chooses another, or 0 for none"]
    )  # fmt: skip
    return Tiling(tile_size, side)


def _needs_crops(size: tuple[int, int], scale: float, whole: Callable[[], InputSize], all_objects_fit: bool) -> bool:
    """Whether whole images of this size would be shrunk well below `scale`, or so far that objects are not learned."""
    prefers_crops = all_objects_fit and max(size) * scale > LARGEST_MIN_SIZE
    if prefers_crops and LARGEST_MIN_SIZE / min(size) < _LOST_DETAIL * scale:  # no need to search for a size
        return True
    chosen = whole()
    whole_scale = _scale_of(size, chosen.min_size, chosen.max_size)
    return (prefers_crops and whole_scale < _LOST_DETAIL * scale) or (not chosen.enough and whole_scale < scale)


def _scale_of(size: tuple[int, int], min_size: int, max_size: int) -> float:
    return float(resized(np.array([size]), min_size, max_size).max() / max(size))


def crop_options(
    config: TrainConfig, model: ModelConfig, train: Split, transforms: Transforms | None
) -> dict[str, Any]:
    """`TrainLoader`'s keywords. A pipeline that makes its own crops gets whole images."""
    if not model.tile_size or (config.tile_size is None and _cropping_zoom(model, train, transforms)):
        return {}
    return {"tile_size": input_side(model), "tile_scale": input_side(model) / model.tile_size}


def typical_size(split: Split) -> tuple[int, int]:
    """The height and width of the image with the median area."""
    height, width = split.sizes[np.argsort(split.sizes.prod(axis=1))[len(split) // 2]].tolist()
    return height, width


def most_objects_in_a_tile(split: Split, tile_size: int) -> int:
    """By their centres, among tiles that overlap by half."""
    is_object = split.is_object()
    centres = (split.boxes[is_object, :2] + split.boxes[is_object, 2:]) / 2
    images = split.box_images()[is_object]
    shifts = [(x, y) for x in (0, 0.5) for y in (0, 0.5)]
    tiles = (np.column_stack([images, np.floor(centres / tile_size + shift)]) for shift in shifts)
    return max(int(np.unique(rows, axis=0, return_counts=True)[1].max(initial=0)) for rows in tiles)


def _wanted_scale(short_sides: NDArray[np.float32], labels: NDArray[np.int64], object_size: int) -> float:
    """The scale that keeps all but the smallest twentieth of the objects, and the median one of every class."""
    classes = common_classes(labels)
    median = min(np.median(sides) for sides in (short_sides, *(short_sides[labels == label] for label in classes)))
    small = min(np.percentile(short_sides, 5), median)
    unharmed = min(1, max(_CLEAR_SIDE / small, object_size / median))
    return float(min(max(unharmed, _LEAST_SIDE / small), _MOST_ENLARGING))


def _cropping_zoom(model: ModelConfig, train: Split, transforms: Transforms | None) -> float | None:
    """If the pipeline crops, how much larger it shows objects than they are in the whole, resized image.

    It is tried on a typical image, labelled with a grid of equal boxes, of which any crop holds a few.
    """
    size = typical_size(train)
    scale = _scale_of(size, model.min_size, model.max_size)
    if transforms is None or scale >= 1:
        return None
    file = train.files[int((train.sizes == size).all(axis=1).argmax())]
    height, width = np.divide(size, _PROBE_GRID)
    side = min(height, width) / 2
    boxes = [Box(x * width, y * height, side, side, train.classes[0]) for y, x in np.ndindex(_PROBE_GRID, _PROBE_GRID)]
    probe = build_split(
        "probe", [Record(0, file, True, file, size, boxes)], dict(zip(train.classes, train.category_ids))
    )
    loader = TrainLoader(probe, batch_size=1, min_size=model.min_size, max_size=model.max_size, transforms=transforms)
    zooms = []
    for loaded in loader.batches(0, _PROBES):
        assert loaded.batch.targets is not None
        shown = loaded.batch.targets.to_list()[0]["boxes"].numpy()
        if len(shown):
            zooms.append(np.median(np.sqrt((shown[:, 2:] - shown[:, :2]).prod(axis=1))) / (side * scale))
    return float(np.median(zooms)) if zooms and np.median(zooms) >= _CROPPING_ZOOM else None


def _padded(side: int) -> int:
    return int(padded(np.array(side)))
