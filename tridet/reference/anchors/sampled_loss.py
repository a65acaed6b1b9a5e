"""The RPN's and the RoI head's losses on their samples (Ren et al., 2015, equation 1; Girshick, 2015, equation 1)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tridet.core.precision import widen
from tridet.core.structures import IGNORED
from tridet.reference.reduction import Losses, divide


def sampled_loss(
    logits: Tensor, deltas: Tensor, matches: Tensor, choices: Tensor, gt_deltas: Tensor, *, beta: float, softmax: bool
) -> Losses:
    """Each of the [B, S] samples has one of the K columns of logits [B * S, K] and deltas [B * S, 4K].

    With `softmax`, `choices` are the positives' classes, which follow the background's column. Otherwise they are
    anchor indices, and the columns are a cell's anchors. `gt_deltas` [B, S, 4] is the encoded ground truth.
    """
    width = logits.shape[1]
    taken = matches.flatten() > IGNORED
    positive = matches.flatten() >= 0
    choices = choices.flatten()
    column = torch.where(positive, choices + 1, 0) if softmax else choices % width
    unknown = positive & ((choices < 0) | (column >= width))
    column = column.clamp(0, width - 1)[:, None]

    logits = torch.where(taken[:, None], widen(logits), 0)
    if softmax:
        class_losses = F.cross_entropy(logits, column[:, 0], reduction="none")
    else:
        logit = logits.gather(1, column)[:, 0]
        class_losses = F.binary_cross_entropy_with_logits(logit, positive.to(logit.dtype), reduction="none")
    class_loss = (class_losses * taken).masked_fill(unknown, torch.nan).sum()

    predicted = widen(deltas.gather(1, column * 4 + torch.arange(4, device=column.device)))
    gt_deltas = gt_deltas.flatten(0, 1).to(predicted.dtype)
    predicted = torch.where((positive & ~unknown)[:, None], predicted, gt_deltas)
    box_loss = F.smooth_l1_loss(predicted, gt_deltas, reduction="sum", beta=beta)

    count = taken.sum()
    return divide([class_loss, box_loss], [count, count])
