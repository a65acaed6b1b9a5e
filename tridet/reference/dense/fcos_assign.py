"""FCOS target assignment (Tian et al., 2019): each location takes the smallest box that claims it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.levels import Level
from tridet.core.structures import BACKGROUND, IGNORED, Targets, real_rows
from tridet.reference.dense.locations import centerness, from_centre, is_inside, per_location, points, side_distances


class FCOSAssignment(NamedTuple):
    """What each of the L locations should predict. L runs level by level, row by row."""

    box_index: Tensor  # [B, L] into that image's boxes; or `BACKGROUND` (-1), or `IGNORED` (-2)
    labels: Tensor  # [B, L]: that box's class; or `BACKGROUND`, or `IGNORED`
    distances: Tensor  # [B, L, 4] left, top, right, bottom, in pixels; 0 where there is no box
    centerness: Tensor  # [B, L]; 0 where there is no box
    claims: Tensor  # [B, L]: how many boxes the location could have taken
    contested: Tensor  # [B, L]: whether those are of more than one class

    @property
    def quality(self) -> Tensor:
        """The center-ness, under the name by which `dense_loss` reads an `Assignment`."""
        return self.centerness


def _claims(targets: Targets, levels: Sequence[Level], closed: bool) -> Tensor:
    """[B, N, L]: whether the location is inside the box, near its centre, and on the level for its size."""
    boxes = targets.boxes[:, :, None]
    at = points(levels, boxes)
    central = from_centre(boxes, at).abs().amax(-1) < per_location(levels, "radius", boxes)
    size = side_distances(boxes, at).amax(-1)
    below = torch.le if closed else torch.lt
    in_range = below(per_location(levels, "lower", boxes), size) & below(size, per_location(levels, "upper", boxes))
    is_object = real_rows(targets) & (targets.labels != IGNORED)
    return is_object[..., None] & is_inside(boxes, at) & central & in_range


def choose_boxes(targets: Targets, levels: Sequence[Level], closed: bool) -> Tensor:
    """[B, L] box indices, `BACKGROUND` or `IGNORED`."""
    claims = _claims(targets, levels, closed)
    boxes = targets.boxes.double()  # in float32, areas above 2^24 that differ would tie
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    smallest = torch.where(claims, areas[..., None], torch.inf).argmin(1)
    is_region = real_rows(targets) & (targets.labels == IGNORED)
    ignored = (is_region[..., None] & is_inside(targets.boxes[:, :, None], points(levels, targets.boxes))).any(1)
    return torch.where(claims.any(1), smallest, torch.where(ignored, IGNORED, BACKGROUND))


def labels_of(box_index: Tensor, labels: Tensor) -> Tensor:
    """[B, L]: each box's label, and a negative index as it is."""
    return torch.where(box_index >= 0, labels.gather(1, box_index.clamp(min=0)), box_index)


def distances_of(box_index: Tensor, boxes: Tensor, levels: Sequence[Level]) -> Tensor:
    """[B, L, 4] from each location to its box's sides, or ones where it has no box."""
    chosen = boxes.gather(1, box_index.clamp(min=0)[..., None].expand(-1, -1, 4))
    return torch.where(box_index[..., None] >= 0, side_distances(chosen, points(levels, boxes)), 1)


def describe(
    box_index: Tensor, claims: Tensor, contested: Tensor, targets: Targets, levels: Sequence[Level]
) -> FCOSAssignment:
    positive = box_index >= 0
    distances = distances_of(box_index, targets.boxes, levels)
    return FCOSAssignment(
        box_index=box_index,
        labels=labels_of(box_index, targets.labels),
        distances=distances * positive[..., None],
        centerness=centerness(distances) * positive,
        claims=claims,
        contested=contested,
    )


def fcos_assign(
    boxes: Tensor, labels: Tensor, counts: Tensor, *, levels: Sequence[Level], closed: bool
) -> FCOSAssignment:
    targets = Targets(boxes, labels, counts)
    box_index = choose_boxes(targets, levels, closed)
    claims = _claims(targets, levels, closed)
    contested = (claims & (labels[..., None] != labels_of(box_index, labels)[:, None])).any(1)
    return describe(box_index, claims.sum(1), contested, targets, levels)
