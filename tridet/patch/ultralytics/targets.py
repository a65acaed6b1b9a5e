"""An Ultralytics batch's targets, on the device and padded."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.structures import upload

Criterion = Any  # a `v8DetectionLoss`, `v8SegmentationLoss` or `v8PoseLoss`
# T rows, sorted by image: `bboxes` [T, 4], centres and sizes as fractions of the image; `cls` [T, 1]; `batch_idx` [T].
# For masks, `masks` [T, H, W], or [B, H, W] of row numbers if they overlap. For poses, `keypoints` [T, K, 2 or 3].
Batch = Mapping[str, Tensor]


@functools.lru_cache(maxsize=256)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # training may use what validation cached
        return upload(values, dtype, device)


def _padded(values: Tensor, padding: int, row_shape: tuple[int, ...], fill: int = 0) -> Tensor:
    if values.shape == (0,):  # an empty tensor may have lost its other dimensions
        values = values.view(0, *row_shape)
    return F.pad(values, (0, 0) * (values.dim() - 1) + (0, padding), value=fill) if padding else values


def padded_targets(criterion: Criterion, batch: Batch, images: int, device: torch.device, padding: int) -> Batch:
    """What the criterion reads of `batch`, followed by `padding` rows that belong to no image."""
    row_shapes: dict[str, tuple[int, ...]] = {"bboxes": (4,), "cls": (1,)}
    targets = {"batch_idx": _padded(batch["batch_idx"].to(device), padding, (), fill=images)}
    if hasattr(criterion, "kpt_shape"):
        row_shapes["keypoints"] = tuple(criterion.kpt_shape)
    elif getattr(criterion, "overlap", None):
        targets["masks"] = batch["masks"].to(device)
    elif hasattr(criterion, "overlap"):
        row_shapes["masks"] = (1, 1)
    return targets | {name: _padded(batch[name].to(device), padding, shape) for name, shape in row_shapes.items()}
