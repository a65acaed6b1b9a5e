"""The drop-in losses, forward and backward."""

from functools import partial

import torch

from bench.case import Case
from bench.cases import autocast, drop_in

SMALL = {"gpu": {"torchvision": 1}}
LARGE = {"gpu": {"torchvision": 2}, "cpu": {"torchvision": 1}}
CPU_HEADLINE = LARGE | {"cpu_headline": True}
HUGE = {"gpu": {"torchvision": 2, "compiled": None}}


def build_focal(contender, s, rows, classes, labelled):
    """One row in 100 has an object. With `labelled`, the call starts from labels and not from one-hot targets."""
    focal_loss = drop_in("sigmoid_focal_loss", "tridet" if contender == "tridet" else "torchvision")
    logits = s.randn(rows, classes, mean=-4)
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) > 0.01, -1).to(s.device)

    def one_hot(labels):
        return torch.zeros_like(logits).scatter_(1, labels.clamp(min=0)[:, None], (labels >= 0).to(s.dtype)[:, None])

    def loss(logits, targets):
        return focal_loss(logits, one_hot(targets) if labelled and contender != "tridet" else targets, reduction="sum")

    targets = labels if labelled else one_hot(labels)
    function = autocast(s)(torch.compile(loss) if contender == "compiled" else loss)
    return lambda: torch.autograd.grad(function(logits, targets), logits)


def build_iou(name, contender, s, count):
    function = drop_in(name, contender)
    ground_truth = s.random_boxes(count)
    predicted = (ground_truth + torch.randn_like(ground_truth)).requires_grad_()
    return lambda: torch.autograd.grad(function(predicted, ground_truth, reduction="sum"), predicted)


def focal_case(rows, peers, dtype=torch.float32, labelled=False):
    parameters = {"rows": rows, "classes": 80, "dtype": dtype, "labelled": labelled}
    arrays = 3 if labelled else 5
    return Case("sigmoid_focal_loss", build_focal, parameters, **peers, min_bytes=arrays * rows * 80 * dtype.itemsize)


def iou_case(name, count, peers):
    return Case(name, partial(build_iou, name), {"count": count}, **peers, min_bytes=80 * count)


CASES = [
    focal_case(20, SMALL),
    focal_case(44_800, CPU_HEADLINE),
    focal_case(44_800, LARGE, labelled=True),
    focal_case(375_000, HUGE, torch.bfloat16),
    focal_case(375_000, HUGE, torch.bfloat16, labelled=True),
    iou_case("generalized_box_iou_loss", 25, SMALL),
    iou_case("generalized_box_iou_loss", 2000, CPU_HEADLINE),
    iou_case("distance_box_iou_loss", 2000, LARGE),
    iou_case("complete_box_iou_loss", 2000, LARGE),
    iou_case("complete_box_iou_loss", 1_000_000, HUGE),
]
