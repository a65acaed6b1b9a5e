"""The keypoint losses of YOLO-Pose (Maji et al., 2022): one minus the object keypoint similarity, and visibility."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.levels import Level
from tridet.core.precision import widen
from tridet.reference.dense.locations import per_location, points
from tridet.reference.instances.mask_loss import is_positive
from tridet.reference.reduction import Losses, divide

EPS = 1e-9


def keypoint_loss(
    predicted: Tensor,
    keypoints: Tensor,
    sigmas: Tensor,
    box_index: Tensor,
    boxes: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    levels: Sequence[Level],
    image_size: Sequence[int],
) -> Losses:
    """Each is a mean over positives: of the mean over visible keypoints, and of the mean over all keypoints."""
    positive = is_positive(box_index, starts, ends)
    box = torch.where(positive, starts[:, None] + box_index, 0)
    # Selecting before any arithmetic keeps a NaN elsewhere out of the gradient.
    outputs = torch.where(positive[..., None], widen(predicted).mT, 0).unflatten(2, (len(sigmas), -1))  # [B, L, K, D]
    truth = torch.where(positive[..., None, None], keypoints[box], 0)
    visible = (truth[..., 2] != 0 if keypoints.shape[2] == 3 else torch.ones_like(truth[..., 0])).to(outputs.dtype)

    # From here on, lengths are in strides.
    stride = per_location(levels, "unit", boxes)[:, None]
    cell_x, cell_y = (points(levels, boxes) / stride - 0.5).split(1, 1)
    error_x = 2 * outputs[..., 0] + cell_x - truth[..., 0] * image_size[1] / stride
    error_y = 2 * outputs[..., 1] + cell_y - truth[..., 1] * image_size[0] / stride
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    area = torch.where(positive, areas[box], 1)[..., None] / stride**2
    similarity = torch.exp(-(error_x**2 + error_y**2) / (8 * sigmas**2 * (area + EPS)))
    position = ((1 - similarity) * visible).sum(2) / (visible.sum(2) + EPS)

    visibility = torch.zeros_like(position)
    if outputs.shape[3] == 3:
        visibility = F.binary_cross_entropy_with_logits(outputs[..., 2], visible, reduction="none").mean(2)
    return divide([torch.where(positive, loss, 0).sum() for loss in (position, visibility)], [positive.sum()] * 2)
