"""What all assigners share. No matrix of boxes by locations is ever stored.

A rule's kernel runs one program for each ground-truth box. It claims the box's positives, and enters a priority at each
location that the box may win in a conflict. Both are integer atomics, so their order does not matter. A kernel by
location then gives a location with one claim to that box, and one with several to the box of highest priority.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import area, load_box, load_rows, penalised_iou
from tridet_kernels.dense.assigners.ranking import key_index, rank_key
from tridet_kernels.dense.assigners.reach import Reach
from tridet_kernels.dense.locations import (
    Level,
    around_origin,
    block_locations,
    centerness,
    plan_locations,
    side_distances,
)
from tridet_kernels.dense.targets import BACKGROUND, IGNORED, in_regions
from tridet_kernels.runtime.launch import Results, kernel, warps

LOCATIONS = tl.constexpr(256)  # per program, in the kernels by location
IMAGES = tl.constexpr(128)  # per step
ONE_CLAIM = tl.constexpr(2**32)
# For the kernels by box, whose time goes to reductions for small boxes, and to arithmetic for large ones.
SCAN_CONFIGS = [
    triton.Config({"BLOCK": 512}, num_warps=4),
    triton.Config({"BLOCK": 128}, num_warps=1),
    triton.Config({"BLOCK": 1024}, num_warps=8),
]


class Rows(NamedTuple):
    """Image b has the rows from `starts[b]` to `ends[b]`."""

    boxes: torch.Tensor  # [T, 4]
    labels: torch.Tensor  # [T]
    starts: torch.Tensor  # [B], never falling
    ends: torch.Tensor  # [B]


class RuleInputs(NamedTuple):
    """What a rule's launcher is given."""

    logits: tuple[torch.Tensor, ...]
    objectness: tuple[torch.Tensor, ...] | None
    rows: Rows
    levels: tuple[Level, ...]
    reach: Reach

    def by_box(self) -> tuple[tuple[int], dict[str, Any]]:
        """The grid of a kernel by box, and the arguments that all such kernels take."""
        pyramid, _, length = plan_locations(self.levels, LOCATIONS.value)
        images, classes = self.logits[0].shape[:2]
        sizes = {"images": images, "length": length, "classes": classes}
        return (self.rows.labels.shape[0],), {"rows": self.rows, "pyramid": pyramid, "reach": self.reach, **sizes}

    def by_location(self) -> tuple[tuple[int], dict[str, Any]]:
        """Likewise for a kernel by location."""
        pyramid, blocks, length = plan_locations(self.levels, LOCATIONS.value)
        arguments = {"rows": self.rows, "pyramid": pyramid, "blocks": blocks, "length": length}
        return (self.rows.starts.shape[0] * blocks,), arguments


class Scratch(NamedTuple):
    predicted: torch.Tensor  # [B, L, 4] distances in strides
    claims: torch.Tensor  # [B, L]: the sum over claimants of `ONE_CLAIM` plus the box's index
    priorities: torch.Tensor  # [B, L]: the highest `rank_key` of a priority and a box's index


class GroundTruth(NamedTuple):
    image: tl.tensor
    box_index: tl.tensor  # among its image's boxes
    box: tl.tuple
    label: tl.tensor
    usable: tl.tensor


@triton.jit
def is_usable(box: tl.tuple, label: tl.tensor, classes: tl.tensor) -> tl.tensor:
    return (label >= 0) & (label < classes) & (box[2] > box[0]) & (box[3] > box[1]) & (area(box) < float("inf"))


@triton.jit
def load_ground_truth(rows: tl.tuple, images: tl.tensor, classes: tl.tensor) -> tl.tuple:
    """This program's box. It is not `usable` if it is padding, has no class, or has no finite area."""
    row = tl.program_id(0).to(tl.int64)
    image = tl.full((), -1, tl.int64)
    for first in range(0, images, IMAGES):
        image_block = first + tl.arange(0, IMAGES)
        image += tl.sum((tl.load(rows.starts + image_block, image_block < images, row + 1) <= row).to(tl.int32))
    index = row - tl.load(rows.starts + image, image >= 0, 0)
    real = row < tl.load(rows.ends + image, image >= 0, 0)
    box = load_box(rows.boxes + row * 4, row >= 0)
    label = tl.load(rows.labels + row)
    return GroundTruth(image, index.to(tl.int32), box, label, real & is_usable(box, label, classes))


@triton.jit
def claim(scratch: tl.tuple, position: tl.tensor, truth: tl.tuple, mask: tl.tensor) -> None:
    tl.atomic_add(scratch.claims + position, truth.box_index.to(tl.int64) + ONE_CLAIM, mask, sem="relaxed")


@triton.jit
def contend(scratch: tl.tuple, position: tl.tensor, truth: tl.tuple, priority: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_max(scratch.priorities + position, rank_key(priority, truth.box_index, mask), mask, sem="relaxed")


@triton.jit
def overlap_with(scratch: tl.tuple, at: tl.tuple, box: tl.tuple, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The IoU or CIoU of the locations' predicted boxes with `box`; 0 if masked, negative or NaN."""
    predicted = around_origin(load_rows(scratch.predicted, at.position, mask), at.unit)
    overlap = penalised_iou(predicted, around_origin(side_distances(box, at), 1.0), KIND)
    return tl.where(mask & (overlap > 0), overlap, 0.0)


@triton.jit
def winners(scratch: tl.tuple, rows: tl.tuple, at: tl.tuple) -> tl.tuple:
    """Each location's box index or `BACKGROUND`, and that box's row."""
    claims = tl.load(scratch.claims + at.position, at.exists, 0)
    top_rival = key_index(tl.load(scratch.priorities + at.position, at.exists, 0))
    only_claimant = tl.where(claims > 0, claims.to(tl.int32), BACKGROUND)
    winner = tl.where(claims >= 2 * ONE_CLAIM, top_rival, only_claimant)
    return winner, tl.load(rows.starts + at.image) + winner


@triton.jit
def store_assignment(
    out: tl.tuple, scratch: tl.tuple, rows: tl.tuple, at: tl.tuple, winner: tl.tensor, quality: tl.tensor
) -> None:
    start = tl.load(rows.starts + at.image)
    count = (tl.load(rows.ends + at.image) - start).to(tl.int32)
    positive = winner >= 0
    ignored = in_regions(rows.boxes + start * 4, rows.labels + start, count, at)
    box_index = tl.where(ignored & ~positive, IGNORED, winner)
    left, top, right, bottom = around_origin(load_rows(scratch.predicted, at.position, at.exists), at.unit)
    finite = tl.abs(left) + tl.abs(top) + tl.abs(right) + tl.abs(bottom) < float("inf")
    tl.store(out.box_index + at.position, box_index, at.exists)
    tl.store(out.labels + at.position, tl.load(rows.labels + start + winner, positive, box_index), at.exists)
    tl.store(out.quality + at.position, tl.where(finite, tl.where(positive, quality, 0.0), float("nan")), at.exists)


@kernel(*warps(4, 8))
def settle_kernel(
    scratch: tl.tuple,
    out: tl.tuple,  # an `Assignment`
    rows: tl.tuple,
    pyramid: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    QUALITY: tl.constexpr,  # "iou" or "centerness"
) -> None:
    """Store each location's winner, with the IoU of its predicted box, or its center-ness, as the quality."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    winner, row = winners(scratch, rows, at)
    box = load_rows(rows.boxes, row, winner >= 0)
    if QUALITY == "iou":
        quality = overlap_with(scratch, at, box, winner >= 0, "iou")
    else:
        quality = centerness(side_distances(box, at))
    store_assignment(out, scratch, rows, at, winner, quality)


def settle(out: Results, scratch: Scratch, inputs: RuleInputs, quality: str) -> None:
    grid, arguments = inputs.by_location()
    settle_kernel[grid](scratch, out, QUALITY=quality, **arguments)
