"""Overlap between boxes, and the IoU losses with their gradients. A box is a tuple (x1, y1, x2, y2) of float32."""

from __future__ import annotations

import triton
import triton.language as tl

LEAST_IOU = tl.constexpr(1e-12)  # keeps -ln IoU finite
CIOU_EPS = tl.constexpr(1e-7)  # torchvision's CIoU applies the caller's eps to the aspect term alone


@triton.jit
def load_box(pointer: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The boxes whose first coordinates are at `pointer`; zeros where masked."""
    return (
        tl.load(pointer, mask, 0.0).to(tl.float32),
        tl.load(pointer + 1, mask, 0.0).to(tl.float32),
        tl.load(pointer + 2, mask, 0.0).to(tl.float32),
        tl.load(pointer + 3, mask, 0.0).to(tl.float32),
    )


@triton.jit
def load_rows(boxes: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """As `load_box` for the [N] rows `row` of a matrix, with one load per box instead of four."""
    return as_box(tl.load(boxes + row[:, None] * 4 + tl.arange(0, 4)[None, :], mask[:, None], 0).to(tl.float32))


@triton.jit
def as_box(tile: tl.tensor) -> tl.tuple:
    """An [N, 4] tile as four [N] coordinates."""
    xs, ys = tl.split(tl.reshape(tile, (tile.shape[0], 2, 2)))
    x1, x2 = tl.split(xs)
    y1, y2 = tl.split(ys)
    return x1, y1, x2, y2


@triton.jit
def as_rows(box: tl.tuple) -> tl.tensor:
    """Four [N] coordinates as one [N, 4] tile, which stores in whole rows."""
    side = tl.arange(0, 4)[None, :]
    near = tl.where(side == 0, box[0][:, None], box[1][:, None])
    return tl.where(side < 2, near, tl.where(side == 2, box[2][:, None], box[3][:, None]))


@triton.jit
def area(box: tl.tuple) -> tl.tensor:
    return (box[2] - box[0]) * (box[3] - box[1])


@triton.jit
def overlap(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """The intersection's width and height, and the union's area, which is NaN if a coordinate is."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    return width, height, area(a) + area(b) - width * height


@triton.jit
def exact_iou(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """IoU with PyTorch's bits, in a kernel declared `exact`. Boxes that do not intersect give 0, even empty ones."""
    width, height, union = overlap(a, b)
    intersection = width * height
    return tl.where(intersection > 0, tl.div_rn(intersection, union), 0.0)


@triton.jit
def hull_sides(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Width and height of the smallest box around both."""
    return tl.maximum(a[2], b[2]) - tl.minimum(a[0], b[0]), tl.maximum(a[3], b[3]) - tl.minimum(a[1], b[1])


@triton.jit
def divisor(x: tl.tensor) -> tl.tensor:
    """Makes a ratio over zero, and its gradients, zero."""
    return tl.where(x == 0, float("inf"), x)


@triton.jit
def _aspect_angle(width: tl.tensor, height: tl.tensor) -> tl.tensor:
    """atan(width / height), and 0 for a point. A polynomial covers angles within pi / 8 of zero."""
    short = tl.minimum(tl.abs(width), tl.abs(height))
    long = tl.maximum(tl.abs(width), tl.abs(height))
    turned = short > 0.41421356 * long  # atan(r) = pi / 4 + atan((r - 1) / (r + 1))
    ratio = tl.where(turned, short - long, short) / divisor(tl.where(turned, short + long, long))
    square = ratio * ratio
    series = ((0.080537445 * square - 0.13877686) * square + 0.19977711) * square - 0.33332949
    angle = series * square * ratio + ratio + tl.where(turned, 0.78539816, 0.0)
    angle = tl.where(tl.abs(width) > tl.abs(height), 1.57079633 - angle, angle)
    return tl.where((width < 0) != (height < 0), -angle, angle)


@triton.jit
def _max_gradient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """d max(a, b) / da. A tie is split evenly, as PyTorch splits it."""
    return tl.where(a > b, 1.0, tl.where(a == b, 0.5, 0.0))


@triton.jit
def _iou_terms(a: tl.tuple, b: tl.tuple, eps: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """IoU, the penalty that KIND subtracts from it, and the loss's gradient in `a`. `grad_x` is d loss / d x."""
    area_eps = CIOU_EPS if KIND == "ciou" else eps
    width, height, union = overlap(a, b)
    a_width = a[2] - a[0]
    a_height = a[3] - a[1]
    hull_width, hull_height = hull_sides(a, b)
    intersection = width * height
    iou = intersection / divisor(union + area_eps)
    grad_iou = tl.where(iou < LEAST_IOU, 0.0, -1 / iou) if KIND == "log_iou" else -1.0
    grad_intersection = grad_iou / divisor(union + area_eps)
    grad_union = -grad_intersection * iou

    penalty = 0.0
    grad_hull_width = 0.0
    grad_hull_height = 0.0
    grad_x = 0.0
    grad_y = 0.0
    if KIND == "giou":  # (hull - union) / hull
        hull = hull_width * hull_height
        inverse = 1 / divisor(hull + area_eps)
        penalty = (hull - union) * inverse
        grad_union -= inverse
        grad_hull = (union + area_eps) * inverse * inverse
        grad_hull_width = grad_hull * hull_height
        grad_hull_height = grad_hull * hull_width
    if KIND == "diou" or KIND == "ciou":  # (distance between the centres / the hull's diagonal)^2
        x = ((a[0] - b[0]) + (a[2] - b[2])) * 0.5
        y = ((a[1] - b[1]) + (a[3] - b[3])) * 0.5
        inverse = 1 / divisor(hull_width * hull_width + hull_height * hull_height + area_eps)
        penalty = (x * x + y * y) * inverse
        grad_x = x * inverse  # for each of the two edges that place the centre
        grad_y = y * inverse
        grad_hull_width = -2 * penalty * inverse * hull_width
        grad_hull_height = -2 * penalty * inverse * hull_height
    grad_a_width = grad_union * a_height
    grad_a_height = grad_union * a_width
    if KIND == "ciou":  # + alpha v, for v = (2 / pi * the gap between the aspect angles)^2 and a constant alpha
        gap = _aspect_angle(a_width, a_height) - _aspect_angle(b[2] - b[0], b[3] - b[1])
        v = 0.40528473 * gap * gap
        alpha = v / divisor(1 - iou + v + eps)
        penalty += alpha * v
        grad_angle = 2 * 0.40528473 * alpha * gap / divisor(a_width * a_width + a_height * a_height)
        grad_a_width += grad_angle * a_height
        grad_a_height -= grad_angle * a_width

    grad_intersection = tl.where(intersection > 0, grad_intersection - grad_union, 0.0)
    grad_width = grad_intersection * height
    grad_height = grad_intersection * width
    # An edge of `a` bounds the intersection if it lies inside `b`'s, and the hull otherwise.
    left = _max_gradient(a[0], b[0])
    top = _max_gradient(a[1], b[1])
    right = _max_gradient(b[2], a[2])
    bottom = _max_gradient(b[3], a[3])
    grad_box = (
        grad_x - (grad_a_width + left * grad_width + (1 - left) * grad_hull_width),
        grad_y - (grad_a_height + top * grad_height + (1 - top) * grad_hull_height),
        grad_x + (grad_a_width + right * grad_width + (1 - right) * grad_hull_width),
        grad_y + (grad_a_height + bottom * grad_height + (1 - bottom) * grad_hull_height),
    )
    return iou, penalty, grad_box


@triton.jit
def iou_loss(a: tl.tuple, b: tl.tuple, eps: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The loss and its gradient in `a`, as a box. Every kind is symmetric: swap the boxes for the gradient in `b`.

    KIND is "log_iou", "iou", "giou", "diou" or "ciou".
    """
    iou, penalty, grad_box = _iou_terms(a, b, eps, KIND)
    loss = -tl.log(tl.where(iou < LEAST_IOU, LEAST_IOU, iou)) if KIND == "log_iou" else 1 - iou + penalty
    return loss, grad_box


@triton.jit
def penalised_iou(a: tl.tuple, b: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    """IoU, GIoU, DIoU or CIoU."""
    iou, penalty, _ = _iou_terms(a, b, 1e-7, KIND)
    return iou - penalty
