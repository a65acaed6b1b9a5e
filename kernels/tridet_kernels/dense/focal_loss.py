"""Sigmoid focal loss on a flat array of logits. Full blocks have no mask, so they load 16 bytes at a time."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tridet_kernels.dense.focal_math import ClassLoss, focal_arguments, soft_focal
from tridet_kernels.dense.targets import BACKGROUND
from tridet_kernels.primitives.sums import compact_upstream, reduction_scale
from tridet_kernels.runtime.launch import Gradients, cdiv, kernel, warps

BLOCK = tl.constexpr(2048)  # logits per program, whatever the config, so that the number of partial sums is known


@triton.jit
def _load_targets(
    targets: tl.tensor, first: tl.tensor, mask: tl.tensor, classes: tl.tensor, LABELS: tl.constexpr
) -> tl.tensor:
    """The targets of the block that starts at logit `first`; NaN for a label that has no class."""
    if LABELS:
        place = (first % classes).to(tl.int32) + tl.arange(0, BLOCK)  # dividing in 64 bits is slow
        row = place // classes
        label = tl.load(targets + first // classes + row, mask).to(tl.int64)
        hot = label.to(tl.int32) == place - row * classes
        target = tl.where((label >= BACKGROUND) & (label < classes), hot.to(tl.float32), float("nan"))
    else:
        target = tl.load(targets + first + tl.arange(0, BLOCK), mask).to(tl.float32)
    return target


@kernel(*warps(8, 4))
def focal_loss_kernel(
    logits: tl.tensor,  # [count]
    targets: tl.tensor,  # [count], or [count / classes] if LABELS
    losses: tl.tensor,  # [count], or [programs] if REDUCED
    count: tl.int64,
    classes: tl.int32,
    focal: tl.tuple,
    LABELS: tl.constexpr,
    GAMMA: tl.constexpr,
    REDUCED: tl.constexpr,
) -> None:
    """losses = weight * (1 - p_t)^gamma * cross-entropy. If REDUCED, each program stores its block's sum."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    index = first + tl.arange(0, BLOCK)
    for full in tl.static_range(2):  # compiles the body with and without a mask; one of the two runs
        if (first + BLOCK <= count) == (full == 1):
            mask = None if full else index < count
            target = _load_targets(targets, first, mask, classes, LABELS)
            loss, _, _ = soft_focal(tl.load(logits + index, mask).to(tl.float32), target, focal, GAMMA)
            if REDUCED:
                tl.store(losses + tl.program_id(0), tl.sum(loss if full else tl.where(mask, loss, 0.0)))
            else:
                tl.store(losses + index, loss, mask)


@kernel(*warps(8, 4))
def focal_loss_backward_kernel(
    logits: tl.tensor,  # [count]
    targets: tl.tensor,  # [count], or [count / classes] if LABELS
    upstream: tl.tensor,  # [count], or one number if UNIFORM
    logit_gradients: tl.tensor,  # [count], or None
    target_gradients: tl.tensor,  # [count], or None
    count: tl.int64,
    classes: tl.int32,
    focal: tl.tuple,
    LABELS: tl.constexpr,
    GAMMA: tl.constexpr,
    UNIFORM: tl.constexpr,
) -> None:
    """The loss's gradients are computed from the inputs again, and scaled by `upstream`."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    index = first + tl.arange(0, BLOCK)
    for full in tl.static_range(2):
        if (first + BLOCK <= count) == (full == 1):
            mask = None if full else index < count
            target = _load_targets(targets, first, mask, classes, LABELS)
            _, by_logit, by_target = soft_focal(tl.load(logits + index, mask).to(tl.float32), target, focal, GAMMA)
            weight = (tl.load(upstream) if UNIFORM else tl.load(upstream + index, mask)).to(tl.float32)
            if logit_gradients is not None:
                tl.store(logit_gradients + index, by_logit * weight, mask)
            if target_gradients is not None:
                tl.store(target_gradients + index, by_target * weight, mask)


def _shared_arguments(logits: torch.Tensor, targets: torch.Tensor, loss: ClassLoss, reduction: str) -> dict[str, Any]:
    labelled = targets.dim() < logits.dim()
    return {
        "count": logits.numel(),
        "classes": logits.shape[-1] if labelled else 0,
        "LABELS": labelled,
        **focal_arguments(loss, scale=reduction_scale(reduction, logits.numel())),
    }


def focal_loss(
    out: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor, *, loss: ClassLoss, reduction: str, **_: object
) -> None:
    programs = cdiv(logits.numel(), BLOCK.value)
    reduced = reduction != "none"
    losses = out.new_empty(programs) if reduced and programs != 1 else out
    focal_loss_kernel[(programs,)](
        logits, targets, losses, REDUCED=reduced, **_shared_arguments(logits, targets, loss, reduction)
    )
    if losses is not out:
        torch.sum(losses, 0, out=out)


def focal_loss_backward(
    gradients: Gradients,
    upstream: torch.Tensor,
    logits: torch.Tensor,
    targets: torch.Tensor,
    *,
    loss: ClassLoss,
    reduction: str,
    **_: object,
) -> None:
    upstream, uniform = compact_upstream(upstream)
    focal_loss_backward_kernel[(cdiv(logits.numel(), BLOCK.value),)](
        logits,
        targets,
        upstream,
        logit_gradients=gradients.logits,
        target_gradients=gradients.targets,
        UNIFORM=uniform,
        **_shared_arguments(logits, targets, loss, reduction),
    )
