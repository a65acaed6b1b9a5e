"""A batch from patches of decoded images. A program writes one block of one image, from each patch that meets it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import floats
from tridet_kernels.runtime.launch import Config, cdiv, kernel

GREY = tl.constexpr(114.0)
LONGEST_SIDE = tl.constexpr(2**24)
FIELDS = tl.constexpr(9)


@triton.jit
def _is_readable(patch: tl.tensor, pixel_count: tl.tensor) -> tl.tensor:
    """Whether a patch has a window among the pixels, and sizes that fit 32 bits."""
    start = tl.load(patch)
    readable = (start >= 0) & (start < pixel_count)
    for field in tl.static_range(1, 8):
        value = tl.load(patch + field)
        least = -LONGEST_SIDE if field == 4 or field == 5 else 1  # the top and the left may be negative
        readable &= (value >= least) & (value <= LONGEST_SIDE)
    end = start + (tl.load(patch + 2) - 1) * tl.load(patch + 1) + tl.load(patch + 3)
    return readable & (end <= pixel_count)


@triton.jit
def _first_tap(position: tl.tensor, source_side: tl.tensor, side: tl.tensor) -> tl.tuple:
    """The first source pixel under the triangle filter at each position, and its distance from the filter's centre.

    Distances count in steps of 1 / (2 * side) source pixels, so they are whole numbers, and exact in any image.
    """
    # A pixel a little past the centre, whatever the rounding. Both products may wrap, but their difference is right.
    past = ((position + 0.5) * (source_side / side)).to(tl.int32) + 8
    distance = (2 * past + 1) * side - (2 * position + 1) * source_side
    radius = 2 * tl.maximum(source_side, side)
    steps_back = tl.minimum((distance + radius - 1) // (2 * side), past)
    return past - steps_back, distance - 2 * side * steps_back


@triton.jit
def _tap_count(source_side: tl.tensor, side: tl.tensor) -> tl.tensor:
    return 1 if source_side == side else tl.cdiv(2 * tl.maximum(source_side, side), side)


@triton.jit
def _tap(number: tl.tensor, first: tl.tensor, distance: tl.tensor, source_side: tl.tensor, side: tl.tensor) -> tl.tuple:
    """A source pixel, and its weight in proportion to the other taps'. Past the window's end the weight is 0."""
    weight = tl.maximum(2 * tl.maximum(source_side, side) - tl.abs(distance + 2 * number * side), 0)
    index = first + number
    return tl.minimum(index, source_side - 1), tl.where(index < source_side, weight, 0).to(tl.float32)


@triton.jit
def _matrix_row(row: tl.tensor) -> tl.tuple:
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def _recoloured(red: tl.tensor, green: tl.tensor, blue: tl.tensor, row: tl.tuple) -> tl.tensor:
    return tl.minimum(tl.maximum(row[3] + red * row[0] + green * row[1] + blue * row[2], 0.0), 255.0)


@triton.jit
def _resampled(pixels: tl.tensor, patch: tl.tensor, matrix: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """The recoloured and resized window's red, green and blue, at rows `y` and columns `x` of its place."""
    window = pixels + 3 * tl.load(patch)
    row_bytes = 3 * tl.load(patch + 1).to(tl.int32)
    rows = tl.load(patch + 2).to(tl.int32)
    columns = tl.load(patch + 3).to(tl.int32)
    height = tl.load(patch + 6).to(tl.int32)
    width = tl.load(patch + 7).to(tl.int32)
    to_red = _matrix_row(matrix)
    to_green = _matrix_row(matrix + 4)
    to_blue = _matrix_row(matrix + 8)
    # A position outside the place reads the nearest one inside it, so that no load needs a mask.
    y = tl.minimum(tl.maximum(y, 0), height - 1)
    x = tl.minimum(tl.maximum(x, 0), width - 1)
    x = tl.where(tl.load(patch + 8) != 0, width - 1 - x, x)
    first_row, row_distance = _first_tap(y, rows, height)
    first_column, column_distance = _first_tap(x, columns, width)
    column_taps = _tap_count(columns, width)

    total = tl.zeros((y.shape[0], x.shape[1]), tl.float32)
    red_sum = total
    green_sum = total
    blue_sum = total
    for down in range(_tap_count(rows, height)):
        row, row_weight = _tap(down, first_row, row_distance, rows, height)
        line = window + row.to(tl.int64) * row_bytes
        for across in range(column_taps):
            column, column_weight = _tap(across, first_column, column_distance, columns, width)
            pixel = line + 3 * column
            red = tl.load(pixel).to(tl.float32)
            green = tl.load(pixel + 1).to(tl.float32)
            blue = tl.load(pixel + 2).to(tl.float32)
            weight = row_weight * column_weight
            total += weight
            red_sum += weight * _recoloured(red, green, blue, to_red)
            green_sum += weight * _recoloured(red, green, blue, to_green)
            blue_sum += weight * _recoloured(red, green, blue, to_blue)
    return red_sum / total, green_sum / total, blue_sum / total


@kernel(triton.Config({"ROWS": 16, "COLUMNS": 32}, num_warps=4))
def augment_images_kernel(
    batch: tl.tensor,  # [B, height, width, 3]
    pixels: tl.tensor,  # [pixel_count, 3]
    patches: tl.tensor,  # [B, patch_count, FIELDS], as the reference's `Patch`
    colours: tl.tensor,  # [B, patch_count, 3, 4]
    image_sizes: tl.tensor,  # [B, 2]
    scales: tl.tuple,  # one for each channel
    shifts: tl.tuple,
    pixel_count: tl.int64,
    patch_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """batch[b, y, x, c] = the last patch of image b at [y, x, c] * scales[c] + shifts[c], and 0 outside the image."""
    blocks_across = tl.cdiv(width, COLUMNS)
    blocks_down = tl.cdiv(height, ROWS)
    band = tl.program_id(0) // blocks_across
    image = (band // blocks_down).to(tl.int64)
    block_top = band % blocks_down * ROWS
    block_left = tl.program_id(0) % blocks_across * COLUMNS
    y = block_top + tl.arange(0, ROWS)[:, None]
    x = block_left + tl.arange(0, COLUMNS)[None, :]
    image_height = tl.minimum(tl.maximum(tl.load(image_sizes + 2 * image), 0), height).to(tl.int32)
    image_width = tl.minimum(tl.maximum(tl.load(image_sizes + 2 * image + 1), 0), width).to(tl.int32)

    red = tl.full((ROWS, COLUMNS), GREY, tl.float32)
    green = red
    blue = red
    for number in range(patch_count):
        index = image * patch_count + number
        patch = patches + index * FIELDS
        top = tl.load(patch + 4).to(tl.int32)
        left = tl.load(patch + 5).to(tl.int32)
        bottom = top + tl.load(patch + 6).to(tl.int32)
        right = left + tl.load(patch + 7).to(tl.int32)
        meets_rows = (top < block_top + ROWS) & (block_top < tl.minimum(bottom, image_height))
        meets_columns = (left < block_left + COLUMNS) & (block_left < tl.minimum(right, image_width))
        if meets_rows & meets_columns:
            if _is_readable(patch, pixel_count):
                new_red, new_green, new_blue = _resampled(pixels, patch, colours + index * 12, y - top, x - left)
                covered = (y >= top) & (y < bottom) & (x >= left) & (x < right)
                red = tl.where(covered, new_red, red)
                green = tl.where(covered, new_green, green)
                blue = tl.where(covered, new_blue, blue)

    inside = (y < image_height) & (x < image_width)
    target = batch + 3 * ((image * height + y) * width + x)
    channels = red, green, blue
    for channel in tl.static_range(3):
        value = channels[channel] * scales[channel] + shifts[channel]
        if batch.dtype.element_ty == tl.uint8:
            value += 0.5  # the cast rounds down
        value = tl.where(inside, value, 0.0).to(batch.dtype.element_ty)
        tl.store(target + channel, value, (y < height) & (x < width))


def augment_images(
    out: torch.Tensor,
    pixels: torch.Tensor,
    patches: torch.Tensor,
    colours: torch.Tensor,
    image_sizes: torch.Tensor,
    *,
    scales: Sequence[float],
    shifts: Sequence[float],
    **_: object,
) -> None:
    count, _channels, height, width = out.shape

    def grid(config: Config) -> tuple[int]:
        return (count * cdiv(height, config["ROWS"]) * cdiv(width, config["COLUMNS"]),)

    tensors = out, pixels, patches, colours, image_sizes
    augment_images_kernel[grid](*tensors, floats(scales), floats(shifts), len(pixels), patches.shape[1], height, width)
