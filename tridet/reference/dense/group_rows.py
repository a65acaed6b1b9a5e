"""A batch's boxes in any order, grouped by image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.precision import widen


class Rows(NamedTuple):
    """All the boxes of a batch, at least one row of them. Image b owns the rows from `starts[b]` to `ends[b]`."""

    boxes: Tensor  # [T, 4]
    labels: Tensor  # [T]
    starts: Tensor  # [B], never falling
    ends: Tensor  # [B]


def group_rows(
    boxes: Tensor, labels: Tensor, image_index: Tensor, *, images: int, fractions_of: Sequence[float] | None
) -> Rows:
    """An image's rows keep their order. A row that no image owns may hold anything.

    Args:
        boxes: [T, 4] in xyxy; or centres and sizes, as `fractions_of` a width and a height.
        labels, image_index: T whole numbers each, of any dtype.
    """
    boxes = widen(boxes)
    if fractions_of is not None:
        pixels = torch.stack([boxes[:, side] * fractions_of[side % 2] for side in range(4)], 1)
        centres, sizes = pixels.chunk(2, 1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    image_index, order = image_index.flatten().long().sort(stable=True)
    each = torch.arange(images, device=boxes.device)
    starts = torch.searchsorted(image_index, each)
    return Rows(boxes[order], labels.flatten().long()[order], starts, torch.searchsorted(image_index, each, right=True))
