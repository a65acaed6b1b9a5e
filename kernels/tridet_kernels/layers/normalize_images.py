"""From pixels to a network's channels-last input. A program writes a run of the values in one row of one image."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import floats
from tridet_kernels.runtime.launch import Config, cdiv, kernel

CONFIGS = triton.Config({"BLOCK": 1024}, num_warps=4), triton.Config({"BLOCK": 2048}, num_warps=8)


@triton.jit
def _program_run(height: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's image and row, and the column and channel of each of its values."""
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = index // CHANNELS
    return tl.program_id(0) // height, tl.program_id(0) % height, x, index - x * CHANNELS


@triton.jit
def _store_normalised(
    batch: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    x: tl.tensor,
    channel: tl.tensor,
    width: tl.tensor,
    scales: tl.tuple,
    shifts: tl.tuple,
) -> None:
    normalised = values * scales[0] + shifts[0]
    for other in tl.static_range(1, len(scales)):
        normalised = tl.where(channel == other, values * scales[other] + shifts[other], normalised)
    row = batch + tl.program_id(0).to(tl.int64) * width * len(scales)
    tl.store(
        row + tl.program_id(1) * x.shape[0] + tl.arange(0, x.shape[0]), tl.where(inside, normalised, 0.0), x < width
    )


@kernel(*CONFIGS)
def normalize_images_kernel(
    pixels: tl.tensor,  # [B, C, rows, columns], of any strides
    image_sizes: tl.tensor,  # [B, 2]
    batch: tl.tensor,  # [B, height, width, C]
    scales: tl.tuple,  # one for each channel
    shifts: tl.tuple,
    height: tl.int32,
    width: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """batch[b, y, x, c] = pixels[b, c, y, x] * scales[c] + shifts[c] inside image b, and 0 outside it."""
    image, y, x, channel = _program_run(height, len(scales), BLOCK)
    image_height = tl.minimum(tl.load(image_sizes + image * 2), rows)
    image_width = tl.minimum(tl.maximum(tl.load(image_sizes + image * 2 + 1), 0), columns).to(tl.int32)
    inside = x < tl.where(y < image_height, image_width, 0)
    source = pixels + image * image_stride + y * row_stride + (channel * channel_stride + x * column_stride)
    _store_normalised(batch, tl.load(source, inside, 0).to(tl.float32), inside, x, channel, width, scales, shifts)


@triton.jit
def _neighbours(position: tl.tensor, size: tl.tensor, source_size: tl.tensor) -> tl.tuple:
    """The two source pixels that bilinear resizing reads along one axis, and the second one's weight."""
    source = tl.maximum(tl.div_rn(source_size.to(tl.float32), size.to(tl.float32)) * (position + 0.5) - 0.5, 0.0)
    first = tl.minimum(source.to(tl.int32), source_size - 1)
    weight = source - first
    return first, tl.where(weight > 0, tl.minimum(first + 1, source_size - 1), first), weight


@kernel(*CONFIGS)
def resize_images_kernel(
    pixels: tl.tensor,  # [C, H, W] images, end to end
    table: tl.tensor,  # [B, 5]: an image's start, its height and width, and those to resize it to
    batch: tl.tensor,  # [B, height, width, C]
    scales: tl.tuple,  # one for each channel
    shifts: tl.tuple,
    height: tl.int32,
    width: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """batch[b, y, x, c] = resized image b at [c, y, x] * scales[c] + shifts[c], and 0 outside it."""
    image, y, x, channel = _program_run(height, len(scales), BLOCK)
    entry = table + image * 5
    source_height = tl.load(entry + 1).to(tl.int32)
    source_width = tl.load(entry + 2).to(tl.int32)
    image_height = tl.load(entry + 3).to(tl.int32)
    image_width = tl.load(entry + 4).to(tl.int32)
    inside = x < tl.where(y < image_height, image_width, 0)
    top, bottom, down = _neighbours(y, image_height, source_height)
    left, right, across = _neighbours(x, image_width, source_width)
    source = pixels + tl.load(entry)
    plane = channel * (source_height * source_width)
    values = tl.zeros((BLOCK,), tl.float32)
    for lower in tl.static_range(2):
        row = source + (bottom if lower else top) * source_width
        first = tl.load(row + (plane + left), inside, 0).to(tl.float32)
        second = tl.load(row + (plane + right), inside, 0).to(tl.float32)
        values += (down if lower else 1 - down) * (first + across * (second - first))
    _store_normalised(batch, values, inside, x, channel, width, scales, shifts)


def normalize_images(
    out: torch.Tensor,
    images: Sequence[torch.Tensor],
    image_sizes: torch.Tensor | None,
    *,
    scales: Sequence[float],
    shifts: Sequence[float],
    resize_to: Sequence[Sequence[int]] | None,
    **_: object,
) -> None:
    count, channels, height, width = out.shape
    common = out, floats(scales), floats(shifts), height, width

    def grid(config: Config) -> tuple[int, int]:
        return count * height, cdiv(width * channels, config["BLOCK"])

    if image_sizes is not None:
        [pixels] = images
        normalize_images_kernel[grid](pixels, image_sizes, *common, *pixels.shape[2:], *pixels.stride())
        return
    table: list[int] = []
    start = 0
    for index, image in enumerate(images):
        size = image.shape[1:]
        table += (start, *size, *(resize_to[index] if resize_to else size))
        start += image.numel()
    on_host = torch.tensor(table, dtype=torch.int64, device="cpu", pin_memory=out.is_cuda)
    pixels = torch.cat([image.reshape(-1) for image in images])
    resize_images_kernel[grid](pixels, on_host.to(out.device, non_blocking=True), *common)
