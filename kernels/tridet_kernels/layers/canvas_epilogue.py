"""Bias and ReLU for all levels at once, and moving the levels onto and off their canvases in the same pass."""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.layers.canvas import (
    TILE,
    Chunks,
    ChunkShape,
    Layout,
    Maps,
    as_pair,
    chunk_map,
    find_pixels,
    new_maps,
    program_chunk,
)
from tridet_kernels.layers.epilogue import apply_relu
from tridet_kernels.runtime.launch import LaunchCache, kernel, warps

ONE_TILE = ChunkShape(TILE.value)
SUMMED = ChunkShape(8 * TILE.value)


@kernel(*warps(4, 8), in_place=["targets"])
def canvas_epilogue_kernel(
    sources: tl.tuple,  # canvases if FROM_CANVAS, else [B, H, W, C] for each level
    targets: tl.tuple,  # likewise, by TO_CANVAS
    bias: tl.tensor,  # [C], or None
    slots: tl.tuple,
    per_image: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    FROM_CANVAS: tl.constexpr,
    TO_CANVAS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    """target = relu(source + bias) on each level, and 0 around it on a canvas."""
    chunk = program_chunk(slots, per_image, CHUNK, TO_CANVAS)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = tl.arange(0, CHUNK)[:, None]
    source, on_level = find_pixels(chunk, index, FROM_CANVAS)
    target, _ = find_pixels(chunk, index, TO_CANVAS)
    values = tl.load(chunk_map(sources, chunk) + source * CHANNELS + channel, on_level & (channel < CHANNELS))
    if bias is not None:
        values = values.to(tl.float32) + tl.load(bias + channel, channel < CHANNELS).to(tl.float32)
    if RELU:
        values = apply_relu(values)
    values = tl.where(on_level, values, 0.0)
    tl.store(
        chunk_map(targets, chunk) + target * CHANNELS + channel, values, (index < chunk.count) & (channel < CHANNELS)
    )


@kernel(*warps(8, 4))
def canvas_epilogue_backward_kernel(
    upstream: tl.tuple,  # canvases if TO_CANVAS, else [B, H, W, C] for each level
    outputs: tl.tuple,  # likewise; None without ReLU
    gradients: tl.tuple,  # canvases
    partials: tl.tensor,  # [programs, C]
    slots: tl.tuple,
    per_image: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    TO_CANVAS: tl.constexpr,
) -> None:
    """gradient = upstream where output > 0, and 0 elsewhere. The bias's is its sum, of which a program stores part."""
    chunk = program_chunk(slots, per_image, CHUNK, True)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((TILE // BLOCK, BLOCK), tl.float32)
    for start in range(0, chunk.count, TILE // BLOCK):
        index = start + tl.arange(0, TILE // BLOCK)[:, None]
        target, on_level = find_pixels(chunk, index, TO_CANVAS)
        source, _ = find_pixels(chunk, index, True)
        mask = on_level & (channel < CHANNELS)
        gradient = tl.load(chunk_map(upstream, chunk) + target * CHANNELS + channel, mask, 0.0).to(tl.float32)
        if outputs is not None:
            output = tl.load(chunk_map(outputs, chunk) + target * CHANNELS + channel, mask, 0.0)
            gradient = tl.where(output <= 0, 0.0, gradient)
        in_slot = (index < chunk.count) & (channel < CHANNELS)
        tl.store(chunk_map(gradients, chunk) + source * CHANNELS + channel, gradient, in_slot)
        total += gradient
    row = partials + tl.program_id(0).to(tl.int64) * CHANNELS
    tl.store(row + channel, tl.sum(total, 0, keep_dims=True), channel < CHANNELS)


def _launch(
    cache: LaunchCache,
    chunks: Chunks,
    sources: Maps,
    targets: Maps,
    from_canvas: bool,
    to_canvas: bool,
    bias: torch.Tensor | None = None,
    relu: bool = False,
) -> None:
    canvas_epilogue_kernel.launch_at(
        cache.setdefault((from_canvas, to_canvas), {}),
        chunks.grid,
        as_pair(sources) if from_canvas else tuple(sources),
        as_pair(targets) if to_canvas else tuple(targets),
        bias,
        *chunks.arguments,
        from_canvas,
        to_canvas,
        relu,
    )


def pack(cache: LaunchCache, levels: Maps, layout: Layout) -> Maps:
    """The canvases. A level that is a canvas by itself is not copied."""
    canvases = [*levels[: layout.alone], *new_maps(levels[0], layout.canvas_sizes[layout.alone :])]
    chunks = layout.chunks(levels[0].shape[1], ONE_TILE, whole_slots=True, shared_only=True)
    _launch(cache, chunks, levels, canvases, from_canvas=False, to_canvas=True)
    return canvases


def unpack(cache: LaunchCache, canvases: Maps, layout: Layout) -> Maps:
    """Undo `pack`."""
    levels = [*canvases[: layout.alone], *new_maps(canvases[0], layout.sizes[layout.alone :])]
    chunks = layout.chunks(canvases[0].shape[1], ONE_TILE, whole_slots=False, shared_only=True)
    _launch(cache, chunks, canvases, levels, from_canvas=True, to_canvas=False)
    return levels


def canvas_epilogue(
    cache: LaunchCache,
    canvases: Maps,
    targets: Maps,
    bias: torch.Tensor | None,
    layout: Layout,
    relu: bool,
    to_canvas: bool,
) -> Maps:
    """Fill `targets`, which may be `canvases` themselves. Without `to_canvas`, give each level a map of its own."""
    if not to_canvas:
        targets = [*targets[: layout.alone], *new_maps(canvases[0], layout.sizes[layout.alone :])]
    chunks = layout.chunks(canvases[0].shape[1], ONE_TILE, whole_slots=to_canvas)
    _launch(cache, chunks, canvases, targets, from_canvas=True, to_canvas=to_canvas, bias=bias, relu=relu)
    return targets


def canvas_epilogue_backward(
    cache: LaunchCache, upstream: Maps, outputs: Maps, layout: Layout, to_canvas: bool
) -> tuple[Maps, torch.Tensor]:
    """The gradients of the canvases, and the partial sums of the bias's. `outputs` is empty without ReLU."""
    channels = upstream[0].shape[1]
    chunks = layout.chunks(channels, SUMMED, whole_slots=True)
    gradients = list(map(torch.empty_like, upstream)) if to_canvas else new_maps(upstream[0], layout.canvas_sizes)
    partials = upstream[0].new_empty((chunks.grid[0], channels), dtype=torch.float32)
    as_argument = as_pair if to_canvas else tuple
    maps = as_argument(upstream), as_argument(outputs) if outputs else None, as_pair(gradients)
    canvas_epilogue_backward_kernel.launch_at(cache, chunks.grid, *maps, partials, *chunks.arguments, to_canvas)
    return gradients, partials
