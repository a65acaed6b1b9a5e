"""RoIAlign and RoIPool, forward and backward, on proposals clustered round objects."""

from functools import partial

import torch

from bench.case import HALF, Case
from bench.cases import autocast, drop_in
from bench.harness.inputs import COCO, proposals_near

STRIDES = {"MultiScaleRoIAlign": (4, 8, 16, 32), "roi_align": (16,), "roi_pool": (16,)}


def build(name, contender, s, channels, rois, bins):
    maps = s.maps(channels, STRIDES[name])
    boxes = list(proposals_near(s, s.targets(1), rois))
    upstream = torch.randn(s.images * rois, channels, bins, bins, dtype=s.dtype, device=s.device)
    if name == "MultiScaleRoIAlign":
        module = drop_in(name, contender)(list("0123"), bins, sampling_ratio=2)
        pool = partial(module, dict(zip("0123", maps)), boxes, [s.image_size] * s.images)
    elif name == "roi_pool" and contender == "torchvision":  # these casts are autocast's own, but only on a GPU
        pool = lambda: drop_in(name, contender)(maps[0].float(), boxes, bins, 1 / 16).to(s.dtype)  # noqa: E731
    else:
        pool = partial(drop_in(name, contender), maps[0], boxes, bins, 1 / 16)
    pool = autocast(s)(pool)
    return lambda: torch.autograd.grad(pool(), maps, upstream, allow_unused=True)


def case(name, images, rois, layout=None, bins=7, on_cpu=False, **fields):
    """`rois` is per image."""
    channels = 256 if name == "MultiScaleRoIAlign" else 512
    parameters = {"images": images, "size": COCO, "channels": channels, "rois": rois, "bins": bins, **(layout or {})}
    cells = sum(COCO[0] * COCO[1] // stride**2 for stride in STRIDES[name])
    width = parameters.get("dtype", torch.float32).itemsize
    return Case(
        name,
        partial(build, name),
        parameters,
        gpu={"torchvision": 4 if layout == HALF and name != "roi_pool" else 2},
        cpu={"torchvision": 1} if on_cpu else {},
        min_bytes=images * channels * (cells + 2 * rois * bins**2) * width,
        **fields,
    )


CASES = [
    case("MultiScaleRoIAlign", 2, 512, HALF, headline=True),
    case("MultiScaleRoIAlign", 2, 512, on_cpu=True, cpu_headline=True),
    case("MultiScaleRoIAlign", 2, 512, {"channels_last": True}, on_cpu=True),
    case("MultiScaleRoIAlign", 2, 128, HALF, bins=14),
    case("MultiScaleRoIAlign", 16, 512, HALF),
    *(case(name, 1, 128, on_cpu=True, cpu_headline=True) for name in ("roi_align", "roi_pool")),
    *(case(name, 1, 128, {"channels_last": True}, on_cpu=True) for name in ("roi_align", "roi_pool")),
    *(case(name, 4, 1000, HALF) for name in ("roi_align", "roi_pool")),
]
