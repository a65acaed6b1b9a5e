"""Keypoint R-CNN's decoding: a keypoint lies at the peak of its heatmap, resized bicubically to its box's pixels."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen

LONGEST_SIDE = 2**14  # of a box, in pixels


class Keypoints(NamedTuple):
    keypoints: Tensor  # [N, K, 3]: x, y and a visibility of 1
    scores: Tensor  # [N, K]: the heatmap's value there


def heatmaps_to_keypoints(heatmaps: Tensor, boxes: Tensor) -> Keypoints:
    """`heatmaps` are [N, K, H, W]. A box that is not finite, or is longer than `LONGEST_SIDE`, gets NaN."""
    keypoints = heatmaps.new_full((*heatmaps.shape[:2], 3), torch.nan, dtype=torch.float32)
    keypoints[..., 2] = 1
    scores = keypoints[..., 0].clone()
    extents = boxes[:, 2:] - boxes[:, :2]
    sizes = extents.clamp(min=1)
    for index in (extents.abs() <= LONGEST_SIDE).all(1).nonzero()[:, 0].tolist():
        width, height = sizes[index].ceil().int().tolist()
        resized = F.interpolate(widen(heatmaps[index, :, None]), (height, width), mode="bicubic")
        scores[index], peaks = resized.flatten(1).max(1)
        pixels = torch.stack([peaks % width, peaks // width], 1)
        keypoints[index, :, :2] = (pixels + 0.5) * (sizes[index] / sizes[index].ceil()) + boxes[index, :2]
    return Keypoints(keypoints, scores)
