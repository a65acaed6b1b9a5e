"""The RPN's and the RoI head's losses on their samples. The backward pass recomputes, and writes both gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_coding import smooth_l1
from tridet_kernels.dense.focal_math import binary_cross_entropy
from tridet_kernels.dense.targets import IGNORED
from tridet_kernels.primitives.sums import finish_losses, new_partials, store_partials, sum_gradient
from tridet_kernels.runtime.launch import Gradients, Results, cdiv, kernel

ROWS = tl.constexpr(16)  # samples per program
COLUMNS = tl.constexpr(32)  # per step


class Inputs(NamedTuple):
    logits: Any  # [samples, width]
    deltas: Any  # [samples, width, 4]
    matches: Any  # [samples]
    choices: Any  # [samples]: classes with SOFTMAX, and otherwise anchors
    gt_deltas: Any  # [samples, 4]: the encoded ground truth


@triton.jit
def _load_samples(
    inputs: tl.tuple, row: tl.tensor, samples: tl.tensor, width: tl.tensor, SOFTMAX: tl.constexpr
) -> tl.tuple:
    """Each row's target column; whether it is a sample, has such a column, and is a positive; and its box's error."""
    match = tl.load(inputs.matches + row, row < samples, IGNORED)
    choice = tl.load(inputs.choices + row, row < samples, 0)
    taken = match > IGNORED
    if SOFTMAX:
        target = tl.where(match >= 0, choice + 1, 0)
        known = taken & (target < width) & ((choice >= 0) | (match < 0))
    else:
        target = choice % width
        known = taken & (choice >= 0)
    positive = known & (match >= 0)
    side = tl.arange(0, 4)[None, :]
    predicted = tl.load(inputs.deltas + (row * width + target)[:, None] * 4 + side, positive[:, None], 0.0)
    error = predicted.to(tl.float32) - tl.load(inputs.gt_deltas + row[:, None] * 4 + side, positive[:, None], 0.0)
    return target, taken, known, positive, error


@triton.jit
def _load_columns(rows: tl.tensor, start: tl.tensor, width: tl.tensor, mask: tl.tensor) -> tl.tensor:
    column = start + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(rows[:, None] + column, mask[:, None] & (column < width), 0.0).to(tl.float32)
    return tl.where(column < width, values, float("-inf"))


@triton.jit
def _log_sum_exp(rows: tl.tensor, width: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """As each row's largest logit and the log of the sum relative to it, which keeps small losses precise."""
    largest = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    for start in range(0, width, COLUMNS):
        largest = tl.maximum(largest, _load_columns(rows, start, width, mask))
    peak = tl.max(largest, 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        total += tl.exp(_load_columns(rows, start, width, mask) - peak[:, None])
    return peak, tl.log(tl.sum(total, 1))


@kernel()
def sampled_loss_kernel(
    inputs: tl.tuple,
    partials: tl.tensor,  # [programs, 8]
    samples: tl.int32,
    width: tl.int32,
    beta: tl.tensor,
    SOFTMAX: tl.constexpr,
) -> None:
    """partials = this program's sums of cross-entropy and of the positives' smooth L1, each with its samples."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    target, taken, known, positive, error = _load_samples(inputs, row, samples, width, SOFTMAX)
    logit = tl.load(inputs.logits + row * width + target, known, 0.0).to(tl.float32)
    if SOFTMAX:
        peak, log_total = _log_sum_exp(inputs.logits + row * width, width, taken)
        class_loss = (peak - logit) + log_total
    else:
        class_loss = binary_cross_entropy(logit, positive.to(tl.float32))[0]
    class_sum = tl.sum(tl.where(known, class_loss, tl.where(taken, float("nan"), 0.0)))
    count = tl.sum(taken.to(tl.float32))
    store_partials(partials, tl.program_id(0), (class_sum, count, tl.sum(smooth_l1(error, beta)[0]), count))


@kernel()
def sampled_loss_backward_kernel(
    inputs: tl.tuple,
    upstream: tl.tuple,  # two scalars
    divisors: tl.tensor,  # [2]
    logit_gradient: tl.tensor,  # [samples, width], or None
    delta_gradient: tl.tensor,  # [samples, width, 4], or None
    samples: tl.int32,
    width: tl.int32,
    beta: tl.tensor,
    SOFTMAX: tl.constexpr,
) -> None:
    """logit_gradient = (probability - target) / count, and delta_gradient = d smooth L1 / count, times upstream.

    Outside a row's target column the deltas have no gradient, and without SOFTMAX the logits have none either.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    target, taken, known, positive, error = _load_samples(inputs, row, samples, width, SOFTMAX)
    class_weight = sum_gradient(upstream, divisors, 0)
    grad_box = smooth_l1(error, beta)[1] * sum_gradient(upstream, divisors, 1)
    logits = inputs.logits + row * width
    if SOFTMAX:
        peak, log_total = _log_sum_exp(logits, width, taken)
    else:
        logit = tl.load(logits + target, known, 0.0).to(tl.float32)
        grad_target = binary_cross_entropy(logit, positive.to(tl.float32))[1]
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        place = row[:, None] * width + column
        inside = (row < samples)[:, None] & (column < width)
        is_target = column == target[:, None]
        if logit_gradient is not None:
            if SOFTMAX:
                shifted = _load_columns(logits, start, width, taken) - peak[:, None]
                grad_logits = tl.exp(shifted - log_total[:, None]) - is_target.to(tl.float32)
            else:
                grad_logits = tl.where(is_target, grad_target[:, None], 0.0)
            tl.store(logit_gradient + place, tl.where(known[:, None], grad_logits * class_weight, 0.0), inside)
        if delta_gradient is not None:
            grad_deltas = tl.where((is_target & positive[:, None])[:, :, None], grad_box[:, None, :], 0.0)
            sides = place[:, :, None] * 4 + tl.arange(0, 4)[None, None, :]
            tl.store(delta_gradient + sides, grad_deltas, inside[:, :, None])


def sampled_loss(out: Results, *inputs: torch.Tensor, beta: float, softmax: bool) -> None:
    samples, width = inputs[0].shape
    programs = cdiv(samples, ROWS.value)
    partials = new_partials(programs, out.counts)
    sampled_loss_kernel[(programs,)](Inputs._make(inputs), partials, samples, width, beta, SOFTMAX=softmax)
    finish_losses(out, partials)


def sampled_loss_backward(
    gradients: Gradients,
    upstream: Sequence[torch.Tensor],
    divisors: torch.Tensor,
    *inputs: torch.Tensor,
    beta: float,
    softmax: bool,
) -> None:
    samples, width = inputs[0].shape
    sampled_loss_backward_kernel[(cdiv(samples, ROWS.value),)](
        Inputs._make(inputs), tuple(upstream), divisors, *gradients, samples, width, beta, SOFTMAX=softmax
    )
