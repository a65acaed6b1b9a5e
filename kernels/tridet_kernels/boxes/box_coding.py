"""R-CNN's box parametrisation: centre offsets in units of the anchor's size, and log size ratios, each weighted."""

from __future__ import annotations

import math

import triton
import triton.language as tl

MAX_LOG_RATIO = tl.constexpr(math.log(1000 / 16))


@triton.jit
def _centre_and_size(box: tl.tuple) -> tl.tuple:
    width = box[2] - box[0]
    height = box[3] - box[1]
    return box[0] + 0.5 * width, box[1] + 0.5 * height, width, height


@triton.jit
def encode(box: tl.tuple, anchor: tl.tuple, weights: tl.tuple) -> tl.tuple:
    x, y, width, height = _centre_and_size(box)
    anchor_x, anchor_y, anchor_width, anchor_height = _centre_and_size(anchor)
    return (
        weights[0] * (x - anchor_x) / anchor_width,
        weights[1] * (y - anchor_y) / anchor_height,
        weights[2] * tl.log(width / anchor_width),
        weights[3] * tl.log(height / anchor_height),
    )


@triton.jit
def _decode_axis(centre: tl.tensor, size: tl.tensor, shift: tl.tensor, log_ratio: tl.tensor) -> tl.tuple:
    centre = shift * size + centre
    half = 0.5 * (tl.exp(tl.where(log_ratio > MAX_LOG_RATIO, MAX_LOG_RATIO, log_ratio)) * size)  # keeps a NaN
    return centre - half, centre + half


@triton.jit
def decode(deltas: tl.tuple, anchor: tl.tuple, weights: tl.tuple) -> tl.tuple:
    x, y, width, height = _centre_and_size(anchor)
    x1, x2 = _decode_axis(x, width, tl.div_rn(deltas[0], weights[0]), tl.div_rn(deltas[2], weights[2]))
    y1, y2 = _decode_axis(y, height, tl.div_rn(deltas[1], weights[1]), tl.div_rn(deltas[3], weights[3]))
    return x1, y1, x2, y2


@triton.jit
def decode_backward(grad: tl.tuple, box: tl.tuple, deltas: tl.tuple, anchor: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """The gradient in `deltas`, from that in the `box` that they decode to."""
    grad_width = 0.5 * (grad[2] - grad[0]) * (box[2] - box[0]) / weights[2]
    grad_height = 0.5 * (grad[3] - grad[1]) * (box[3] - box[1]) / weights[3]
    return (
        (grad[0] + grad[2]) * (anchor[2] - anchor[0]) / weights[0],
        (grad[1] + grad[3]) * (anchor[3] - anchor[1]) / weights[1],
        tl.where(deltas[2] / weights[2] > MAX_LOG_RATIO, 0.0, grad_width),
        tl.where(deltas[3] / weights[3] > MAX_LOG_RATIO, 0.0, grad_height),
    )


@triton.jit
def smooth_l1(error: tl.tensor, beta: tl.tensor) -> tl.tuple:
    """The loss and its gradient. With beta 0 it is L1. A NaN stays one in both."""
    near = tl.abs(error) < beta
    sign = tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, error))
    loss = tl.where(near, 0.5 * error * error / beta, tl.abs(error) - 0.5 * beta)
    return loss, tl.where(near, error / beta, sign)


@triton.jit
def _clamp(edge: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(edge < 0, 0.0, tl.where(edge > size, size, edge))  # keeps a NaN


@triton.jit
def clip(box: tl.tuple, image_size: tl.tensor, min_size: tl.tensor) -> tl.tuple:
    """The box inside the image whose height and width are at `image_size`, and whether both sides reach `min_size`."""
    height = tl.load(image_size).to(tl.float32)
    width = tl.load(image_size + 1).to(tl.float32)
    box = _clamp(box[0], width), _clamp(box[1], height), _clamp(box[2], width), _clamp(box[3], height)
    return box, (box[2] - box[0] >= min_size) & (box[3] - box[1] >= min_size)
