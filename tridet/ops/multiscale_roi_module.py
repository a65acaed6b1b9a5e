"""`MultiScaleRoIAlign`. torchvision's detectors accept only subclasses of their own."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import torch
import torchvision.ops
from torch import Tensor

from tridet.ops.roi_align import infer_strides, multiscale_roi_align
from tridet.ops.rois import Size, checked_size


class MultiScaleRoIAlign(torchvision.ops.MultiScaleRoIAlign):
    """`multiscale_roi_align` on named maps, with the interface of torchvision's module.

    Args:
        featmap_names: The maps to pool from. A name that the input lacks is skipped, with one warning.
        strides: Pixels per cell, one for each name. By default they are inferred anew at every call.
    """

    # Defaults on the class, for a torchvision instance whose class is swapped for this one.
    strides: Sequence[float] | None = None
    aligned = False
    warn_of_absent_maps = True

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
        canonical = {"canonical_scale": canonical_scale, "canonical_level": canonical_level}
        super().__init__(featmap_names, checked_size(output_size), sampling_ratio, **canonical)
        if strides is not None and len(strides) != len(featmap_names):
            raise ValueError(f"got {len(strides)} strides for {len(featmap_names)} featmap_names")
        self.strides, self.aligned = strides, aligned

    def forward(
        self, x: Mapping[str, Tensor], boxes: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """Pool each image's [N, 4] boxes. `image_shapes` are the images' (height, width), for inferring strides."""
        names = self._present_names(x)
        features = [x[name] for name in names]
        if self.strides is None:
            strides = infer_strides(features, image_shapes)
        else:
            strides = [self.strides[self.featmap_names.index(name)] for name in names]
        dtype = features[0].dtype  # autocast can leave levels in different dtypes
        return multiscale_roi_align(
            [level if level.dtype == dtype else level.to(dtype) for level in features],
            *(boxes, self.output_size, strides, self.sampling_ratio, self.aligned),
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
        )

    def _present_names(self, x: Mapping[str, Tensor]) -> list[str]:
        if not isinstance(x, Mapping):
            raise TypeError(f"x must be a dict of feature maps by name, got {type(x).__name__}")
        names = [name for name in x if name in self.featmap_names]
        if not names:
            raise ValueError(f"none of featmap_names {list(self.featmap_names)} is among the maps {list(x)}")
        absent = [name for name in self.featmap_names if name not in x]
        if absent and self.warn_of_absent_maps and not torch.compiler.is_compiling():
            self.warn_of_absent_maps = False
            warnings.warn(f"MultiScaleRoIAlign skips featmap_names {absent}: the maps are {list(x)}", stacklevel=2)
        return names
