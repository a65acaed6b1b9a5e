"""RoIPool: the maximum of each bin."""

from __future__ import annotations

import torch
import torchvision.ops
from torch import Tensor

from tridet.cpu import rois as cpu
from tridet.ops.drop_in import drop_in
from tridet.ops.layout import dense_layout
from tridet.ops.op import Op
from tridet.ops.rois import arguments
from tridet.ops.rois.arguments import Boxes, Size
from tridet.reference.rois import roi_pool as reference


def _empty_results(level: Tensor, boxes: Tensor, _: object, *, size: tuple[int, int], scale: float) -> reference.Pooled:
    rois, channels, height, width = arguments.pooled_shape(level, boxes, size)
    cells = level.shape[2] * level.shape[3]
    cell_dtype = torch.int16 if cells < 2**15 else torch.int32 if cells < 2**31 else torch.int64
    return reference.Pooled(
        maxima=level.new_empty((rois, channels, height, width)),
        argmax=level.new_empty((rois, height, width, channels), dtype=cell_dtype),
    )


_roi_pool = Op(
    "rois.roi_pool.roi_pool",
    reference.roi_pool,
    _empty_results,
    differentiable=("level",),
    saved=("argmax", "boxes", "counts"),
    cpu=cpu.roi_pool,
)


def _pool(level: Tensor, boxes: Tensor, counts: Tensor | None, output_size: Size, spatial_scale: float) -> Tensor:
    size = arguments.checked_size(output_size)
    scale = arguments.checked_positive("spatial_scale", spatial_scale)
    if arguments.nothing_to_pool(level, boxes):
        return arguments.zeros_from([level], boxes, size)
    [level], _ = dense_layout([level])
    return _roi_pool(level, boxes, counts, size=size, scale=scale).maxima


@drop_in(torchvision.ops.roi_pool)
def roi_pool(input: Tensor, boxes: Boxes, output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    """The maximum in each bin of each RoI, as `torchvision.ops.roi_pool` gives. See `roi_align` for the arguments.

    Corners are rounded to whole cells, the first maximum takes the gradient, and an empty bin is 0.
    """
    arguments.check_map("input", input)
    return _pool(input, arguments.checked_rois(boxes, input), None, output_size, spatial_scale)


def padded_roi_pool(
    features: Tensor, boxes: Tensor, output_size: Size, spatial_scale: float, *, counts: Tensor | None = None
) -> Tensor:
    """`roi_pool` of [B, R, 4] boxes, as [B * R, C, h, w]. Rows from `counts[i]` on give zeros and no gradient."""
    arguments.check_map("features", features)
    boxes, counts = arguments.checked_padded(boxes, counts, features)
    return _pool(features, boxes, counts, output_size, spatial_scale)


class RoIPool(torchvision.ops.RoIPool):
    """`roi_pool` as a module."""

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)
