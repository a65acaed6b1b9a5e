"""Greedy NMS in an exported graph, which cannot loop until it has enough boxes, and so calls its runtime's NMS."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import torchvision  # noqa: F401 (registers its ops)
from torch import Tensor

_PREFIXES = (4, 16, 64, 256)  # how many of the best boxes to try before all of them, in multiples of the limit

# It exists only to be traced: `exporting.onnx_nms` writes it in ONNX.
torch.library.define("tridet::onnx_nms", "(Tensor boxes, Tensor groups, float threshold, SymInt limit) -> Tensor")


@torch.library.register_fake("tridet::onnx_nms")
def _traced_indices(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    return groups.new_empty(torch.library.get_ctx().new_dynamic_size())


def exported_survivors(boxes: Tensor, groups: Tensor | None, threshold: float, limit: int) -> Tensor:
    """The indices of the first `limit` of the sorted [N, 4] boxes that NMS within each group keeps."""
    if groups is None:
        groups = boxes.new_zeros(boxes.shape[0], dtype=torch.int64)
    if torch.onnx.is_in_onnx_export():
        return torch.ops.tridet.onnx_nms(boxes, groups, threshold, limit)

    # torchvision's op has no groups, so they are moved apart, in float64 so that no coordinate is rounded.
    boxes = F.pad(boxes.double(), (0, 0, 0, 1))  # the maximum of no box is an error
    boxes = boxes[:-1] + groups[:, None] * (boxes.max() - boxes.min() + 1)
    ranks = torch.arange(boxes.shape[0], device=boxes.device)
    # It has no limit either, and is quadratic in its boxes. Later boxes cannot change the earlier survivors, so it
    # first gets a few of the best, where that saves much. Once there are enough survivors, it gets none.
    count = ranks.new_full((), boxes.shape[0])
    survives = torch.zeros_like(ranks, dtype=torch.bool)
    for length in [*[multiple * limit * (count > 4 * multiple * limit) for multiple in _PREFIXES], count]:
        tried = ((ranks < length) & (survives.sum() < limit)).nonzero()[:, 0]
        survives = survives.index_fill(0, _torchvision_nms(boxes[tried], threshold), True)
    return survives.nonzero()[:limit, 0]


def _torchvision_nms(boxes: Tensor, threshold: float) -> Tensor:
    boxes = F.pad(boxes, (0, 0, 0, 2))  # the op tells tracers that it keeps at least two, and points always survive
    ranks = torch.arange(boxes.shape[0], device=boxes.device).to(boxes.dtype)
    return torch.ops.torchvision.nms(boxes, -ranks, threshold)[:-2]
