"""Resizing each detection's small mask to its box, on a blank image, as Mask R-CNN does."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen

FARTHEST = 2**29  # pixels from the origin, so that a box's side fits int32


def paste_masks(masks: Tensor, boxes: Tensor, planes: Tensor, *, padding: int, length: int, **_: object) -> Tensor:
    """All the pasted masks, one after another in a flat array of `length`.

    Args:
        masks: [N, M, M].
        boxes: [N, 4], xyxy. One that is not finite, or reaches past `FARTHEST`, gets an empty mask.
        planes: [N, 3]: where each pasted mask starts in the result, and its height and width.
        padding: Each mask gets a border of this many zeros, and its box grows to match.
    """
    pasted = masks.new_zeros(length)
    padded = F.pad(widen(masks), (padding,) * 4)
    centres = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    half_sizes = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * (padded.shape[2] / masks.shape[2])
    grown = torch.cat([centres - half_sizes, centres + half_sizes], 1)
    for mask, box, (start, height, width) in zip(padded, grown.tolist(), planes.tolist()):
        if all(abs(corner) <= FARTHEST for corner in box):
            _paste(pasted[start : start + height * width].view(height, width), mask, list(map(int, box)))
    return pasted


def _paste(plane: Tensor, mask: Tensor, box: Sequence[int]) -> None:
    """The box includes its last row and column. Only the part that lies in the image is computed."""
    x1, y1, x2, y2 = box
    rows = range(max(y1, 0), min(y2 + 1, plane.shape[0]))
    columns = range(max(x1, 0), min(x2 + 1, plane.shape[1]))
    if rows and columns:
        widened = _resize_rows(mask.T, x2 - x1 + 1, columns.start - x1, len(columns)).T.contiguous()
        window = _resize_rows(widened, y2 - y1 + 1, rows.start - y1, len(rows))
        plane[rows.start : rows.stop, columns.start : columns.stop] = window


def _resize_rows(values: Tensor, size: int, first: int, count: int) -> Tensor:
    """Rows `first` to `first + count` of `values`, resized bilinearly to `size` rows."""
    targets = torch.arange(first, first + count, device=values.device).to(values.dtype)
    sources = ((targets + 0.5) * (len(values) / size) - 0.5).clamp(0, len(values) - 1)
    below = sources.long()
    above = (below + 1).clamp(max=len(values) - 1)
    return torch.lerp(values[below], values[above], (sources - below)[:, None])
