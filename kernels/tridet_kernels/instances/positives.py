"""A dense head's positives, grouped by their box. Those of one box share a target and a window of the prototypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import floats
from tridet_kernels.runtime.launch import kernel, power_of_two, warps

POSITIVES = tl.constexpr(16)  # in one matrix product
SCAN = tl.constexpr(4096)  # locations per step
IMAGES = tl.constexpr(256)  # per step
FIELDS = tl.constexpr(8)  # of a `Group`


class Groups(NamedTuple):
    """An image's positives fill its first slots, box after box."""

    table: torch.Tensor  # [T, FIELDS] int32: a `Group` for each box
    locations: torch.Tensor  # [B, L] int32, by slot
    coefficients: torch.Tensor  # [B, L, CHANNELS], by slot, padded with zeros


class Group(NamedTuple):
    left: tl.tensor  # the window, in the prototypes' pixels; empty without positives
    top: tl.tensor
    right: tl.tensor
    bottom: tl.tensor
    image: tl.tensor
    first: tl.tensor  # slot
    count: tl.tensor
    weight: tl.tensor  # 1 over the box's area in those pixels


@triton.jit
def load_group(groups: tl.tuple, box: tl.tensor) -> tl.tuple:
    row = groups.table + box.to(tl.int64) * FIELDS
    image = tl.load(row + 4).to(tl.int64)
    weight = tl.load(row + 7).to(tl.float32, bitcast=True)
    left, top, right, bottom = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    return Group(left, top, right, bottom, image, tl.load(row + 5), tl.load(row + 6), weight)


@triton.jit
def load_positives(
    groups: tl.tuple, group: tl.tuple, start: tl.tensor, length: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    """The group's positives from `start` on: which exist, and their [POSITIVES, CHANNELS] coefficients."""
    member = start + tl.arange(0, POSITIVES)
    slot = group.image * length + group.first + member
    exists = member < group.count
    pointers = groups.coefficients + slot[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return exists, tl.load(pointers, exists[:, None], 0.0)


@triton.jit
def _first_pixel(fraction: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The first pixel at or after an edge, from 0 to `size`."""
    edge = tl.ceil(fraction * size)
    return tl.where(edge > 0, tl.minimum(edge, size), 0.0).to(tl.int32)


@kernel(*warps(8), exact=True)
def group_positives_kernel(
    coefficients: tl.tensor,  # [B, C, L]
    box_index: tl.tensor,  # [B, L]
    boxes: tl.tensor,  # [T, 4]
    starts: tl.tensor,  # [B]
    ends: tl.tensor,  # [B]
    groups: tl.tuple,
    image_size: tl.tuple,  # height and width
    mask_size: tl.tuple,
    images: tl.int32,
    length: tl.int32,
    C: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """table[box] = its `Group`. Its positives take the slots after those of the image's earlier boxes, in order."""
    box = tl.program_id(0).to(tl.int64)
    owner = tl.full((), -1, tl.int32)
    for start in range(0, images, IMAGES):
        each = start + tl.arange(0, IMAGES)
        owns = (tl.load(starts + each, each < images, 0) <= box) & (box < tl.load(ends + each, each < images, 0))
        owner = tl.maximum(owner, tl.max(tl.where(owns, each, -1)))
    image = tl.maximum(owner, 0).to(tl.int64)
    index = box - tl.load(starts + image)
    scanned = tl.where(owner < 0, 0, length)
    box_index += image * length

    earlier = tl.zeros((SCAN,), tl.int32)
    for start in range(0, scanned, SCAN):
        location = start + tl.arange(0, SCAN)
        assigned = tl.load(box_index + location, location < length, -1)
        earlier += ((assigned >= 0) & (assigned < index)).to(tl.int32)
    first = tl.sum(earlier)
    base = image * length + first
    count = tl.zeros((), tl.int32)
    for start in range(0, scanned, SCAN):
        location = start + tl.arange(0, SCAN)
        is_member = tl.load(box_index + location, location < length, -1) == index
        members = tl.sum(is_member.to(tl.int32))
        if members > 0:
            tl.store(groups.locations + base + count + tl.cumsum(is_member.to(tl.int32), 0) - 1, location, is_member)
            count += members
    tl.debug_barrier()  # other threads read the locations
    channel = tl.arange(0, CHANNELS)[None, :]
    for start in range(0, count, POSITIVES):
        member = start + tl.arange(0, POSITIVES)[:, None]
        source = (image * C + channel) * length + tl.load(groups.locations + base + member, member < count, 0)
        values = tl.load(coefficients + source, (member < count) & (channel < C), 0.0)
        tl.store(groups.coefficients + (base + member) * CHANNELS + channel, values, member < count)

    left = tl.div_rn(tl.load(boxes + box * 4), image_size[1])
    top = tl.div_rn(tl.load(boxes + box * 4 + 1), image_size[0])
    right = tl.div_rn(tl.load(boxes + box * 4 + 2), image_size[1])
    bottom = tl.div_rn(tl.load(boxes + box * 4 + 3), image_size[0])
    weight = tl.where(count > 0, 1 / ((right - left) * (bottom - top) * (mask_size[0] * mask_size[1])), 0.0)
    row = groups.table + box * FIELDS
    tl.store(row, tl.where(count > 0, _first_pixel(left, mask_size[1]), 0))
    tl.store(row + 1, tl.where(count > 0, _first_pixel(top, mask_size[0]), 0))
    tl.store(row + 2, tl.where(count > 0, _first_pixel(right, mask_size[1]), 0))
    tl.store(row + 3, tl.where(count > 0, _first_pixel(bottom, mask_size[0]), 0))
    tl.store(row + 4, image)
    tl.store(row + 5, first)
    tl.store(row + 6, count)
    tl.store(row + 7, weight.to(tl.int32, bitcast=True))


def group_positives(
    coefficients: torch.Tensor,
    box_index: torch.Tensor,
    boxes: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    image_size: Sequence[int],
    mask_size: Sequence[int],
) -> Groups:
    images, channels, length = coefficients.shape
    padded = max(16, power_of_two(channels))  # the least that `tl.dot` takes
    groups = Groups(
        table=boxes.new_empty((boxes.shape[0], FIELDS.value), dtype=torch.int32),
        locations=boxes.new_empty((images, length), dtype=torch.int32),
        coefficients=coefficients.new_empty((images, length, padded)),
    )
    sizes = floats(image_size), floats(mask_size)
    group_positives_kernel[(boxes.shape[0],)](
        coefficients, box_index, boxes, starts, ends, groups, *sizes, images, length, C=channels, CHANNELS=padded
    )
    return groups
