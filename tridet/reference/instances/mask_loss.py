"""The loss of masks that are linear combinations of prototypes, as in YOLACT (Bolya et al., 2019) and YOLO."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen
from tridet.reference.reduction import Losses, divide


def is_positive(box_index: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """[B, L]: whether a location's index names one of its image's boxes."""
    return (box_index >= 0) & (box_index < (ends - starts)[:, None])


def mask_loss(
    coefficients: Tensor,
    prototypes: Tensor,
    masks: Tensor,
    box_index: Tensor,
    boxes: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    image_size: Sequence[int],
    indexed: bool,
) -> Losses:
    """The mean over positives of the cross-entropy summed inside the ground-truth box, over that box's area."""
    height, width = prototypes.shape[2:]
    # Dividing by a Python number would multiply by its reciprocal on a GPU, which moves edges that lie on a pixel.
    extent = torch.stack([boxes.new_full((), side) for side in (image_size[1], image_size[0])] * 2)
    fractions = boxes / extent
    areas = (fractions[:, 2] - fractions[:, 0]) * (fractions[:, 3] - fractions[:, 1]) * (height * width)
    columns = torch.arange(width, device=boxes.device)
    rows = torch.arange(height, device=boxes.device)
    in_columns = (fractions[:, 0:1] * width <= columns) & (columns < fractions[:, 2:3] * width)
    in_rows = (fractions[:, 1:2] * height <= rows) & (rows < fractions[:, 3:4] * height)

    positive = is_positive(box_index, starts, ends)
    sums = [0 * widen(prototypes.detach()).sum()]  # a NaN outside every box still reaches the loss
    for image, image_prototypes in enumerate(widen(prototypes).unbind()):
        locations = positive[image].nonzero()[:, 0]
        index = box_index[image, locations]
        box = starts[image] + index
        with torch.autocast(prototypes.device.type, enabled=False):
            logits = torch.einsum("cp,chw->phw", widen(coefficients[image][:, locations]), image_prototypes)
        truth = masks[image] == (index + 1)[:, None, None] if indexed else masks[box]
        entropy = F.binary_cross_entropy_with_logits(logits, truth.to(logits.dtype), reduction="none")
        inside = in_rows[box, :, None] & in_columns[box, None, :]
        sums.append((torch.where(inside, entropy, 0).sum((1, 2)) / areas[box]).sum())
    return divide([torch.stack(sums).sum()], [positive.sum()])
