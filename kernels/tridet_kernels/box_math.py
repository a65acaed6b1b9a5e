"""Overlap between boxes, and the IoU losses with their gradients. A box is a tuple (x1, y1, x2, y2) of float32."""

from __future__ import annotations

import triton
import triton.language as tl

LEAST_IOU = tl.constexpr(1e-12)  # keeps -ln IoU finite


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
    shared = width * height
    return tl.where(shared > 0, tl.div_rn(shared, union), 0.0)


@triton.jit
def _share(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """d max(a, b) / da. A tie is split evenly, as PyTorch splits it."""
    return tl.where(a > b, 1.0, tl.where(a == b, 0.5, 0.0))


@triton.jit
def iou_loss(a: tl.tuple, b: tl.tuple, eps: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The loss and its gradient in `a`, as a box. Every kind is symmetric: swap the boxes for the gradient in `b`."""
    width, height, union = overlap(a, b)
    shared = width * height
    iou = shared / (union + eps)
    if KIND == "log_iou":
        floored = iou < LEAST_IOU
        loss = -tl.log(tl.where(floored, LEAST_IOU, iou))
        by_iou = tl.where(floored, 0.0, -1 / iou)
    else:
        loss = 1 - iou
        by_iou = -1.0
    by_shared = by_iou / (union + eps)
    by_union = -by_shared * iou
    by_hull_width, by_hull_height = 0.0, 0.0
    if KIND == "giou":  # + (hull - union) / hull
        hull_width = tl.maximum(a[2], b[2]) - tl.minimum(a[0], b[0])
        hull_height = tl.maximum(a[3], b[3]) - tl.minimum(a[1], b[1])
        hull = hull_width * hull_height
        inverse = 1 / (hull + eps)
        loss += (hull - union) * inverse
        by_union -= inverse
        by_hull = (union + eps) * inverse * inverse
        by_hull_width, by_hull_height = by_hull * hull_height, by_hull * hull_width

    by_shared = tl.where(shared > 0, by_shared - by_union, 0.0)
    by_width, by_height = by_shared * height, by_shared * width
    by_own_width, by_own_height = by_union * (a[3] - a[1]), by_union * (a[2] - a[0])
    # An edge of `a` bounds the intersection if it lies inside `b`'s, and the hull otherwise.
    left, top, right, bottom = _share(a[0], b[0]), _share(a[1], b[1]), _share(b[2], a[2]), _share(b[3], a[3])
    return loss, (
        -(by_own_width + left * by_width + (1 - left) * by_hull_width),
        -(by_own_height + top * by_height + (1 - top) * by_hull_height),
        by_own_width + right * by_width + (1 - right) * by_hull_width,
        by_own_height + bottom * by_height + (1 - bottom) * by_hull_height,
    )
