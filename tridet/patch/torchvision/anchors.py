"""`AnchorGenerator`, in float32 whatever the features' dtype."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from tridet import ops
from tridet.detection.rpn import torchvision_steps
from tridet.fusion.swap import CACHE, Swapped
from tridet.ops.anchors.anchor_grid import CellAnchors
from tridet.patch.torchvision.parts import find_custom_part
from tridet.runtime.torch_internals import version_of


def _version(tensor: Tensor) -> object:
    """It changes when the tensor is changed in place. None where PyTorch cannot tell."""
    return None if torch.compiler.is_compiling() or tensor.is_inference() else version_of(tensor)


def _is_unchanged(tensor: Tensor, last_read: Tensor, last_version: object) -> bool:
    return tensor is last_read and _version(tensor) in (None, last_version)


class FastAnchorGenerator(Swapped, AnchorGenerator):
    def why_left_alone(self) -> str | None:
        unequal = len(set(map(len, self.cells()))) > 1
        return "its levels have different numbers of anchors" if unequal else find_custom_part(self)

    def cells(self) -> list[CellAnchors]:
        """`cell_anchors` on the host. They are read again only if they were replaced or changed."""
        tensors, versions, cells = getattr(self, CACHE, ([], [], []))
        if len(tensors) != len(self.cell_anchors) or not all(map(_is_unchanged, self.cell_anchors, tensors, versions)):
            cells = [tuple(map(tuple, level.tolist())) for level in self.cell_anchors]
            for index, (stored, *shapes) in enumerate(zip(self.cell_anchors, self.sizes, self.aspect_ratios)):
                exact = ops.cell_anchors(*shapes)
                if torch.equal(torch.tensor(exact).to(stored), stored):  # a call under autocast may have rounded them
                    cells[index] = exact
            setattr(self, CACHE, (list(self.cell_anchors), list(map(_version, self.cell_anchors)), cells))
        return cells

    def shared(self, images: Tensor, features: Sequence[Tensor]) -> Tensor:
        """The [A, 4] anchors that all images of the padded batch have."""
        shapes = [level.shape[2:] for level in features]
        steps = torchvision_steps(shapes, images.shape[2:])
        anchors = ops.anchor_grid(self.cells(), shapes, steps, features[0].device)
        return anchors.double() if features[0].dtype == torch.float64 else anchors

    def forward(self, image_list: ImageList, feature_maps: list[Tensor]) -> list[Tensor]:
        if self.why_left_alone():
            return super().forward(image_list, feature_maps)
        return list(self.shared(image_list.tensors, feature_maps).repeat(len(image_list.image_sizes), 1, 1).unbind())
