"""Rescaling, padding and checking targets. A program takes one image."""

from __future__ import annotations

import torch
import triton.language as tl

from tridet_kernels.runtime.launch import Results, kernel, warps

BLOCK = tl.constexpr(128)  # rows per step


@kernel(*warps(4), exact=True)
def pad_targets_kernel(
    boxes: tl.tensor,  # [M, 4]
    labels: tl.tensor,  # [M]
    table: tl.tensor,  # [B, 6]: first row, rows, height and width before resizing, and after
    out: tl.tuple,  # boxes [B, length, 4], labels [B, length], counts [B], image_sizes [B, 2], faults [B]
    length: tl.int64,
    lowest: tl.int64,
    highest: tl.int64,
) -> None:
    """out.boxes[b, n] = boxes[first[b] + n] * after[b] / before[b]. A row that is not valid sets the image's fault."""
    image = tl.program_id(0).to(tl.int64)
    entry = table + image * 6
    first = tl.load(entry)
    count = tl.load(entry + 1)
    axis = tl.arange(0, 2)
    after = tl.load(entry + 5 - axis)  # width, height
    ratio = tl.div_rn(after.to(tl.float32), tl.load(entry + 3 - axis).to(tl.float32))[None, :]
    for start in range(0, length, BLOCK):
        row = start + tl.arange(0, BLOCK)
        real = row < count
        source = boxes + (first + row)[:, None] * 4 + axis[None, :]
        near = tl.load(source, real[:, None], 0).to(tl.float32) * ratio
        far = tl.load(source + 2, real[:, None], 0).to(tl.float32) * ratio
        label = tl.load(labels + first + row, real, 0).to(tl.int64)
        valid = (tl.min((far > near).to(tl.int32), 1) > 0) & (label >= lowest) & (label <= highest)
        fault = tl.max(tl.where(real & ~valid, row + 1, 0))
        tl.store(out.faults + image, fault, fault > 0)
        target = out.boxes + (image * length + row)[:, None] * 4 + axis[None, :]
        tl.store(target, near, (row < length)[:, None])
        tl.store(target + 2, far, (row < length)[:, None])
        tl.store(out.labels + image * length + row, tl.maximum(label, -1), row < length)
    tl.store(out.counts + image, count)
    tl.store(out.image_sizes + image * 2 + 1 - axis, after)


def pad_targets(out: Results, boxes: torch.Tensor, labels: torch.Tensor, table: torch.Tensor, **options: int) -> None:
    pad_targets_kernel[(table.shape[0],)](boxes, labels, table, out, **options)
