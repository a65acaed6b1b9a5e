"""The keypoint losses, by block of locations. A block without positives reads nothing but its assignment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.boxes.box_math import area, load_box
from tridet_kernels.dense.focal_math import binary_cross_entropy
from tridet_kernels.dense.locations import Level, block_locations, plan_locations
from tridet_kernels.primitives.levels import floats
from tridet_kernels.primitives.sums import finish_losses, new_partials, store_partials, sum_gradient
from tridet_kernels.runtime.launch import Gradients, Results, kernel

BLOCK = tl.constexpr(128)  # locations per program
KEYPOINTS = tl.constexpr(8)  # per step
EPS = tl.constexpr(1e-9)


class Truth(NamedTuple):
    keypoints: torch.Tensor  # [T, K, TRUTH_D]
    sigmas: torch.Tensor  # [K]
    box_index: torch.Tensor  # [B, L]
    boxes: torch.Tensor  # [T, 4]
    starts: torch.Tensor  # [B]
    ends: torch.Tensor  # [B]


@triton.jit
def _assigned(truth: tl.tuple, at: tl.tuple) -> tl.tuple:
    """Which locations are positives, their boxes' rows, and those boxes' areas in strides."""
    index = tl.load(truth.box_index + at.position, at.exists, -1)
    box = tl.load(truth.starts + at.image) + index
    positive = (index >= 0) & (box < tl.load(truth.ends + at.image))
    return positive, box, area(load_box(truth.boxes + box * 4, positive)) / (at.unit * at.unit)


@triton.jit
def _visible(truth: tl.tuple, pair: tl.tensor, valid: tl.tensor, TRUTH_D: tl.constexpr) -> tl.tensor:
    """1 or 0 for each pair of box and keypoint."""
    if TRUTH_D == 3:
        valid &= tl.load(truth.keypoints + pair * 3 + 2, valid, 0.0) != 0
    return valid.to(tl.float32)


@triton.jit
def _similarity(
    outputs: tl.tensor,  # [KEYPOINTS, BLOCK] pointers to x
    truth: tl.tuple,
    at: tl.tuple,
    pair: tl.tensor,
    valid: tl.tensor,
    spread: tl.tensor,
    image_size: tl.tuple,
    TRUTH_D: tl.constexpr,
) -> tl.tuple:
    """exp(-distance^2 / spread), and the errors in x and y, all in strides."""
    x = 2 * tl.load(outputs, valid, 0.0).to(tl.float32) + (at.x / at.unit - 0.5)[None, :]
    y = 2 * tl.load(outputs + at.length, valid, 0.0).to(tl.float32) + (at.y / at.unit - 0.5)[None, :]
    error_x = x - tl.load(truth.keypoints + pair * TRUTH_D, valid, 0.0) * image_size[1] / at.unit
    error_y = y - tl.load(truth.keypoints + pair * TRUTH_D + 1, valid, 0.0) * image_size[0] / at.unit
    return tl.exp(-(error_x * error_x + error_y * error_y) / spread), error_x, error_y


@triton.jit
def _spread(truth: tl.tuple, keypoint: tl.tensor, box_area: tl.tensor, K: tl.constexpr) -> tl.tensor:
    sigma = tl.load(truth.sigmas + keypoint, keypoint < K, 1.0)
    return 8 * sigma * sigma * (box_area[None, :] + EPS)


@kernel(exact=True)
def keypoint_loss_kernel(
    predicted: tl.tensor,  # [B, K * D, L]
    truth: tl.tuple,
    partials: tl.tensor,  # [programs, ROW]
    pyramid: tl.tuple,
    image_size: tl.tuple,  # height and width
    blocks: tl.int32,  # per image
    length: tl.int32,
    K: tl.constexpr,
    D: tl.constexpr,
    TRUTH_D: tl.constexpr,
) -> None:
    """partials[block] = the sums over positives of the mean 1 - similarity and of the mean BCE, each with the count."""
    at = block_locations(pyramid, blocks, length, BLOCK)
    positive, box, box_area = _assigned(truth, at)
    count = tl.sum(positive.to(tl.float32))
    misses = tl.zeros((KEYPOINTS, BLOCK), tl.float32)
    entropies = tl.zeros((KEYPOINTS, BLOCK), tl.float32)
    seen = tl.zeros((KEYPOINTS, BLOCK), tl.float32)
    for start in range(0, tl.where(count > 0, K, 0), KEYPOINTS):
        keypoint = start + tl.arange(0, KEYPOINTS)[:, None]
        valid = positive[None, :] & (keypoint < K)
        pair = box[None, :] * K + keypoint
        outputs = predicted + (at.image * K + keypoint) * D * length + at.location[None, :]
        visible = _visible(truth, pair, valid, TRUTH_D)
        spread = _spread(truth, keypoint, box_area, K)
        similarity = _similarity(outputs, truth, at, pair, valid, spread, image_size, TRUTH_D)[0]
        misses += tl.where(valid, (1 - similarity) * visible, 0.0)
        seen += visible
        if D == 3:
            logit = tl.load(outputs + 2 * length, valid, 0.0).to(tl.float32)
            entropies += tl.where(valid, binary_cross_entropy(logit, visible)[0], 0.0)
    position_loss = tl.sum(tl.sum(misses, 0) / (tl.sum(seen, 0) + EPS))
    store_partials(partials, tl.program_id(0), (position_loss, count, tl.sum(entropies) / K, count))


@kernel(exact=True)
def keypoint_loss_backward_kernel(
    predicted: tl.tensor,
    truth: tl.tuple,
    upstream: tl.tuple,
    divisors: tl.tensor,
    gradient: tl.tensor,  # [B, K * D, L] of zeros
    pyramid: tl.tuple,
    image_size: tl.tuple,
    blocks: tl.int32,
    length: tl.int32,
    K: tl.constexpr,
    D: tl.constexpr,
    TRUTH_D: tl.constexpr,
) -> None:
    """At a positive, gradient[x] = 4 * error * similarity / spread over the number visible; likewise for y."""
    at = block_locations(pyramid, blocks, length, BLOCK)
    positive, box, box_area = _assigned(truth, at)
    if tl.max(positive.to(tl.int32)) > 0:
        seen = tl.zeros((KEYPOINTS, BLOCK), tl.float32)
        for start in range(0, K, KEYPOINTS):
            keypoint = start + tl.arange(0, KEYPOINTS)[:, None]
            seen += _visible(truth, box[None, :] * K + keypoint, positive[None, :] & (keypoint < K), TRUTH_D)
        position_scale = (4 * sum_gradient(upstream, divisors, 0) / (tl.sum(seen, 0) + EPS))[None, :]
        visibility_scale = sum_gradient(upstream, divisors, 1) / K
        for start in range(0, K, KEYPOINTS):
            keypoint = start + tl.arange(0, KEYPOINTS)[:, None]
            valid = positive[None, :] & (keypoint < K)
            pair = box[None, :] * K + keypoint
            offset = (at.image * K + keypoint) * D * length + at.location[None, :]
            visible = _visible(truth, pair, valid, TRUTH_D)
            spread = _spread(truth, keypoint, box_area, K)
            similarity, error_x, error_y = _similarity(
                predicted + offset, truth, at, pair, valid, spread, image_size, TRUTH_D
            )
            scale = position_scale * visible * similarity / spread
            tl.store(gradient + offset, scale * error_x, valid)
            tl.store(gradient + offset + length, scale * error_y, valid)
            if D == 3:
                logit = tl.load(predicted + offset + 2 * length, valid, 0.0).to(tl.float32)
                error = binary_cross_entropy(logit, visible)[1]
                tl.store(gradient + offset + 2 * length, visibility_scale * error, valid)


def _sizes(
    predicted: torch.Tensor, truth: Truth, levels: Sequence[Level], image_size: Sequence[int]
) -> tuple[int, dict[str, Any]]:
    """The programs of either kernel, and the keywords that they share."""
    pyramid, blocks, length = plan_locations(tuple(levels), BLOCK.value)
    _, count, truth_values = truth.keypoints.shape
    sizes = {"pyramid": pyramid, "image_size": floats(image_size), "blocks": blocks, "length": length}
    return predicted.shape[0] * blocks, sizes | {"K": count, "D": predicted.shape[1] // count, "TRUTH_D": truth_values}


def keypoint_loss(out: Results, predicted: torch.Tensor, *inputs: torch.Tensor, **options: Any) -> None:
    truth = Truth(*inputs)
    programs, sizes = _sizes(predicted, truth, **options)
    partials = new_partials(programs, predicted)
    keypoint_loss_kernel[(programs,)](predicted, truth, partials, **sizes)
    finish_losses(out, partials)


def keypoint_loss_backward(
    gradients: Gradients,
    upstream: Sequence[torch.Tensor],
    predicted: torch.Tensor,
    *saved: torch.Tensor,
    **options: Any,
) -> None:
    *inputs, divisors = saved
    truth = Truth(*inputs)
    programs, sizes = _sizes(predicted, truth, **options)
    gradient = gradients.predicted.zero_()
    keypoint_loss_backward_kernel[(programs,)](predicted, truth, tuple(upstream), divisors, gradient, **sizes)
