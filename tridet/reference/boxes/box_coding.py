"""R-CNN's box parametrisation: centre offsets in units of the anchor's size, and log size ratios, each weighted."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tridet.core.precision import widen

MAX_LOG_RATIO = math.log(1000 / 16)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    boxes = widen(boxes)
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * size, size


def _as_tensor(weights: Sequence[float], like: Tensor) -> Tensor:
    """CUDA divides by a Python number inexactly, as a product with its reciprocal."""
    return torch.stack([like.new_full((), weight) for weight in weights])


def encode(boxes: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    centre, size = _centre_and_size(boxes)
    anchor_centre, anchor_size = _centre_and_size(anchors)
    deltas = torch.cat([(centre - anchor_centre) / anchor_size, (size / anchor_size).log()], -1)
    return deltas * _as_tensor(weights, deltas)


def decode(deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    deltas = widen(deltas)
    deltas = deltas / _as_tensor(weights, deltas)
    centre, size = _centre_and_size(anchors)
    centre = deltas[..., :2] * size + centre
    half = 0.5 * (deltas[..., 2:].clamp(max=MAX_LOG_RATIO).exp() * size)
    return torch.cat([centre - half, centre + half], -1)


def clip(boxes: Tensor, image_sizes: Tensor, min_size: float) -> tuple[Tensor, Tensor]:
    """The boxes inside images of [..., 2] heights and widths, and whether both of their sides reach `min_size`."""
    limits = image_sizes.flip(-1).to(boxes.dtype)
    boxes = boxes.clamp(min=0).minimum(torch.cat([limits, limits], -1))
    return boxes, (boxes[..., 2:] - boxes[..., :2] >= min_size).all(-1)
