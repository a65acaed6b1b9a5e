"""The mask loss, without ever storing a predicted mask.

The loss and the coefficients' gradient go by box, over its window alone, with all its positives in one matrix product.
The prototypes' gradient goes by tile, over the boxes that touch it, in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tridet_kernels.dense.focal_math import binary_cross_entropy
from tridet_kernels.instances.positives import FIELDS, POSITIVES, Groups, group_positives, load_group, load_positives
from tridet_kernels.primitives.levels import map_offset
from tridet_kernels.primitives.products import product
from tridet_kernels.primitives.sums import finish_losses, new_partials, store_partials, sum_gradient
from tridet_kernels.runtime.launch import INTERPRETING, Gradients, Results, cdiv, kernel

PARTS = tl.constexpr(2 if INTERPRETING else 8)  # programs that share a box's window
TILE_WIDTH = tl.constexpr(16)
BOXES = tl.constexpr(128)  # tested against a tile at once
BLOCK_BYTES = 8192  # of prototypes, loaded at once


@triton.jit
def _offsets(
    image: tl.tensor, pixel: tl.tensor, pixels: tl.tensor, C: tl.constexpr, CHANNELS: tl.constexpr, LAST: tl.constexpr
) -> tl.tuple:
    """[N, CHANNELS] offsets into the prototypes, and which channels exist."""
    channel = tl.arange(0, CHANNELS)[None, :]
    return map_offset(image, channel, pixel[:, None], pixels, C, LAST), channel < C


@triton.jit
def _load_truth(
    masks: tl.tensor,
    starts: tl.tensor,
    image: tl.tensor,
    box: tl.tensor,
    pixel: tl.tensor,
    inside: tl.tensor,
    pixels: tl.tensor,
    INDEXED: tl.constexpr,
) -> tl.tensor:
    """[N, 1]: a box's mask at these pixels."""
    if INDEXED:
        mark = (box - tl.load(starts + image) + 1).to(tl.float32)
        truth = tl.load(masks + image * pixels + pixel, inside, 0).to(tl.float32) == mark
    else:
        truth = tl.load(masks + box.to(tl.int64) * pixels + pixel, inside, 0)
    return truth.to(tl.float32)[:, None]


@triton.jit
def _window_size(group: tl.tuple) -> tl.tensor:
    return tl.maximum(group.right - group.left, 0) * tl.maximum(group.bottom - group.top, 0)


@triton.jit
def _window_pixels(group: tl.tuple, start: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The window's pixels from `start` on, row by row: their places in a mask, and which exist."""
    place = start + tl.arange(0, BLOCK)
    across = group.right - group.left
    return (group.top + place // across) * width + group.left + place % across, place < _window_size(group)


@kernel()
def mask_loss_kernel(
    prototypes: tl.tensor,  # [B, C, H, W]
    masks: tl.tensor,  # [B, H, W] if INDEXED, else [T, H, W]
    starts: tl.tensor,  # [B]
    groups: tl.tuple,
    checksum: tl.tensor,  # the prototypes' sum
    partials: tl.tensor,  # [T * PARTS, ROW]
    length: tl.int32,
    width: tl.int32,
    pixels: tl.int32,  # H * W
    C: tl.constexpr,
    CHANNELS: tl.constexpr,
    LAST: tl.constexpr,  # the prototypes are channels-last
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,  # pixels per step
) -> None:
    """partials[box, part] = weight * the sum of BCE(prototypes @ coefficients, truth) over a share of the window."""
    box = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    group = load_group(groups, box)
    total = tl.zeros((BLOCK, POSITIVES), tl.float32)
    for first in range(0, tl.where(part * BLOCK < _window_size(group), group.count, 0), POSITIVES):
        exists, coefficients = load_positives(groups, group, first, length, CHANNELS)
        for start in range(part * BLOCK, _window_size(group), PARTS * BLOCK):
            pixel, inside = _window_pixels(group, start, width, BLOCK)
            offsets, is_channel = _offsets(group.image, pixel, pixels, C, CHANNELS, LAST)
            values = tl.load(prototypes + offsets, inside[:, None] & is_channel, 0.0)
            truth = _load_truth(masks, starts, group.image, box, pixel, inside, pixels, INDEXED)
            entropy = binary_cross_entropy(product(values, tl.trans(coefficients)), truth)[0]
            total += tl.where(inside[:, None] & exists[None, :], entropy, 0.0)
    loss = group.weight * tl.sum(total) + 0 * tl.load(checksum)  # a NaN outside every box still reaches the loss
    store_partials(partials, tl.program_id(0), (loss, tl.where(part == 0, group.count, 0).to(tl.float32)))


@triton.jit
def _store_gradient(
    gradient: tl.tensor,  # [B, C, L]
    total: tl.tensor,  # [CHANNELS, POSITIVES]
    groups: tl.tuple,
    group: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The gradient of the group's positives from `first` on."""
    member = first + tl.arange(0, POSITIVES)[None, :]
    channel = tl.arange(0, total.shape[0])[:, None]
    location = tl.load(groups.locations + group.image * length + group.first + member, member < group.count, 0)
    tl.store(gradient + (group.image * C + channel) * length + location, total, (member < group.count) & (channel < C))


@triton.jit
def _share(shares: tl.tensor, program: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """[CHANNELS, POSITIVES] pointers to one program's share."""
    row = program.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    return shares + row * POSITIVES + tl.arange(0, POSITIVES)[None, :]


@kernel()
def mask_coefficients_backward_kernel(
    prototypes: tl.tensor,
    masks: tl.tensor,
    starts: tl.tensor,
    groups: tl.tuple,
    upstream: tl.tuple,
    divisors: tl.tensor,
    gradient: tl.tensor,  # [B, C, L] of zeros
    shares: tl.tensor,  # [T, PARTS, CHANNELS, POSITIVES]
    length: tl.int32,
    width: tl.int32,
    pixels: tl.int32,
    C: tl.constexpr,
    CHANNELS: tl.constexpr,
    LAST: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """gradient[positive] = weight * the sum over its box's window of (sigmoid(logit) - truth) * prototypes.

    For a box's first POSITIVES, each of its programs sums a share of the window, for the next kernel to add. A box
    seldom has more, so its first program does those alone.
    """
    box = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    group = load_group(groups, box)
    scale = group.weight * sum_gradient(upstream, divisors, 0)
    count = tl.where(part == 0, group.count, tl.minimum(group.count, POSITIVES))
    for first in range(0, tl.where(part * BLOCK < _window_size(group), count, 0), POSITIVES):
        coefficients = load_positives(groups, group, first, length, CHANNELS)[1]
        total = tl.zeros((CHANNELS, POSITIVES), tl.float32)
        for start in range(part * BLOCK, _window_size(group), tl.where(first == 0, PARTS * BLOCK, BLOCK)):
            pixel, inside = _window_pixels(group, start, width, BLOCK)
            offsets, is_channel = _offsets(group.image, pixel, pixels, C, CHANNELS, LAST)
            values = tl.load(prototypes + offsets, inside[:, None] & is_channel, 0.0)
            truth = _load_truth(masks, starts, group.image, box, pixel, inside, pixels, INDEXED)
            error = binary_cross_entropy(product(values, tl.trans(coefficients)), truth)[1]
            total += product(tl.trans(values), error)  # values are 0 beyond the window
        if first == 0:
            tl.store(_share(shares, tl.program_id(0), CHANNELS), total * scale)
        else:
            _store_gradient(gradient, total * scale, groups, group, first, length, C)


@kernel()
def mask_coefficients_sum_kernel(
    gradient: tl.tensor,
    shares: tl.tensor,
    groups: tl.tuple,
    length: tl.int32,
    C: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """gradient[a box's first POSITIVES] = the sum of the shares of those of its programs that had pixels."""
    group = load_group(groups, tl.program_id(0))
    total = tl.zeros((CHANNELS, POSITIVES), tl.float32)
    for part in tl.static_range(PARTS):
        share = _share(shares, tl.program_id(0) * PARTS + part, CHANNELS)
        total += tl.load(share, part * BLOCK < _window_size(group), 0.0)
    _store_gradient(gradient, total, groups, group, 0, length, C)


@kernel()
def mask_prototypes_backward_kernel(
    prototypes: tl.tensor,
    masks: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    groups: tl.tuple,
    upstream: tl.tuple,
    divisors: tl.tensor,
    gradient: tl.tensor,  # as `prototypes`
    tiles: tl.int32,  # per image
    length: tl.int32,
    width: tl.int32,
    pixels: tl.int32,
    C: tl.constexpr,
    CHANNELS: tl.constexpr,
    LAST: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,  # pixels in a tile
) -> None:
    """gradient[pixel] = the sum of weight * (sigmoid(logit) - truth) * coefficients, over the windows that hold it."""
    image = (tl.program_id(0) // tiles).to(tl.int64)
    across = tl.cdiv(width, TILE_WIDTH)
    left = tl.program_id(0) % tiles % across * TILE_WIDTH
    top = tl.program_id(0) % tiles // across * (BLOCK // TILE_WIDTH)
    x = left + tl.arange(0, BLOCK) % TILE_WIDTH
    y = top + tl.arange(0, BLOCK) // TILE_WIDTH
    pixel = y * width + x
    offsets, is_channel = _offsets(image, pixel, pixels, C, CHANNELS, LAST)
    in_map = ((x < width) & (pixel < pixels))[:, None] & is_channel
    values = tl.load(prototypes + offsets, in_map, 0.0)

    total = tl.zeros((BLOCK, CHANNELS), tl.float32)
    end = tl.load(ends + image).to(tl.int32)
    for first_box in range(tl.load(starts + image).to(tl.int32), end, BOXES):
        each = first_box + tl.arange(0, BOXES)
        row = groups.table + each.to(tl.int64) * FIELDS
        touches = (tl.load(row, each < end, 0) < left + TILE_WIDTH) & (tl.load(row + 2, each < end, 0) > left)
        touches &= tl.load(row + 1, each < end, 0) < top + BLOCK // TILE_WIDTH
        touches &= tl.load(row + 3, each < end, 0) > top
        box = tl.min(tl.where(touches, each, end))
        while box < end:
            group = load_group(groups, box)
            inside = (x >= group.left) & (x < group.right) & (y >= group.top) & (y < group.bottom)
            truth = _load_truth(masks, starts, image, box, pixel, inside, pixels, INDEXED)
            for first in range(0, group.count, POSITIVES):
                coefficients = load_positives(groups, group, first, length, CHANNELS)[1]  # 0 beyond the group
                error = binary_cross_entropy(product(values, tl.trans(coefficients)), truth)[1]
                total += tl.where(inside[:, None], group.weight * product(error, coefficients), 0.0)
            box = tl.min(tl.where(touches & (each > box), each, end))
    tl.store(gradient + offsets, total * sum_gradient(upstream, divisors, 0), in_map)


def _sizes(prototypes: torch.Tensor, groups: Groups, indexed: bool) -> dict[str, Any]:
    """The keywords that the kernels share."""
    _, channels, height, width = prototypes.shape
    _, length, padded = groups.coefficients.shape
    return {
        "length": length,
        "width": width,
        "pixels": height * width,
        "C": channels,
        "CHANNELS": padded,
        "LAST": not prototypes.is_contiguous(),
        "INDEXED": indexed,
        "BLOCK": BLOCK_BYTES // (padded * prototypes.itemsize),
    }


def mask_loss(
    out: Results,
    coefficients: torch.Tensor,
    prototypes: torch.Tensor,
    masks: torch.Tensor,
    box_index: torch.Tensor,
    boxes: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    *,
    image_size: Sequence[int],
    indexed: bool,
) -> None:
    groups = group_positives(coefficients, box_index, boxes, starts, ends, image_size, prototypes.shape[2:])
    programs = boxes.shape[0] * PARTS.value
    partials = new_partials(programs, boxes)
    checksum = prototypes.detach().sum(dtype=torch.float32)
    sizes = _sizes(prototypes, groups, indexed)
    mask_loss_kernel[(programs,)](prototypes, masks, starts, groups, checksum, partials, **sizes)
    finish_losses(out, partials)


def mask_loss_backward(
    gradients: Gradients,
    upstream: Sequence[torch.Tensor],
    coefficients: torch.Tensor,
    prototypes: torch.Tensor,
    masks: torch.Tensor,
    box_index: torch.Tensor,
    boxes: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    divisors: torch.Tensor,
    *,
    image_size: Sequence[int],
    indexed: bool,
) -> None:
    images, _, height, width = prototypes.shape
    groups = group_positives(coefficients, box_index, boxes, starts, ends, image_size, (height, width))
    sizes = _sizes(prototypes, groups, indexed)
    if gradients.coefficients is not None:
        gradient = gradients.coefficients.zero_()
        programs = boxes.shape[0] * PARTS.value
        shares = divisors.new_empty((programs, sizes["CHANNELS"], POSITIVES.value))
        mask_coefficients_backward_kernel[(programs,)](
            prototypes, masks, starts, groups, tuple(upstream), divisors, gradient, shares, **sizes
        )
        mask_coefficients_sum_kernel[(boxes.shape[0],)](
            gradient, shares, groups, *(sizes[name] for name in ("length", "C", "CHANNELS", "BLOCK"))
        )
    if gradients.prototypes is not None:
        tiles = cdiv(width, TILE_WIDTH.value) * cdiv(height, sizes["BLOCK"] // TILE_WIDTH.value)
        mask_prototypes_backward_kernel[(images * tiles,)](
            prototypes, masks, starts, ends, groups, tuple(upstream), divisors, gradients.prototypes, tiles, **sizes
        )
