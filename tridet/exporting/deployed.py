"""A detector as the module that `export` traces: from plain pixels to plain tensors."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tridet.core.structures import Batch
from tridet.data.loading.sampling import SIZE_DIVISOR
from tridet.models.detector import Detector
from tridet.runtime.torch_internals import assume

OUTPUTS = ("boxes", "scores", "labels")


class Deployed(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model


class AnySize(Deployed):
    """What `detect` does with one image: uint8 [H, W, 3] to [N, 4] boxes in its pixels, scores and labels."""

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config = self.model.config
        original = torch.stack([image.new_full((), side, dtype=torch.int64) for side in image.shape[:2]])
        resized = _resized(original, config.min_size, config.max_size)
        height, width = _as_symbolic_sizes(resized, most=config.max_size)
        pixels = F.interpolate(image[None].permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True)

        # Pad as the loader and then the model would. Counting in whole units keeps the maps' symbolic sizes simple.
        unit = config.size_multiple if SIZE_DIVISOR % config.size_multiple else SIZE_DIVISOR
        units = _divide_up(_divide_up(resized, SIZE_DIVISOR) * SIZE_DIVISOR, unit)
        rows, columns = _as_symbolic_sizes(units, most=(config.max_size + SIZE_DIVISOR) // unit + 1)
        pixels = F.pad(pixels, (0, columns * unit - width, 0, rows * unit - height))

        boxes, scores, labels, _ = self.model.predict(Batch(pixels, resized[None]))
        valid = (labels[0] >= 0).nonzero()[:, 0]
        limits = original.flip(0).repeat(2).float()
        boxes = (boxes[0, valid] * (limits / resized.flip(0).repeat(2))).minimum(limits)
        return boxes, scores[0, valid], labels[0, valid]


class FixedSize(Deployed):
    """uint8 [B, H, W, 3], which is not resized, to the [B, N] candidates of the last NMS. Padding scores 0."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = torch.tensor([images.shape[1:3]] * len(images), device=images.device)
        pixels = images.float().permute(0, 3, 1, 2) / 255  # in TensorRT, only a cast may take uint8
        boxes, scores, labels = self.model.candidates(Batch(pixels, sizes))
        valid = scores > 0
        return boxes.where(valid[..., None], 0), scores.where(valid, 0), labels.where(valid, -1)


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
