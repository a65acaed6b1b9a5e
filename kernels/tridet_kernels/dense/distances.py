"""A head's distances to the four sides: plain (BINS is 1), or as logits for whole strides from `first_bin` up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.dense.locations import Level, block_locations, first_channel, is_channels_last, plan_locations
from tridet_kernels.runtime.launch import kernel, warps


def locations_per_program(bins: int) -> int:
    """For the kernels that hold all of a location's bins. Many bins, or unaligned ones, take more registers."""
    return 64 if 16 % bins == 0 else 16


class Sides(NamedTuple):
    """N locations' predictions. The last axis is padded to a power of two."""

    distances: tl.tensor  # [N, 4] in strides, counted from the first bin
    p: tl.tensor  # [N, 4, bins]: each side's softmax
    log_p: tl.tensor


@triton.jit
def bin_numbers(BINS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(BINS))[None, None, :]


@triton.jit
def bin_pointers(
    maps: tl.tuple, at: tl.tuple, mask: tl.tensor, BINS: tl.constexpr, CHANNELS_LAST: tl.constexpr
) -> tl.tuple:
    """[N, 4, bins] pointers, and their mask."""
    first, step = first_channel(maps, at, 4 * BINS, CHANNELS_LAST)
    channel = tl.arange(0, 4)[None, :, None] * BINS + bin_numbers(BINS)
    return first[:, None, None] + channel * step, mask[:, None, None] & (bin_numbers(BINS) < BINS)


@triton.jit
def load_sides(
    maps: tl.tuple, at: tl.tuple, mask: tl.tensor, BINS: tl.constexpr, CHANNELS_LAST: tl.constexpr
) -> tl.tuple:
    pointers, present = bin_pointers(maps, at, mask, BINS, CHANNELS_LAST)
    logits = tl.load(pointers, present, 0.0).to(tl.float32)
    if BINS == 1:
        sides = Sides(tl.sum(logits, 2), logits, logits)
    else:
        logits = tl.where(bin_numbers(BINS) < BINS, logits, -float("inf"))
        logits -= tl.max(logits, 2)[:, :, None]
        powers = tl.exp(logits)
        total = tl.sum(powers, 2)
        distances = tl.sum(powers * bin_numbers(BINS), 2) / total
        sides = Sides(distances, powers * (1 / total)[:, :, None], logits - tl.log(total)[:, :, None])
    return sides


@kernel(*warps(4, 8))
def expected_distances_kernel(
    distances: tl.tuple,  # per level [B, 4 * BINS, H, W], or flat
    out: tl.tuple,  # per level [B, 4, H, W], or flat; channels-last
    pyramid: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    first_bin: tl.tensor,
    BINS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    LOCATIONS: tl.constexpr,
) -> None:
    """out[side] = first_bin + the sum over k of k * softmax(distances[side])[k]."""
    at = block_locations(pyramid, blocks, length, LOCATIONS)
    sides = load_sides(distances, at, at.exists, BINS, CHANNELS_LAST)
    first, _ = first_channel(out, at, 4, True)
    tl.store(first[:, None] + tl.arange(0, 4)[None, :], sides.distances + first_bin, at.exists[:, None])


def expected_distances(
    out: Sequence[torch.Tensor],
    distances: Sequence[torch.Tensor],
    levels: tuple[Level, ...] | None = None,
    *,
    first_bin: float,
) -> None:
    """Fill per-level maps; or, given the `levels`, one [B, L, 4]."""
    levels = levels or tuple([Level(level.shape[2] if level.dim() == 4 else 1, level.shape[-1]) for level in out])
    images, channels = distances[0].shape[:2]
    block = locations_per_program(channels // 4)
    pyramid, blocks, length = plan_locations(levels, block)
    expected_distances_kernel[(images * blocks,)](
        tuple(distances),
        tuple(out),
        pyramid,
        blocks,
        length,
        first_bin,
        BINS=channels // 4,
        CHANNELS_LAST=is_channels_last(distances),
        LOCATIONS=block,
    )
