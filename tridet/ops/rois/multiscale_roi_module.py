"""`MultiScaleRoIAlign`. torchvision's detectors accept only subclasses of their own."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torchvision.ops
from torch import Tensor
from torch.fx import Proxy

from tridet.ops.checks import ShapeError
from tridet.ops.layout import same_dtype
from tridet.ops.rois.arguments import Boxes, Size, checked_size
from tridet.ops.rois.roi_align import infer_strides, multiscale_roi_align


class MultiScaleRoIAlign(torchvision.ops.MultiScaleRoIAlign):
    """`multiscale_roi_align` on named maps, with the interface of torchvision's module.

    Args:
        featmap_names: The maps to pool from. A name that the input lacks is skipped, with one warning.
        strides: Pixels per cell, one for each name. By default they are inferred anew at every call.
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: Size,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
        strides: Sequence[float] | None = None,
        aligned: bool = False,
    ) -> None:
        size = checked_size(output_size)
        super().__init__(
            featmap_names, size, sampling_ratio, canonical_scale=canonical_scale, canonical_level=canonical_level
        )
        if strides is not None and len(strides) != len(featmap_names):
            raise ShapeError(f"got {len(strides)} strides for {len(featmap_names)} featmap_names")
        self.strides = strides
        self.aligned = aligned
        self._warned = False

    def forward(
        self, x: Mapping[str, Tensor], boxes: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """Pool each image's [N, 4] boxes. `image_shapes` are the images' (height, width), for inferring strides."""
        pooled = pool_named_maps(self, x, boxes, image_shapes, self.strides, self.aligned)
        if self._warned or torch.compiler.is_compiling() or isinstance(pooled, Proxy):
            return pooled
        if absent := [name for name in self.featmap_names if name not in x]:
            self._warned = True
            warnings.warn(f"MultiScaleRoIAlign skips featmap_names {absent}: the maps are {list(x)}", stacklevel=2)
        return pooled


def pool_named_maps(
    module: torchvision.ops.MultiScaleRoIAlign,
    x: Mapping[str, Tensor],
    boxes: Boxes,
    image_shapes: Sequence[Sequence[int]],
    strides: Sequence[float] | None = None,
    aligned: bool = False,
    counts: Tensor | None = None,
) -> Tensor:
    """`multiscale_roi_align` with the settings of `module`, on those of its maps that `x` has."""
    return _pool_named_maps(
        x,
        boxes,
        image_shapes,
        featmap_names=module.featmap_names,
        strides=strides,
        scales=module.scales,
        output_size=module.output_size,
        sampling_ratio=module.sampling_ratio,
        aligned=aligned,
        counts=counts,
        canonical_scale=module.canonical_scale,
        canonical_level=module.canonical_level,
    )


@torch.fx.wrap  # a torch.fx graph can hold a module's settings as arguments, but not the module itself
def _pool_named_maps(
    x: Mapping[str, Tensor],
    boxes: Boxes,
    image_shapes: Sequence[Sequence[int]],
    *,
    featmap_names: Sequence[str],
    strides: Sequence[float] | None,
    scales: Sequence[float] | None,
    **settings: Any,
) -> Tensor:
    if not isinstance(x, Mapping):
        raise TypeError(f"x must be a dict of feature maps by name, got {type(x).__name__}")
    names = [name for name in x if name in featmap_names]
    if not names:
        raise ValueError(f"none of featmap_names {list(featmap_names)} is among the maps {list(x)}")
    features = [x[name] for name in names]
    if strides is not None:
        strides = [strides[featmap_names.index(name)] for name in names]
    elif scales is not None:  # torchvision's way to give them
        strides = [1 / scale for scale in scales]
    else:
        strides = infer_strides(features, image_shapes)
    return multiscale_roi_align(same_dtype(features), boxes, strides=strides, **settings)
