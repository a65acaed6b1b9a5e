"""D-FINE's two losses on the distributions of a box's sides, or their gradients. A step takes one side."""

from __future__ import annotations

import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import load_box
from tridet_kernels.primitives.sums import ROW
from tridet_kernels.runtime.launch import kernel, warps
from tridet_kernels.sets.blocks import QUERIES, load_count, load_pairs, load_scale, load_upstream, locate_block
from tridet_kernels.sets.boxes import corners, load_predicted, pair_iou, query_rows
from tridet_kernels.sets.class_loss import top_logit

SIDE_EPS = tl.constexpr(1e-16)
DISTRIBUTION = tl.constexpr(3)  # the losses' places among the partial sums, and in the table
DISTILLATION = tl.constexpr(4)


@triton.jit
def _bin_value(index: tl.tensor, bound: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """The offset that a bin stands for. Beyond the outermost bins, the values go on rising."""
    half: tl.constexpr = BINS // 2
    steps = tl.abs(index - half).to(tl.float32)
    size = tl.where(steps < half, tl.exp2(steps * (tl.log2(bound + 1) / (half - 1))) - 1, 2 * bound + (steps - half))
    return tl.where(index < half, -size, size)


@triton.jit
def _true_offset(reference: tl.tuple, true_corners: tl.tuple, side: tl.tensor, scales: tl.tuple) -> tl.tensor:
    near = tl.where(side == 0, reference[0] - true_corners[0], reference[1] - true_corners[1])
    far = tl.where(side == 2, true_corners[2] - reference[0], true_corners[3] - reference[1])
    unit = tl.where(side % 2 == 0, reference[2], reference[3]) / scales.reg_scale + SIDE_EPS
    offset = tl.where(side < 2, near, far) / unit - 0.5 * scales.reg_scale
    end = 2 * scales.up * scales.reg_scale
    return tl.where(offset < -end, -end, tl.where(offset > end, end, offset))


@triton.jit
def _load_shifted(rows: tl.tensor, index: tl.tensor, mask: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """A side's logits, less their maximum."""
    logit = tl.load(rows[:, None] + index, mask[:, None] & (index < BINS), 0.0).to(tl.float32)
    top = tl.max(tl.where(index < BINS, logit, -float("inf")), 1)
    return tl.where(index < BINS, logit - top[:, None], 0.0)


@triton.jit
def _softmax(shifted: tl.tensor, is_bin: tl.tensor) -> tl.tuple:
    """The probabilities, which are 0 beyond the bins, and their logarithms."""
    weight = tl.where(is_bin, tl.exp(shifted), 0.0)
    total = tl.sum(weight, 1)[:, None]
    return weight * (1 / total), shifted - tl.log(total)


@kernel(*warps(4, 8))
def bin_losses_kernel(
    bins: tl.tuple,  # logits, references, teacher and the teacher's class logits
    layouts: tl.tuple,  # theirs
    boxes: tl.tuple,
    box_layout: tl.tuple,
    truth: tl.tuple,
    image_sizes: tl.tensor,
    pairs: tl.tuple,
    out: tl.tensor,  # the partial sums; with `upstream`, the logits' gradient
    upstream: tl.tensor,  # or None
    section_stride: tl.int64,
    row_stride: tl.int64,
    set_stride: tl.int64,
    sets: tl.int32,
    images: tl.int32,
    leading: tl.int32,
    queries: tl.int32,
    scales: tl.tuple,  # reg_scale, up and temperature
    iou_eps: tl.tensor,
    ranks: tl.tensor,
    CLASSES: tl.constexpr,
    BINS: tl.constexpr,
    PADDED_BINS: tl.constexpr,
    UNION: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    block = locate_block(images, leading, queries)
    set_index, image, _, query, inside = block
    length = leading + queries
    paired, _, true_box = load_pairs(pairs, truth, image_sizes, block, images, leading, queries, UNION)
    box = load_predicted(query_rows(boxes, box_layout, set_index, image, query, length, 4), paired, CLAMP)
    iou = pair_iou(box, true_box, paired, iou_eps)
    logits = query_rows((bins[0],), layouts[0], set_index, image, query, length, 4 * BINS)
    reference = load_box(query_rows((bins[1],), layouts[1], set_index, image, query, length, 4), paired)
    teacher = query_rows((bins[2],), layouts[2], set_index, image, query, length, 4 * BINS)
    class_logits = query_rows((bins[3],), layouts[3], set_index, image, query, length, CLASSES)

    distribution_weight = iou * load_scale(pairs, block, sets, ranks, 1)
    # The pairs' mean and the others' mean are weighted by the square roots of their counts.
    pairs_root = tl.sqrt(load_count(pairs, block, sets, 2))
    others_root = tl.sqrt(load_count(pairs, block, sets, 3) - load_count(pairs, block, sets, 2))
    roots = tl.where(inside, tl.where(paired, pairs_root, others_root) * (pairs_root + others_root), 1.0)
    confidence = tl.where(paired, iou, tl.sigmoid(top_logit(class_logits, inside, CLASSES)))
    distillation_weight = confidence * (ranks * scales.temperature * 0.25) / roots
    if upstream is not None:
        strides = (section_stride, row_stride, set_stride)
        distribution_weight *= load_upstream(upstream, strides, block, DISTRIBUTION)
        distillation_weight *= load_upstream(upstream, strides, block, DISTILLATION)
        gradients = query_rows((out,), layouts[0], set_index, image, query, length, 4 * BINS)

    index = tl.arange(0, PADDED_BINS)[None, :]
    is_bin = index < BINS
    bound = scales.up * scales.reg_scale
    value = _bin_value(index, bound, BINS)
    rise = 1 / (value - _bin_value(index - 1, bound, BINS))
    fall = 1 / (value - _bin_value(index + 1, bound, BINS))
    coldness = 1 / scales.temperature
    has_pairs = tl.max(paired.to(tl.int32)) > 0
    entropy = tl.zeros((QUERIES, PADDED_BINS), tl.float32)
    divergence = tl.zeros((QUERIES, PADDED_BINS), tl.float32)
    for side in range(4):
        shifted = _load_shifted(logits + side * BINS, index, inside, BINS)
        soft, log_soft = _softmax(shifted * coldness, is_bin)
        taught, log_taught = _softmax(_load_shifted(teacher + side * BINS, index, inside, BINS) * coldness, is_bin)
        divergence += taught * (log_taught - log_soft)
        gradient = distillation_weight[:, None] * (soft - taught)
        if has_pairs:
            # The true offset is split linearly between its two neighbours.
            gap = _true_offset(reference, corners(true_box), side, scales)[:, None] - value
            share = 1 + gap * tl.where(gap < 0, rise, fall)
            share = tl.where(is_bin & ~(share < 0), share, 0.0)
            p, log_p = _softmax(shifted, is_bin)
            entropy -= share * log_p
            gradient += tl.where(paired[:, None], distribution_weight[:, None] * (p - share), 0.0)
        if upstream is not None:
            tl.store(gradients[:, None] + side * BINS + index, gradient, inside[:, None] & is_bin)

    if upstream is None:
        partials = out + tl.program_id(0).to(tl.int64) * ROW
        distribution = tl.where(paired, distribution_weight * tl.sum(entropy, 1), 0.0)
        distillation = tl.where(inside, distillation_weight * tl.sum(divergence, 1), 0.0)
        tl.store(partials + DISTRIBUTION, tl.sum(distribution))
        tl.store(partials + DISTILLATION, scales.temperature * tl.sum(distillation))
