"""D-FINE's two losses on the distributions of a box's sides, or their gradients."""

from __future__ import annotations

import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import as_rows, load_box
from tridet_kernels.primitives.sums import ROW
from tridet_kernels.runtime.launch import kernel, warps
from tridet_kernels.sets.blocks import QUERIES, load_count, load_pairs, load_scale, load_upstream, locate_block
from tridet_kernels.sets.boxes import corners, load_predicted, pair_iou, query_rows
from tridet_kernels.sets.class_loss import top_logit

SIDE_EPS = tl.constexpr(1e-16)
NO_BIN = tl.constexpr(-1e30)  # finite, so that two of them have a difference
DISTRIBUTION = tl.constexpr(3)  # the losses' places among the partial sums, and in the table
DISTILLATION = tl.constexpr(4)


@triton.jit
def _true_bins(reference: tl.tuple, true_box: tl.tuple, scales: tl.tuple) -> tl.tuple:
    """[queries, 4] each: the bin below a side's true offset, and the share of the target that the next bin gets.

    The middle bins are narrow, which magnifies any rounding, so the divisions are exact.
    """
    x, y, width, height = reference
    left, top, right, bottom = corners(true_box)
    unit = tl.div_rn(as_rows((width, height, width, height)), scales.reg_scale) + SIDE_EPS
    offset = tl.div_rn(as_rows((x - left, y - top, right - x, bottom - y)), unit) - 0.5 * scales.reg_scale
    lower = tl.zeros(offset.shape, tl.int32)
    below = scales.offsets[0]
    above = scales.offsets[1]
    for index in tl.static_range(1, len(scales.offsets) - 1):
        reached = offset >= scales.offsets[index]
        lower = tl.where(reached, index, lower)
        below = tl.where(reached, scales.offsets[index], below)
        above = tl.where(reached, scales.offsets[index + 1], above)
    share = tl.div_rn(offset - below, above - below)
    return lower, tl.where(share < 0, 0.0, tl.where(share > 1, 1.0, share))


@triton.jit
def _load_bins(
    sides: tl.tensor, mask: tl.tensor, first: tl.constexpr, BINS: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """A step's bins, and their [queries, 4, LANES] logits: 0 where masked, and `NO_BIN` beyond the last bin."""
    index = first + tl.arange(0, LANES)[None, None, :]
    logit = tl.load(sides[:, :, None] + index, mask[:, None, None] & (index < BINS), 0.0).to(tl.float32)
    return index, tl.where(index < BINS, logit, NO_BIN)


@triton.jit
def _top_bin(sides: tl.tensor, mask: tl.tensor, BINS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    top = tl.full((QUERIES, 4, LANES), NO_BIN, tl.float32)
    for first in tl.static_range(0, BINS, LANES):
        top = tl.maximum(top, _load_bins(sides, mask, first, BINS, LANES)[1])
    return tl.max(top, 2)


@kernel(*warps(8, 4))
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
    scales: tl.tuple,  # the bins' offsets, reg_scale and temperature
    iou_eps: tl.tensor,
    ranks: tl.tensor,
    CLASSES: tl.constexpr,
    BINS: tl.constexpr,
    LANES: tl.constexpr,  # bins per step; with few, little is padding and the sums need few shuffles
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

    side = tl.arange(0, 4)[None, :] * BINS
    logits = logits[:, None] + side
    teacher = teacher[:, None] + side
    top = _top_bin(logits, inside, BINS, LANES)
    teacher_top = _top_bin(teacher, inside, BINS, LANES)
    coldness = 1 / scales.temperature
    # The softmaxes' denominators: of the logits, and at the temperature of the logits and of the teacher.
    plain = tl.zeros((QUERIES, 4, LANES), tl.float32)
    soft = plain
    taught = plain
    gaps = plain
    for first in tl.static_range(0, BINS, LANES):
        own = _load_bins(logits, inside, first, BINS, LANES)[1] - top[:, :, None]
        wanted = _load_bins(teacher, inside, first, BINS, LANES)[1] - teacher_top[:, :, None]
        plain += tl.exp(own)
        soft += tl.exp(own * coldness)
        taught += tl.exp(wanted * coldness)
        gaps += tl.exp(wanted * coldness) * (wanted - own)
    plain_total = tl.sum(plain, 2)
    soft_total = tl.sum(soft, 2)
    taught_total = tl.sum(taught, 2)
    lower, share = _true_bins(reference, true_box, scales)

    if upstream is None:
        below = tl.load(logits + lower, paired[:, None], 0.0).to(tl.float32) - top
        above = tl.load(logits + lower + 1, paired[:, None], 0.0).to(tl.float32) - top
        entropy = tl.log(plain_total) - (1 - share) * below - share * above
        divergence = coldness * tl.sum(gaps, 2) / taught_total + (tl.log(soft_total) - tl.log(taught_total))
        distribution = tl.where(paired, distribution_weight * tl.sum(entropy, 1), 0.0)
        distillation = tl.where(inside, distillation_weight * tl.sum(divergence, 1), 0.0)
        partials = out + tl.program_id(0).to(tl.int64) * ROW
        tl.store(partials + DISTRIBUTION, tl.sum(distribution))
        tl.store(partials + DISTILLATION, scales.temperature * tl.sum(distillation))
    else:
        gradients = query_rows((out,), layouts[0], set_index, image, query, length, 4 * BINS)[:, None] + side
        for first in tl.static_range(0, BINS, LANES):
            index, own = _load_bins(logits, inside, first, BINS, LANES)
            own -= top[:, :, None]
            wanted = _load_bins(teacher, inside, first, BINS, LANES)[1] - teacher_top[:, :, None]
            target = tl.where(index == lower[:, :, None], 1 - share[:, :, None], 0.0)
            target = tl.where(index == lower[:, :, None] + 1, share[:, :, None], target)
            error = tl.where(paired[:, None, None], tl.exp(own) / plain_total[:, :, None] - target, 0.0)
            gap = tl.exp(own * coldness) / soft_total[:, :, None] - tl.exp(wanted * coldness) / taught_total[:, :, None]
            gradient = distribution_weight[:, None, None] * error + distillation_weight[:, None, None] * gap
            tl.store(gradients[:, :, None] + index, gradient, inside[:, None, None] & (index < BINS))
