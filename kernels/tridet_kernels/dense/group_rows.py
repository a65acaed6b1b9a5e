"""Grouping flat targets by image, with no sort. A program finds and copies one image's rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton.language as tl

from tridet_kernels.primitives.levels import floats
from tridet_kernels.runtime.launch import Results, kernel, warps

BLOCK = tl.constexpr(1024)  # rows per step


@kernel(*warps(8), exact=True)
def group_rows_kernel(
    boxes: tl.tensor,  # [T, 4]
    labels: tl.tensor,  # [T]
    image_index: tl.tensor,  # [T]
    out: tl.tuple,  # boxes [T, 4], labels [T], starts [B] and ends [B]
    rows: tl.int32,
    fractions_of: tl.tuple,  # the width and height, if `boxes` are centres and sizes as fractions of those; else None
) -> None:
    """starts[b] = the number of rows of lower images. Image b's rows follow from there, in their order."""
    image = tl.program_id(0)
    end = tl.zeros((), tl.int32)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        end += tl.sum(((row < rows) & (tl.load(image_index + row, row < rows, 0).to(tl.int64) < image)).to(tl.int32))
    tl.store(out.starts + image, end)
    axis = tl.arange(0, 2)[None, :]
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        in_image = (row < rows) & (tl.load(image_index + row, row < rows, 0).to(tl.int64) == image)
        place = (end + tl.cumsum(in_image.to(tl.int32), 0) - 1).to(tl.int64)
        source = boxes + row[:, None].to(tl.int64) * 4 + axis
        near = tl.load(source, in_image[:, None]).to(tl.float32)
        far = tl.load(source + 2, in_image[:, None]).to(tl.float32)
        if fractions_of is not None:
            extent = tl.where(axis == 0, fractions_of[0], fractions_of[1])
            centre = near * extent
            half = far * extent * 0.5
            near = centre - half
            far = centre + half
        tl.store(out.boxes + place[:, None] * 4 + axis, near, in_image[:, None])
        tl.store(out.boxes + place[:, None] * 4 + axis + 2, far, in_image[:, None])
        tl.store(out.labels + place, tl.load(labels + row, in_image).to(tl.int64), in_image)
        end += tl.sum(in_image.to(tl.int32))
    tl.store(out.ends + image, end)


def group_rows(
    out: Results,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    image_index: torch.Tensor,
    *,
    images: int,
    fractions_of: Sequence[float] | None,
) -> None:
    extent = None if fractions_of is None else floats(fractions_of)
    group_rows_kernel[(images,)](boxes, labels, image_index, out, rows=boxes.shape[0], fractions_of=extent)
