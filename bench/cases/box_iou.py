"""Pairwise IoU: the matrices of matching, of evaluation and of set losses."""

from functools import partial

import torch

from bench.case import Case
from bench.cases import drop_in


def build(name, contender, s, rows, columns, backward):
    function = drop_in(name, contender)
    boxes = [s.random_boxes(count).requires_grad_(backward) for count in (rows, columns)]
    if not backward:
        return lambda: function(*boxes)
    upstream = torch.rand(rows, columns, device=s.device)
    return lambda: torch.autograd.grad(function(*boxes), boxes, upstream)


def case(name, rows, columns, backward=False, **fields):
    small = rows * columns < 10**5
    return Case(
        name,
        partial(build, name),
        {"rows": rows, "columns": columns, "backward": backward},
        gpu={"torchvision": 1} if small else {"torchvision": 2, "compiled": None},
        cpu={} if small else {"torchvision": 1},
        min_bytes=(1 + backward) * (4 * rows * columns + 16 * (rows + columns)),
        **fields,
    )


CASES = [
    case("box_iou", 10, 10),
    case("box_iou", 1000, 1000, cpu_headline=True),
    case("box_iou", 20, 100_000),
    case("generalized_box_iou", 10, 10, backward=True),
    case("generalized_box_iou", 4800, 120, backward=True),
]
