"""The losses of Faster R-CNN's two stages, on what `sample_boxes` drew."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from tridet.ops.anchors.sample_boxes import Samples
from tridet.ops.checks import check_floating, check_tensor
from tridet.ops.normalise import across_ranks, new_losses
from tridet.ops.op import Op
from tridet.reference.anchors import sampled_loss as reference
from tridet.reference.reduction import Losses


def _two_losses(logits: Tensor, *_: object, **__: object) -> Losses:
    return new_losses(logits, 2)


_sampled_loss = Op(
    "anchors.sampled_loss.sampled_loss",
    reference.sampled_loss,
    _two_losses,
    differentiable=("logits", "deltas"),
    saved=("divisors", "logits", "deltas", "matches", "choices", "gt_deltas"),
)


def _losses(
    logits: Tensor, deltas: Tensor, samples: Samples, beta: float, softmax: bool, group: ProcessGroup | None
) -> Sequence[Tensor]:
    rows = samples.matches.numel()
    check_tensor("logits", logits, (rows, "K"), samples.matches)
    check_tensor("deltas", deltas, (rows, 4 * logits.shape[1]), samples.matches)
    check_floating("logits", logits)
    check_floating("deltas", deltas)
    if logits.shape[1] == 0 or not beta >= 0:
        raise ValueError(f"logits need a column and beta must not be negative: {list(logits.shape)}, {beta}")
    choices = samples.labels if softmax else samples.indices
    check_tensor("samples.deltas", samples.deltas, (*samples.matches.shape, 4), logits)
    check_tensor("samples.labels" if softmax else "samples.indices", choices, samples.matches.shape, logits)
    inputs = [tensor.contiguous() for tensor in (logits, deltas, samples.matches, choices, samples.deltas)]
    return across_ranks(_sampled_loss(*inputs, beta=float(beta), softmax=softmax), group)


def rpn_loss(
    objectness: Tensor, deltas: Tensor, samples: Samples, beta: float = 1 / 9, process_group: ProcessGroup | None = None
) -> dict[str, Tensor]:
    """Binary cross-entropy and the positives' smooth L1, each over the number of samples, in float32.

    Args:
        objectness: [B * S, anchors per cell]: the head's output at each sample's cell.
        deltas: [B * S, 4 * anchors per cell].
        process_group: Normalise over the samples of all its ranks.
    """
    class_loss, box_loss = _losses(objectness, deltas, samples, beta, softmax=False, group=process_group)
    return {"loss_objectness": class_loss, "loss_rpn_box_reg": box_loss}


def roi_loss(
    class_logits: Tensor,
    deltas: Tensor,
    samples: Samples,
    beta: float = 1 / 9,
    process_group: ProcessGroup | None = None,
) -> dict[str, Tensor]:
    """Cross-entropy and the positives' smooth L1, each over the number of samples, in float32.

    A positive whose label has no class makes the first NaN.

    Args:
        class_logits: [B * S, 1 + classes], background first.
        deltas: [B * S, 4 * (1 + classes)].
        process_group: Normalise over the samples of all its ranks.
    """
    class_loss, box_loss = _losses(class_logits, deltas, samples, beta, softmax=True, group=process_group)
    return {"loss_classifier": class_loss, "loss_box_reg": box_loss}
