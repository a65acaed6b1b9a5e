"""From the boxes of a batch's images, end to end, to padded and checked targets for the resized images."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.precision import widen


class PaddedTargets(NamedTuple):
    boxes: Tensor  # [B, N, 4]
    labels: Tensor  # [B, N]; negative ones become -1
    counts: Tensor  # [B]
    image_sizes: Tensor  # [B, 2], after resizing
    faults: Tensor  # [B]: 1 + the last row whose box has no area or whose label is out of range; 0 if there is none


def pad_targets(
    boxes: Tensor, labels: Tensor, table: Tensor, *, length: int, lowest: int, highest: int
) -> PaddedTargets:
    """Pad to N = `length` rows.

    Args:
        boxes, labels: [M, 4] and [M], with at least one row.
        table: [B, 6]: an image's first row and number of rows, and its height and width before and after resizing.
        lowest, highest: The labels that are in range.
    """
    starts, counts, before, after = table[:, 0], table[:, 1], table[:, 2:4], table[:, 4:]
    row = torch.arange(length, device=table.device)
    real = row < counts[:, None]
    source = torch.where(real, starts[:, None] + row, 0)
    ratios = (after.float() / before.float()).flip(1).repeat(1, 2)
    boxes = widen(boxes)[source] * ratios[:, None]
    labels = labels[source].long()
    valid = (boxes[..., 2:] > boxes[..., :2]).all(2) & (labels >= lowest) & (labels <= highest)
    return PaddedTargets(
        boxes=torch.where(real[..., None], boxes, 0),
        labels=torch.where(real, labels.clamp(min=-1), 0),
        counts=counts.contiguous(),
        image_sizes=after.contiguous(),
        faults=torch.where(real & ~valid, row + 1, 0).amax(1),
    )
