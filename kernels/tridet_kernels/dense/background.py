"""The class loss of a whole pyramid as if every logit were background. `class_loss.py` corrects the rest.

Each level is one flat array, so the layout does not matter and full chunks load 16 bytes at a time with no mask.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.dense.focal_math import ClassLoss, background_focal, focal_arguments
from tridet_kernels.dense.locations import is_channels_last
from tridet_kernels.primitives.levels import count_blocks, floats, locate, pick
from tridet_kernels.runtime.launch import Kernel, kernel, kind_of

CHUNK = tl.constexpr(8192)  # logits per program, whatever the config, so that the number of partial sums is known
TAIL = tl.constexpr(512)  # per step, in a chunk that is cut short or has several weights
CONFIGS = [
    triton.Config({"BLOCK": 2048}, num_warps=8),
    triton.Config({"BLOCK": 2048}, num_warps=4),
    triton.Config({"BLOCK": 4096}, num_warps=8),
]


@triton.jit
def _visit(
    logits: tl.tensor,
    gradients: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    GAMMA: tl.constexpr,
) -> tl.tensor:
    loss, gradient = background_focal(tl.load(logits + index, mask).to(tl.float32), gamma, GAMMA)
    if gradients is not None:
        tl.store(gradients + index, gradient * weight, mask)
    return loss * weight


@triton.jit
def _visit_chunk(
    logits: tl.tuple,
    gradients: tl.tuple,
    weights: tl.tensor,
    heights: tl.tuple,
    widths: tl.tuple,
    images: tl.tensor,
    channels: tl.tensor,
    scale: tl.tensor,
    gamma: tl.tensor,
    GAMMA: tl.constexpr,
    WEIGHT_BY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The sum of this program's weighted losses. Their gradients are stored, unless `gradients` is None."""
    level, first, cells, _ = locate(tl.program_id(0), heights, widths, images.to(tl.int64) * channels, CHUNK)
    first = tl.multiple_of(first, CHUNK)
    remaining = cells * channels * images - first
    source = pick(logits, level) + first
    target = None
    if gradients is not None:
        target = pick(gradients, level) + first

    uniform = remaining >= CHUNK
    if weights is not None:
        # The array is made of runs of logits that share a weight, and the weights repeat after `period` runs.
        run = tl.full((), 1, tl.int64) if WEIGHT_BY == "last_channel" else cells
        if WEIGHT_BY == "image":
            run *= channels
        period = images if WEIGHT_BY == "image" else channels
        first_slot = first // run if WEIGHT_BY == "image" else first // run % period
        in_first_run = tl.minimum(run - first % run, CHUNK).to(tl.int32)
        uniform &= in_first_run == CHUNK
    if uniform:
        weight = scale if weights is None else scale * tl.load(weights + first_slot)
        losses = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, CHUNK, BLOCK):
            losses += _visit(source, target, start + tl.arange(0, BLOCK), None, weight, gamma, GAMMA)
        total = tl.sum(losses)
    else:
        tail_losses = tl.zeros((TAIL,), tl.float32)
        for start in range(0, tl.minimum(remaining, CHUNK).to(tl.int32), TAIL):
            index = start + tl.arange(0, TAIL)
            inside = index < remaining
            logit_weights = scale
            if weights is not None:
                short_run = tl.minimum(run, CHUNK).to(tl.int32)  # dividing in 64 bits is slow
                slot = first_slot.to(tl.int32) + (index + short_run - in_first_run) // short_run
                logit_weights *= tl.load(weights + slot % period)
            tail_losses += tl.where(inside, _visit(source, target, index, inside, logit_weights, gamma, GAMMA), 0.0)
        total = tl.sum(tail_losses)
    return total


@kernel(*CONFIGS)
def background_kernel(
    logits: tl.tuple,  # per level [images, channels, H, W]
    sums: tl.tensor,  # [programs]
    weights: tl.tensor,  # [images] or [channels], or None
    heights: tl.tuple,
    widths: tl.tuple,
    images: tl.int32,
    channels: tl.int32,
    focal: tl.tuple,
    GAMMA: tl.constexpr,
    WEIGHT_BY: tl.constexpr,  # "image", "channel" or "last_channel"
    BLOCK: tl.constexpr,
) -> None:
    """sums[chunk] = the sum over the chunk of background_weight * weight * p^gamma * -log(1 - p)."""
    scale = focal.background_weight
    total = _visit_chunk(
        logits, None, weights, heights, widths, images, channels, scale, focal.gamma, GAMMA, WEIGHT_BY, BLOCK
    )
    tl.store(sums + tl.program_id(0), total)


@kernel(*CONFIGS)
def background_backward_kernel(
    logits: tl.tuple,  # per level [images, channels, H, W]
    gradients: tl.tuple,  # like `logits`
    upstream: tl.tensor,  # the gradient of the finished class loss
    divisor: tl.tensor,  # of that loss
    weights: tl.tensor,  # [images] or [channels], or None
    heights: tl.tuple,
    widths: tl.tuple,
    images: tl.int32,
    channels: tl.int32,
    focal: tl.tuple,
    GAMMA: tl.constexpr,
    WEIGHT_BY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """gradients = upstream / divisor * the gradient of each term of `background_kernel`."""
    scale = focal.background_weight * tl.load(upstream) / tl.load(divisor)
    _visit_chunk(
        logits, gradients, weights, heights, widths, images, channels, scale, focal.gamma, GAMMA, WEIGHT_BY, BLOCK
    )


class _Grid(NamedTuple):
    programs: int
    sizes: tuple[Any, ...]  # the kernels' heights, widths, images and channels


@functools.lru_cache(256)
def _grid_for(*shapes: torch.Size) -> _Grid:
    """A flat head counts as one row."""
    images, channels = shapes[0][:2]
    heights = floats(shape[2] if len(shape) == 4 else 1 for shape in shapes)
    widths = floats(shape[-1] for shape in shapes)
    return _Grid(count_blocks(heights, widths, images * channels, CHUNK.value), (heights, widths, images, channels))


def _launch(
    function: Kernel,
    grid: _Grid,
    logits: Sequence[torch.Tensor],
    others: tuple[Any, ...],
    given: Sequence[torch.Tensor],
    loss: ClassLoss,
    image_weights: torch.Tensor | None = None,
    class_weights: torch.Tensor | None = None,
) -> None:
    """`others` are the kernel's arguments from `logits` to `weights`, and `given` those of them that are not new."""
    weights = image_weights if class_weights is None else class_weights
    weight_by = "image" if class_weights is None else "last_channel" if is_channels_last(logits) else "channel"
    focal, gamma = focal_arguments(loss).values()
    tensors = (*logits, *given) if weights is None else (*logits, *given, weights)
    kind = logits[0].device, len(logits), kind_of(tensors), gamma, weight_by
    function.launch_as(kind, grid.programs, tuple(logits), *others, weights, *grid.sizes, focal, gamma, weight_by)


def background_sums(logits: Sequence[torch.Tensor], loss: ClassLoss, **weights: torch.Tensor | None) -> torch.Tensor:
    """Partial sums, given a `ClassLoss` and either `image_weights` or `class_weights`, or neither."""
    grid = _grid_for(*[level.shape for level in logits])
    sums = logits[0].new_empty(grid.programs, dtype=torch.float32)
    _launch(background_kernel, grid, logits, (sums,), (), loss, **weights)
    return sums


def background_gradients(
    gradients: Sequence[torch.Tensor] | None,
    upstream: Sequence[torch.Tensor],
    divisors: torch.Tensor,
    logits: Sequence[torch.Tensor],
    loss: ClassLoss,
    **weights: torch.Tensor | None,
) -> None:
    """Fill `gradients`, if they are wanted. The class loss is the first of `upstream` and of `divisors`."""
    if gradients is not None:
        scalars = upstream[0], divisors
        grid = _grid_for(*[level.shape for level in logits])
        _launch(background_backward_kernel, grid, logits, (tuple(gradients), *scalars), scalars, loss, **weights)
