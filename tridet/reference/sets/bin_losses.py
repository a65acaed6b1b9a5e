"""D-FINE's two losses on the distributions of a box's sides (Peng et al., 2025)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.structures import upload
from tridet.reference.sets.boxes import corners

SIDE_EPS = 1e-16


class BinOptions(NamedTuple):
    offsets: tuple[float, ...]  # what each bin stands for
    reg_scale: float
    temperature: float


def bin_offsets(bins: int, bound: float) -> tuple[float, ...]:
    """From 0 in the middle they grow geometrically to `bound`, and the outermost are twice that."""
    inner = bins // 2 - 1
    positive = [(bound + 1) ** (step / inner) - 1 for step in range(1, inner + 1)] + [2 * bound]
    return (*[-offset for offset in positive[::-1]], 0.0, *positive)


def distribution_losses(logits: Tensor, references: Tensor, true_boxes: Tensor, options: BinOptions) -> Tensor:
    """The cross-entropy with the true offset, split between its two bins, summed over [..., 4, bins] logits' sides."""
    centres, sizes = references.chunk(2, -1)
    near, far = corners(true_boxes).chunk(2, -1)
    unit = sizes / options.reg_scale + SIDE_EPS
    offsets = torch.cat([(centres - near) / unit, (far - centres) / unit], -1) - options.reg_scale / 2
    values = upload(options.offsets, offsets.dtype, offsets.device)
    lower = (offsets[..., None] >= values[1:-1]).sum(-1, keepdim=True)
    share = ((offsets[..., None] - values[lower]) / (values[lower + 1] - values[lower])).clamp(0, 1)
    log_p = logits.log_softmax(-1)
    return -((1 - share) * log_p.gather(-1, lower) + share * log_p.gather(-1, lower + 1)).sum((-2, -1))


def distillation_losses(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """T^2 KL(teacher || own) at temperature T, averaged over the sides of [..., 4, bins] logits."""
    log_teacher = (teacher / temperature).log_softmax(-1)
    divergence = log_teacher.exp() * (log_teacher - (logits / temperature).log_softmax(-1))
    return temperature**2 * divergence.sum(-1).mean(-1)


def distillation_weights(paired: Tensor, pairs: Tensor, queries: Tensor) -> Tensor:
    """Each query's share, where the pairs' mean and the others' are weighted by the square roots of their counts."""
    pairs_root = pairs.sqrt()
    others_root = (queries - pairs).sqrt()
    return 1 / (torch.where(paired, pairs_root, others_root) * (pairs_root + others_root))
