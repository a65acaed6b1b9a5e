"""A pyramid's levels on one channels-last canvas, so that a head's convolution is one call and not one a level.

Zeros lie between the levels, as a 3x3 convolution would have padded them. Each level is at the top left of a slot, and
the slots cover the canvas, which is about an eighth larger than the levels together. For a large batch, the device's
time matters more than the host's, so the first level is then a canvas by itself, and the rest waste only a thirtieth.

    +---------+----+
    |  1      | 2  |
    |         +----+
    |         | 3  |
    +---------+----+

A program of a kernel takes a chunk of the pixels of one level, or of one slot, in one image, and a block of channels.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import count_blocks, floats, locate, pick
from tridet_kernels.runtime.launch import cdiv, power_of_two

Maps = Sequence[torch.Tensor]
Size = tuple[int, int]  # height and width
TILE = tl.constexpr(4096)  # elements that a program takes in one step
MAX_CHANNELS = 256  # in a block
LARGE_LEVEL = 40_000  # pixels in all images; two of 800x1344 have 33,600 at stride 8


class _Slot(NamedTuple):
    """One level's place. A slot of no size gets no programs."""

    level: Size = (0, 0)
    size: Size = (0, 0)
    corner: tuple[int, int] = (0, 0)  # top and left
    canvas: Size = (0, 0)


class Slots(NamedTuple):
    """All the levels' places, as the kernels take them. See `levels` for why they are floats."""

    heights: tuple[float, ...]
    widths: tuple[float, ...]
    slot_heights: tuple[float, ...]
    slot_widths: tuple[float, ...]
    tops: tuple[float, ...]
    lefts: tuple[float, ...]
    canvas_heights: tuple[float, ...]
    canvas_widths: tuple[float, ...]


class ChunkShape(NamedTuple):
    elements: int
    max_channels: int = MAX_CHANNELS


class Chunks(NamedTuple):
    """How to launch a kernel on all the chunks."""

    grid: tuple[int, int]
    arguments: tuple[Slots, int, int, int, int]  # its parameters slots, per_image, CHANNELS, BLOCK and CHUNK
    per_image: int
    size: int


class Layout:
    """Where the levels of these [B, C, H, W] shapes lie."""

    def __init__(self, shapes: Sequence[torch.Size]) -> None:
        if any(shape[:2] != shapes[0][:2] for shape in shapes):
            raise ValueError(f"the levels differ in their images or channels: {list(map(list, shapes))}")
        self.images = shapes[0][0]
        self.sizes = [(height, width) for _, _, height, width in shapes]
        height, width = self.sizes[0]
        self.alone = int(len(shapes) == 1 or self.images * height * width > LARGE_LEVEL)  # levels that share nothing
        separate = [_Slot(level=size, size=size, canvas=size) for size in self.sizes[: self.alone]]
        shared = _side_by_side(self.sizes[self.alone :])
        self.canvas_sizes = [slot.canvas for slot in separate + shared[:1]]
        self.slots = _by_field(separate + shared)
        self.shared_slots = _by_field([_Slot()] * self.alone + shared)
        self._chunks: dict[tuple[int, ChunkShape, bool, bool], Chunks] = {}

    def chunks(self, channels: int, shape: ChunkShape, whole_slots: bool, shared_only: bool = False) -> Chunks:
        """A kernel that writes canvases takes `whole_slots`, to put zeros around the levels."""
        key = channels, shape, whole_slots, shared_only
        if key not in self._chunks:
            slots = self.shared_slots if shared_only else self.slots
            block, blocks = channel_blocks(channels, shape.max_channels)
            size = shape.elements // block
            extents = (slots.slot_heights, slots.slot_widths) if whole_slots else (slots.heights, slots.widths)
            per_image = count_blocks(*extents, 1, size)
            arguments = slots, per_image, channels, block, size
            self._chunks[key] = Chunks((self.images * per_image, blocks), arguments, per_image, size)
        return self._chunks[key]


_layout = functools.lru_cache(256)(Layout)


def layout_of(levels: Maps) -> Layout:
    return _layout(tuple([level.shape for level in levels]))


def _side_by_side(sizes: Sequence[Size]) -> list[_Slot]:
    """The first level on the left, and the others in a column beside it."""
    if not sizes:
        return []
    (first_height, first_width), *stacked = sizes
    *tops, bottom = accumulate([height + 1 for height, _ in stacked], initial=0)
    left = first_width + 1
    column_width = max([width for _, width in stacked], default=0)
    canvas_height = max(first_height, bottom - 1)
    canvas = canvas_height, left + column_width
    slots = [_Slot(sizes[0], (canvas_height, left), (0, 0), canvas)]
    for level, top, end in zip(stacked, tops, [*tops[1:], canvas_height]):
        slots.append(_Slot(level, (end - top, column_width), (top, left), canvas))
    return slots


def _by_field(slots: Sequence[_Slot]) -> Slots:
    rows = [(*slot.level, *slot.size, *slot.corner, *slot.canvas) for slot in slots]
    return Slots._make(map(floats, zip(*rows)))


def new_map(like: torch.Tensor, images: int, channels: int, height: int, width: int) -> torch.Tensor:
    """Channels-last."""
    strides = height * width * channels, 1, width * channels, channels
    return like.new_empty_strided((images, channels, height, width), strides)


def new_maps(like: torch.Tensor, sizes: Sequence[Size]) -> Maps:
    """Maps of these sizes, with the images and channels of `like`."""
    images, channels, _, _ = like.shape
    return [new_map(like, images, channels, height, width) for height, width in sizes]


def dense_maps(maps: Maps) -> Maps:
    """Maps from elsewhere as the kernels assume: channels-last and aligned."""
    return [
        level.clone(memory_format=torch.channels_last)
        if level.data_ptr() % 16
        else level.contiguous(memory_format=torch.channels_last)
        for level in maps
    ]


def as_pair(canvases: Maps) -> tuple[torch.Tensor, torch.Tensor]:
    """The first level's canvas and the others', which may be the same one. This is how kernels take canvases."""
    return canvases[0], canvases[-1]


@functools.lru_cache(256)
def channel_blocks(channels: int, limit: int = MAX_CHANNELS) -> tuple[int, int]:
    """The channels that a program takes, and how many programs it takes to cover them."""
    block = min(limit, power_of_two(channels))
    return block, cdiv(channels, block)


@triton.jit
def program_row(height: tl.tensor, width: tl.tensor, PIXELS: tl.constexpr) -> tl.tuple:
    """For a program that takes PIXELS of one row of a lone map: its image, y, [PIXELS, 1] x, and those pixels."""
    blocks = tl.cdiv(width, PIXELS)
    row = tl.program_id(0) // blocks
    x = tl.program_id(0) % blocks * PIXELS + tl.arange(0, PIXELS)[:, None]
    return (row // height).to(tl.int64), row % height, x, row.to(tl.int64) * width + x


class Chunk(NamedTuple):
    image: tl.tensor
    level: tl.tensor
    first: tl.tensor  # of the level's or the slot's pixels, which count row by row
    count: tl.tensor
    columns: tl.tensor  # of the level or the slot
    height: tl.tensor  # of the level
    width: tl.tensor
    corner: tl.tensor  # the level's first pixel, among all those of its canvas
    pitch: tl.tensor  # the canvas's width


@triton.jit
def program_chunk(slots: tl.tuple, per_image: tl.tensor, CHUNK: tl.constexpr, WHOLE_SLOTS: tl.constexpr) -> tl.tuple:
    """Undo `Layout.chunks` for this program."""
    heights = slots.slot_heights if WHOLE_SLOTS else slots.heights
    widths = slots.slot_widths if WHOLE_SLOTS else slots.widths
    image = (tl.program_id(0) // per_image).to(tl.int64)
    level, first, pixels, _ = locate(tl.program_id(0) % per_image, heights, widths, 1, CHUNK)
    pitch = _of_level(slots.canvas_widths, level)
    top = image * _of_level(slots.canvas_heights, level) + _of_level(slots.tops, level)
    return Chunk(
        image,
        level,
        first.to(tl.int32),
        tl.minimum(pixels - first, CHUNK).to(tl.int32),
        _of_level(widths, level),
        _of_level(slots.heights, level),
        _of_level(slots.widths, level),
        top * pitch + _of_level(slots.lefts, level),
        pitch,
    )


@triton.jit
def _of_level(values: tl.tuple, level: tl.tensor) -> tl.tensor:
    return pick(values, level).to(tl.int32)


@triton.jit
def chunk_map(maps: tl.tuple, chunk: tl.tuple) -> tl.tensor:
    """The chunk's map, among one for each level or among the canvases."""
    return pick(maps, tl.minimum(chunk.level, len(maps) - 1))


@triton.jit
def find_pixels(chunk: tl.tuple, index: tl.tensor, ON_CANVAS: tl.constexpr) -> tl.tuple:
    """Where the chunk's pixels lie, on the canvas or in the level's own map; and whether they belong to the level."""
    y = (chunk.first + index) // chunk.columns
    x = chunk.first + index - y * chunk.columns
    if ON_CANVAS:
        pixel = chunk.corner + (y * chunk.pitch + x)
    else:
        pixel = chunk.image * chunk.height * chunk.width + (y * chunk.width + x)
    return pixel, (index < chunk.count) & (y < chunk.height) & (x < chunk.width)
