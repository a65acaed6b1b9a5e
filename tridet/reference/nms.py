"""Greedy NMS through torchvision's op, kept from the inputs on which that goes wrong."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor

from tridet.reference.rois import call_torchvision

JOINT = 600  # up to this many boxes, one call for all groups is faster than one for each
REACH = 2.0**16  # of coordinates and group numbers, within which float64 shifts groups apart with room to spare


@functools.lru_cache(16)
def _thresholds(threshold: float) -> tuple[float, float]:
    """What float32 compares with, and the exact IoU above which a float32 IoU would exceed that."""
    rounded = np.float32(threshold)
    return float(rounded), (float(rounded) + float(np.nextafter(rounded, np.float32(np.inf)))) / 2


def _together(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor | None:
    """All groups in one call, each shifted to its own place; None if that could change a result."""
    if not boxes.is_cpu or boxes.dtype != torch.float32 or threshold < 0 or len(scores) > JOINT:
        return None
    corners, places = boxes.numpy().astype(np.float64), groups.numpy()[:, None] * (2 * REACH)
    if not (np.abs(corners).max() < REACH and np.abs(places).max() < 2 * REACH**2):
        return None
    return call_torchvision("nms", torch.from_numpy(corners + places), scores.double(), _thresholds(threshold)[1])


def _ranks(order: Tensor, like: Tensor) -> Tensor:
    """Distinct scores that sort into `order`. They are float32's consecutive values, since it counts only to 2^24."""
    steps = torch.arange(2**30, 2**30 - len(order), -1, dtype=torch.int32, device=order.device).view(torch.float32)
    return torch.empty_like(like).index_copy_(0, order, steps.to(like.dtype))


def nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    """The kept indices, best first. Ties go to the lowest index, and NaN scores come last."""
    if scores.dtype != boxes.dtype or math.isnan(scores.sum()):
        scores = _ranks(scores.neg().argsort(stable=True), boxes[:, 0])
    limit = _thresholds(threshold)[0] if boxes.dtype == torch.float32 else threshold
    if groups is None or len(scores) == 0:
        return call_torchvision("nms", boxes, scores, limit)
    if (kept := _together(boxes, scores, groups, threshold)) is not None:
        return kept
    groups, order = groups.sort(stable=True)
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
    parts = zip(order.split(sizes), boxes.index_select(0, order).split(sizes), scores[order].split(sizes))
    found = [index[call_torchvision("nms", *own, limit)] if len(index) > 1 else index for index, *own in parts]
    kept = torch.cat(found).sort().values
    return kept[scores[kept].argsort(descending=True, stable=True)]


def _best(boxes: Tensor, scores: Tensor, groups: Tensor | None, ranked: Tensor, threshold: float, limit: int) -> Tensor:
    """The first `limit` survivors among the indices `ranked`. Later boxes cannot change them, so try without."""
    tried = 3 * limit
    while True:
        part = ranked[:tried]
        kept = nms(boxes[part], scores[part], None if groups is None else groups[part], threshold)
        if len(kept) >= limit or tried >= len(ranked):
            return part[kept[:limit]]
        tried *= max(3, 2 * limit // len(kept))


def greedy_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    counts: Tensor | None,
    threshold: float,
    limit: int,
    scored: bool,
) -> list[Tensor]:
    """Each image's kept boxes, scores, groups and indices, padded to `limit`, and their number."""
    images, length = scores.shape
    indices = torch.full((images, limit), -1, device=scores.device)
    for image in range(images):
        own = scores[image, : length if counts is None else max(0, int(counts[image]))]
        real = own.isnan().logical_not_().nonzero()[:, 0] if scored else torch.arange(len(own), device=own.device)
        ranked = real[own[real].neg().argsort(stable=True)]
        kept = _best(boxes[image], own, None if groups is None else groups[image], ranked, threshold, limit)
        indices[image, : len(kept)] = kept
    image, slot = (indices >= 0).nonzero(as_tuple=True)
    index = indices[image, slot]
    results = boxes.new_zeros(images, limit, 4), scores.new_zeros(images, limit), torch.full_like(indices, -1)
    results[0][image, slot], results[1][image, slot] = boxes[image, index], scores[image, index]
    results[2][image, slot] = 0 if groups is None else groups[image, index]
    return [*results, indices, (indices >= 0).sum(1)]
