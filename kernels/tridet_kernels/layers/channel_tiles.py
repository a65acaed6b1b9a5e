"""Walking a dense map of either layout in [pixels, channels] tiles, for kernels that treat each channel by itself.

A program takes a block of channels and a chunk of the pixels of all images. In NCHW the block is one channel, and its
pixels run on from one image's plane into the next, so that small planes waste no lanes.

Loads are vectors only where the compiler knows that the contiguous dimension is a multiple of their width. A kernel
learns that from `x // width * width`. For channels the width is a constant. A plane's size changes with the image and
must not recompile, so an NCHW kernel holds a vector path and a scalar path, and chooses when it runs.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.runtime.launch import cdiv, power_of_two

WIDEST = tl.constexpr(8)  # elements in a 16-byte load of half precision
TILE = tl.constexpr(2048)  # elements
MAX_BLOCK = 64
MAX_CHUNKS = tl.constexpr(1024)
PROGRAMS = 1056  # eight for each multiprocessor of an H100; a constant, so that every GPU sums in the same order


class Tiling(NamedTuple):
    """A launch's grid, and then the arguments that tell a kernel about the map, in the order of its parameters."""

    grid: tuple[int, int]  # blocks of channels, and chunks of pixels
    pitch: int  # of a dense map: the stride of a pixel in channels-last order, and of an image in NCHW
    pixels: int  # in all images
    chunk: int  # pixels for each program
    channels: int
    plane: int  # pixels in one image
    channels_last: bool
    block: int  # channels for each program
    width: int  # of a vector load


@functools.lru_cache(4096)
def tiling(shape: torch.Size, channels_last: bool) -> Tiling:
    images, channels, height, width = shape
    plane = height * width
    pixels = images * plane
    channels_last = channels_last or plane == 1
    block = min(MAX_BLOCK, power_of_two(channels)) if channels_last else 1
    blocks = cdiv(channels, block)
    rows = TILE.value // block
    chunk = rows * cdiv(cdiv(pixels, rows), min(MAX_CHUNKS.value, cdiv(PROGRAMS, blocks)))
    pitch = channels if channels_last else channels * plane
    vector = math.gcd(channels, WIDEST.value) if channels_last else WIDEST.value
    return Tiling((blocks, cdiv(pixels, chunk)), pitch, pixels, chunk, channels, plane, channels_last, block, vector)


def pitched(tensor: torch.Tensor, tiles: Tiling) -> tuple[torch.Tensor, int]:
    """The map and its pitch. It is copied unless it is dense, or an aligned slice of a dense map's channels.

    A concatenation hands such slices to the backward pass.
    """
    channels_last = tiles.channels_last
    _, _, height, width = shape = tensor.shape
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if tensor.is_contiguous(memory_format=layout):
        return tensor, tiles.pitch
    pitch = tensor.stride(3 if channels_last else 0)
    strides = (height * width * pitch, 1, width * pitch, pitch) if channels_last else (pitch, height * width, width, 1)
    is_slice = all(size == 1 or actual == wanted for size, actual, wanted in zip(shape, tensor.stride(), strides))
    if is_slice and pitch % tiles.width == 0 and tensor.storage_offset() % WIDEST.value == 0:
        return tensor, pitch
    return tensor.contiguous(memory_format=layout), tiles.pitch


@triton.jit
def takes_path(plane: tl.tensor, SCALAR: tl.constexpr, CHANNELS_LAST: tl.constexpr) -> tl.tensor:
    """Whether this map takes the scalar path, or the vector path. A channels-last kernel has only the latter."""
    return True if CHANNELS_LAST else (plane % WIDEST != 0) == SCALAR


@triton.jit
def program_channels(
    channels: tl.tensor, CHANNELS_LAST: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """This program's [1, BLOCK] channels, and which of them exist."""
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return channel, channel < (channels // WIDTH * WIDTH if CHANNELS_LAST else channels)


@triton.jit
def program_pixels(pixels: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """This program's first pixel, and how many it has."""
    first = tl.program_id(1).to(tl.int64) * chunk
    return first, tl.minimum(pixels - first, chunk).to(tl.int32)


@triton.jit
def tile_offsets(
    pixel: tl.tensor,  # the tile's first
    channel: tl.tensor,
    pitch: tl.tensor,
    plane: tl.tensor,
    SCALAR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[TILE // BLOCK, BLOCK] offsets in a map of this pitch."""
    row = tl.arange(0, TILE // BLOCK)[:, None]
    width: tl.constexpr = 1 if SCALAR else WIDTH
    pitch = pitch // width * width
    if CHANNELS_LAST:
        offset = (pixel + row) * pitch + channel
    else:
        plane = plane // width * width
        image = pixel // plane
        place = (pixel - image * plane).to(tl.int32) // width * width
        # Rows from `plane - place` on lie in later images. They are few, so a multiplication divides them exactly.
        beyond = row // width * width - (plane - place)
        reciprocal = tl.full((), 0xFFFFFFFF, tl.uint32) // plane.to(tl.uint32) + 1
        later = tl.where(beyond < 0, 0, 1 + tl.umulhi(beyond.to(tl.uint32), reciprocal).to(tl.int32))
        later = tl.max_constancy(later, (width, 1)).to(tl.uint32)
        start = image * pitch + tl.program_id(0).to(tl.int64) * plane + place
        offset = start + later.to(tl.int64) * (pitch - plane) + row
    return offset


@triton.jit
def tile_mask(
    remaining: tl.tensor, exists: tl.tensor, SCALAR: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Which elements of a tile exist, if `remaining` pixels are left from its first on."""
    row = tl.arange(0, TILE // BLOCK)[:, None]
    width: tl.constexpr = 1 if SCALAR else WIDEST
    return (row < remaining) & exists if CHANNELS_LAST else row < remaining // width * width
