"""Every level's anchors in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton.language as tl

from tridet_kernels.primitives.levels import ANCHORS, count_blocks, floats, locate_anchors, pick
from tridet_kernels.runtime.launch import kernel


@kernel()
def anchor_grid_kernel(
    anchors: tl.tensor,  # [A, 4]
    heights: tl.tuple,  # per level, like the three after it
    widths: tl.tuple,
    steps_y: tl.tuple,
    steps_x: tl.tuple,
    CORNERS: tl.constexpr,  # [levels * PER_CELL * 4]: constants of the model, which so need no table on the device
    PER_CELL: tl.constexpr,
) -> None:
    """anchors[level, row, column, shape] = CORNERS[level, shape] + (x, y, x, y), at x = column * step, likewise y."""
    level, cell, _, cells, index = locate_anchors(tl.program_id(0), heights, widths, per_cell=1)  # a block of cells
    width = pick(widths, level).to(tl.int32)
    x = (cell % width).to(tl.float32) * pick(steps_x, level)
    y = (cell // width).to(tl.float32) * pick(steps_y, level)
    side = tl.arange(0, 4)[None, :]
    shift = tl.where(side % 2 == 0, x[:, None], y[:, None])
    for shape in tl.static_range(PER_CELL):
        centred = tl.zeros((1, 4), tl.float32)
        for edge in tl.static_range(4):
            corner = tl.zeros((), tl.float32)
            for other in tl.static_range(len(heights)):
                corner = tl.where(level == other, CORNERS[(other * PER_CELL + shape) * 4 + edge], corner)
            centred = tl.where(side == edge, corner, centred)
        tl.store(anchors + (index[:, None] * PER_CELL + shape) * 4 + side, centred + shift, (cell < cells)[:, None])


def anchor_grid(
    out: torch.Tensor, _: torch.Tensor, *, corners: tuple[float, ...], grids: Sequence[tuple[int, int, int, int]]
) -> None:
    heights, widths, steps_y, steps_x = map(floats, zip(*grids))
    per_cell = len(corners) // (4 * len(grids))
    anchor_grid_kernel[(count_blocks(heights, widths, 1, ANCHORS.value),)](
        out, heights, widths, steps_y, steps_x, CORNERS=corners, PER_CELL=per_cell
    )
