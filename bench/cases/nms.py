"""NMS from 100 to 100,000 boxes, sparse (most are kept) and crowded (most are dropped)."""

from functools import partial

import torch
import torchvision

from bench.case import Case
from bench.cases import drop_in
from bench.harness.inputs import proposals_near
from tridet import ops

SMALL = {"gpu": {"torchvision": 1}}
LARGE = {"gpu": {"torchvision": 2}, "cpu": {"torchvision": 1}}
HUGE = {"gpu": {"torchvision": 2}}


def scene(s, count, crowded, groups):
    """[B, count] boxes, scores and groups."""
    boxes = proposals_near(s, s.targets(1), count)
    if not crowded:
        corner = torch.rand(s.images, count, 2, device=s.device) * 40 * count**0.5
        boxes = torch.cat([corner, corner + 10 + 30 * torch.rand_like(corner)], 2)
    scores = torch.rand(s.images, count, device=s.device)
    return boxes, scores, torch.randint(groups, (s.images, count), device=s.device)


def build(contender, s, count, crowded, groups):
    boxes, scores, labels = (values[0] for values in scene(s, count, crowded, groups))
    if groups == 1:
        return partial(drop_in("nms", contender), boxes, scores, 0.5)
    return partial(drop_in("batched_nms", contender), boxes, scores, labels, 0.5)


def build_padded(contender, s, count, kept):
    boxes, scores, labels = scene(s, count, crowded=True, groups=80)
    if contender == "tridet":
        return partial(ops.padded_nms, boxes, scores, 0.5, kept, groups=labels)
    return lambda: [torchvision.ops.batched_nms(*image, 0.5)[:kept] for image in zip(boxes, scores, labels)]


def case(count, peers, crowded=True, groups=1, **fields):
    parameters = {"count": count, "groups": groups, "crowded": crowded}
    return Case("nms" if groups == 1 else "batched_nms", build, parameters, **peers, **fields)


CASES = [
    case(100, SMALL),
    case(1000, LARGE, cpu_headline=True),
    case(1000, LARGE, crowded=False),
    case(10_000, LARGE, headline=True, cpu_headline=True),
    case(10_000, LARGE, crowded=False),
    case(100_000, HUGE),
    case(1000, LARGE, groups=80),
    case(10_000, LARGE, groups=80, cpu_headline=True),
    case(100_000, HUGE, groups=80),
    Case("padded_nms", build_padded, {"images": 2, "count": 5000, "kept": 100}, **LARGE),
    Case("padded_nms", build_padded, {"images": 16, "count": 5000, "kept": 2000}, **HUGE),
]
