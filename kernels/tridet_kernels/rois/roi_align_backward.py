"""RoIAlign's backward pass, on the skeleton of `tiles`. A step's bins reach a tile as one matrix product."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda

from tridet_kernels.primitives.levels import map_offset, pick
from tridet_kernels.primitives.products import float32_product
from tridet_kernels.rois.geometry import fitted_block
from tridet_kernels.rois.samples import Sampling, cell_weights
from tridet_kernels.rois.tiles import Step, Tile, add_bins, list_rois, lists_in, program_tile, tile_maps
from tridet_kernels.runtime.launch import Gradients, cdiv, kernel

SIDE = tl.constexpr(8)


@triton.constexpr_function
def _step_size(item_bytes: int, channels: int) -> int:
    """The bins in one product."""
    if is_cuda() and not cuda_capability_geq(8, 0):
        return 16  # here a product is unrolled into multiply-adds, and a large one is slow to compile
    most = 128 if item_bytes == 2 else 64 if cuda_capability_geq(9, 0) else 32  # more would spill registers
    return most if channels * item_bytes <= 256 else most // 2


@triton.jit
def _add_step(total: tl.tensor, step: Step, tile: Tile, inputs: tl.tuple, RATIO: tl.constexpr) -> tl.tensor:
    """total [cells, channels] += weights [cells, bins] @ gradient [bins, channels]."""
    source, channels, in_channels = inputs
    gradient = tl.load(source + step.row[:, None] * channels, step.valid[:, None] & in_channels, 0.0)
    by_row = cell_weights(step.y, tile.top, tile.height, SIDE, RATIO)
    by_column = cell_weights(step.x, tile.left, tile.width, SIDE, RATIO)
    weights = tl.reshape(by_row[:, None, :] * by_column[None, :, :], (SIDE * SIDE, gradient.shape[0]))
    if gradient.shape[0] == 1:
        total += tl.where(weights > 0, weights * gradient.to(tl.float32), 0.0)
    elif gradient.dtype == tl.float32:
        total = tl.dot(weights, gradient, total, input_precision=float32_product())
    else:  # in two parts, as half precision would round the weights
        rounded = weights.to(gradient.dtype)
        total = tl.dot(rounded, gradient, total)
        total = tl.dot((weights - rounded.to(tl.float32)).to(gradient.dtype), gradient, total)
    return total


@kernel(
    triton.Config({"BYTES": 256, "SCAN": 256}, num_warps=4, num_stages=1),
    triton.Config({"BYTES": 128, "SCAN": 128}, num_warps=4, num_stages=1),
    triton.Config({"BYTES": 512, "SCAN": 128}, num_warps=4, num_stages=1),
    exact=True,
)
def roi_align_backward_kernel(
    upstream: tl.tensor,  # [K, HEIGHT, WIDTH, CHANNELS]
    gradients: tl.tuple,  # per level [B, CHANNELS, H, W]
    table: tl.tensor,
    tiling: tl.tuple,
    images: tl.int32,
    rois: tl.int32,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    MAPS_LAST: tl.constexpr,
    BYTES: tl.constexpr,  # how much of a cell's channels one program takes
    SCAN: tl.constexpr,
) -> None:
    """gradient[c, y, x] = the sum over all bins of weight(y) * weight(x) * upstream[bin, c]."""
    item_bytes: tl.constexpr = upstream.dtype.element_ty.primitive_bitwidth // 8
    block: tl.constexpr = fitted_block(CHANNELS, BYTES // item_bytes, 16)
    step: tl.constexpr = _step_size(item_bytes, block)
    last_step: tl.constexpr = step // 4 if step >= 64 else 0  # a product takes at least 16
    lists = lists_in(table, rois)
    tile, channel = program_tile(tiling, images, CHANNELS, block, SIDE, MARGIN=1)
    channel = channel[None, :]
    inputs = (upstream + channel, CHANNELS, channel < CHANNELS)
    zeros = tl.zeros((SIDE * SIDE, block), tl.float32)
    total = add_bins(zeros, lists, tile, inputs, _add_step, RATIO, SCAN, step, last_step, HEIGHT, WIDTH)
    if tl.sum(total * 0) != 0:  # the product may have spread 0 * inf: go bin by bin
        total = add_bins(zeros, lists, tile, inputs, _add_step, RATIO, SCAN, 1, 0, HEIGHT, WIDTH)
    cell = tl.arange(0, SIDE * SIDE)[:, None]
    y = tile.top + cell // SIDE
    x = tile.left + cell % SIDE
    width = tile.width.to(tl.int64)
    offset = map_offset(tile.image, channel, y * width + x, tile.height * width, CHANNELS, MAPS_LAST)
    tl.store(pick(gradients, tile.level) + offset, total, (y < tile.height) & (x < tile.width) & (channel < CHANNELS))


def roi_align_backward(
    gradients: Gradients,
    upstream: torch.Tensor,
    boxes: torch.Tensor,
    counts: torch.Tensor | None,
    *,
    sampling: Sampling,
    scales: tuple[float, ...],
    rule: tuple[float, ...] | None,
    channels_last: bool,
) -> None:
    maps = tuple(gradients.maps)
    images, channels, _, _ = maps[0].shape
    kind = "aligned" if sampling.aligned else "align"
    by_bin, table = list_rois(upstream, boxes, counts, images=images, scales=scales, rule=rule, kind=kind)
    tiling, tiles = tile_maps(SIDE.value, *[level.shape for level in maps])
    cell_bytes = channels * upstream.itemsize
    roi_align_backward_kernel[lambda config: (tiles * cdiv(cell_bytes, config["BYTES"]),)](
        by_bin,
        maps,
        table,
        tiling,
        images,
        rois=upstream.shape[0],
        CHANNELS=channels,
        HEIGHT=sampling.height,
        WIDTH=sampling.width,
        RATIO=sampling.ratio,
        MAPS_LAST=not maps[0].is_contiguous(),
    )
