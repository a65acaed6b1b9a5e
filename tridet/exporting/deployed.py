"""A detector as the module that `export` traces: from plain pixels to plain tensors."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tridet.core.structures import Batch, Detections
from tridet.data.errors import MAX_IMAGE_SIDE
from tridet.data.loading.sampling import SIZE_DIVISOR
from tridet.inference.seams import merge_tiles
from tridet.inference.tiles import input_side, plan_tiles
from tridet.models.detector import Detector
from tridet.ops.detections.candidates import Candidates
from tridet.runtime.torch_internals import assume, map_rows

OUTPUTS = ("boxes", "scores", "labels")


class Deployed(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def predict_resized(self, image: Tensor, resized: Tensor, most: int) -> Detections:
        """The detections in a uint8 [H, W, 3] image at this height and width, of which neither passes `most`."""
        height, width = _as_symbolic_sizes(resized, most)
        pixels = F.interpolate(image[None].permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True)

        # Pad as the loader and then the model would. Counting in whole units keeps the maps' symbolic sizes simple.
        multiple = self.model.config.size_multiple
        unit = multiple if SIZE_DIVISOR % multiple else SIZE_DIVISOR
        units = _divide_up(_divide_up(resized, SIZE_DIVISOR) * SIZE_DIVISOR, unit)
        rows, columns = _as_symbolic_sizes(units, most=(most + SIZE_DIVISOR) // unit + 1)
        pixels = F.pad(pixels, (0, columns * unit - width, 0, rows * unit - height))
        return self.model.predict(Batch(pixels, resized[None]))


class AnySize(Deployed):
    """What `detect` does with one image: uint8 [H, W, 3] to [N, 4] boxes in its pixels, scores and labels."""

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config = self.model.config
        original = _size_of(image)
        resized = _resized(original, config.min_size, config.max_size)
        boxes, scores, labels, _ = self.predict_resized(image, resized, config.max_size)
        valid = (labels[0] >= 0).nonzero()[:, 0]
        limits = original.flip(0).repeat(2).float()
        boxes = (boxes[0, valid] * (limits / resized.flip(0).repeat(2))).minimum(limits)
        return boxes, scores[0, valid], labels[0, valid]


class Tiled(Deployed):
    """`AnySize` for a model with tiles. The graph loops over them, so the network's memory is that of one tile."""

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config = self.model.config
        tiles = plan_tiles(_size_of(image), config.tile_size, input_side(config))
        boxes, scores, labels = map_rows(self, self._in_tile, (tiles.windows, tiles.sizes), image)
        boxes, scores, labels = merge_tiles(Candidates(boxes, scores, labels), tiles, config)
        return boxes, scores, labels

    def _in_tile(self, window: Tensor, size: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config = self.model.config
        width, height = _as_symbolic_sizes(window[2:] - window[:2], MAX_IMAGE_SIDE)
        rows, columns = window[1] + torch.arange(height), window[0] + torch.arange(width)
        crop = image.index_select(0, rows).index_select(1, columns)
        boxes, scores, labels, _ = self.predict_resized(crop, size, input_side(config))
        spare = config.max_detections - scores.shape[1]
        return F.pad(boxes[0], (0, 0, 0, spare)), F.pad(scores[0], (0, spare)), F.pad(labels[0], (0, spare), value=-1)


class FixedSize(Deployed):
    """uint8 [B, H, W, 3], which is not resized, to the [B, N] candidates of the last NMS. Padding scores 0."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = torch.tensor([images.shape[1:3]] * len(images), device=images.device)
        pixels = images.float().permute(0, 3, 1, 2) / 255  # in TensorRT, only a cast may take uint8
        boxes, scores, labels = self.model.candidates(Batch(pixels, sizes))
        valid = scores > 0
        return boxes.where(valid[..., None], 0), scores.where(valid, 0), labels.where(valid, -1)


def _size_of(image: Tensor) -> Tensor:
    return torch.stack([image.new_full((), side, dtype=torch.int64) for side in image.shape[:2]])


def _resized(sides: Tensor, min_size: int, max_size: int) -> Tensor:
    """The loaders' `resized` for one image, in integers, which no runtime computes at a lower precision."""
    by_short_side = _divide_to_nearest(sides * min_size, sides.min())
    by_long_side = _divide_to_nearest(sides * max_size, sides.max())
    return by_short_side.minimum(by_long_side).clamp(min=1)


def _divide_to_nearest(values: Tensor, divisor: Tensor) -> Tensor:
    """A half is rounded to the even integer."""
    quotients = values // divisor
    return quotients + (2 * (values % divisor) + quotients % 2 > divisor).long()


def _divide_up(values: Tensor, divisor: int) -> Tensor:
    return (values + divisor - 1) // divisor


def _as_symbolic_sizes(sides: Tensor, most: int) -> list[int]:
    """Ints of which the tracer knows only the range, so that it refuses a branch that holds for some images only."""
    values = sides.tolist()
    for value in values:
        assume(value >= 1)
        assume(value <= most)
    return values
