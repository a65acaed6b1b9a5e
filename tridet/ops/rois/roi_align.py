"""RoIAlign, on one map or on all levels of a pyramid at once."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
import torchvision.ops
from torch import Tensor

from tridet.cpu import rois as cpu
from tridet.ops.checks import ShapeError, check_levels
from tridet.ops.drop_in import drop_in
from tridet.ops.layout import dense_layout
from tridet.ops.op import Op
from tridet.ops.rois import arguments
from tridet.ops.rois.arguments import Boxes, Size
from tridet.reference.rois import roi_align as reference
from tridet.reference.rois.roi_align import LevelRule, Sampling


def _empty_result(
    maps: Sequence[Tensor], boxes: Tensor, _: object, *, sampling: Sampling, channels_last: bool, **__: object
) -> Tensor:
    shape = arguments.pooled_shape(maps[0], boxes, (sampling.height, sampling.width))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=maps[0].dtype, device=boxes.device, memory_format=layout)


_roi_align = Op(
    "rois.roi_align.roi_align",
    reference.roi_align,
    _empty_result,
    differentiable=("maps",),
    saved=("boxes", "counts"),
    cpu=cpu.roi_align,
)


def _checked_sampling(output_size: Size, sampling_ratio: int, aligned: bool) -> Sampling:
    if not hasattr(sampling_ratio, "__index__"):
        raise TypeError(f"sampling_ratio must be an int, got {sampling_ratio!r}")
    height, width = arguments.checked_size(output_size)
    return Sampling(height, width, max(operator.index(sampling_ratio), 0), bool(aligned))


@drop_in(torchvision.ops.roi_align)
def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Average bilinear samples in each bin of each RoI, as `torchvision.ops.roi_align` does.

    A RoI with a bad image index or a coordinate that is not finite gives zeros and no gradient.

    Args:
        input: [B, C, H, W], NCHW or channels-last.
        boxes: [K, 5] rows of image index, x1, y1, x2, y2; or a list of each image's [N, 4] boxes.
        output_size: Bins per side, or (height, width).
        spatial_scale: Cells of the map per unit of the boxes.
        sampling_ratio: Samples per side of a bin. If 0 or less, the bin's side in cells, rounded up.
        aligned: Put cell centres at half-integer coordinates, and allow RoIs smaller than a cell.

    Returns:
        [K, C, height, width], contiguous, in the dtype of `input`.
    """
    arguments.check_map("input", input)
    rois = arguments.checked_rois(boxes, input)
    sampling = _checked_sampling(output_size, sampling_ratio, aligned)
    scales = (arguments.checked_positive("spatial_scale", spatial_scale),)
    if arguments.nothing_to_pool(input, rois):
        return arguments.zeros_from([input], rois, (sampling.height, sampling.width))
    maps, _ = dense_layout([input])
    return _roi_align(maps, rois, None, sampling=sampling, scales=scales, rule=None, channels_last=False)


def multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Boxes,
    output_size: Size,
    strides: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = False,
    *,
    counts: Tensor | None = None,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    channels_last: bool = False,
) -> Tensor:
    """RoIAlign in which each box is pooled from the level that suits its size.

    Args:
        features: Per level [B, C, H, W], finest first.
        boxes: Padded [B, R, 4], or a list of each image's [N, 4] boxes, in pixels.
        output_size, sampling_ratio, aligned: See `roi_align`.
        strides: Pixels per cell of each level.
        counts: [B], for padded boxes. Rows from `counts[i]` on give zeros and no gradient.
        canonical_scale, canonical_level: A square of that side is pooled at stride 2 ** `canonical_level`.
        channels_last: Return that layout, which is the faster for channels-last maps.

    Returns:
        [B * R or the sum of N, C, height, width].
    """
    check_levels("features", features)
    if len(strides) != len(features):
        raise ShapeError(f"got {len(strides)} strides for {len(features)} feature maps")
    strides = [arguments.checked_positive("a stride", stride) for stride in strides]
    if any(finer > coarser for finer, coarser in zip(strides, strides[1:])):
        raise ValueError(f"feature maps must run from finest to coarsest, got strides {strides}")
    if isinstance(boxes, Tensor):
        boxes, counts = arguments.checked_padded(boxes, counts, features[0])
    elif counts is not None:
        raise ValueError("counts goes with padded [B, R, 4] boxes, not with a list")
    else:
        boxes = arguments.checked_rois(boxes, features[0])
    sampling = _checked_sampling(output_size, sampling_ratio, aligned)
    finest = int(math.log2(strides[0]))
    coarsest = min(int(math.log2(strides[-1])), finest + len(strides) - 1)
    canonical_scale = arguments.checked_positive("canonical_scale", canonical_scale)
    rule = LevelRule(canonical_scale, float(canonical_level), float(finest), float(coarsest))
    if arguments.nothing_to_pool(features[0], boxes):
        return arguments.zeros_from(features, boxes, (sampling.height, sampling.width))
    maps, _ = dense_layout(features)
    return _roi_align(
        maps,
        boxes,
        counts,
        sampling=sampling,
        scales=tuple([1 / stride for stride in strides]),
        rule=rule if len(maps) > 1 else None,
        channels_last=bool(channels_last),
    )


def infer_strides(features: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]) -> list[float]:
    """For each map, the power of two nearest to pixels per cell along the batch's longer side."""
    if len(image_shapes) == 0:
        raise ValueError("image_shapes is empty; it needs each image's (height, width)")
    height = max([shape[0] for shape in image_shapes])
    width = max([shape[1] for shape in image_shapes])
    strides = []
    for level in features:
        arguments.check_map("a feature map", level)
        pixels, cells = (height, level.shape[2]) if height >= width else (width, level.shape[3])
        if pixels <= 0 or cells == 0:
            raise ValueError(f"cannot infer a stride from {cells} cells for {pixels} pixels")
        # Comparisons, not a logarithm, so that a stride stays a constant when sizes are symbolic.
        stride: float = 1
        while pixels > cells * stride * 2**0.5:
            stride *= 2
        while pixels * 2**0.5 < cells * stride:
            stride /= 2
        strides.append(stride)
    return strides


class RoIAlign(torchvision.ops.RoIAlign):
    """`roi_align` as a module."""

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
