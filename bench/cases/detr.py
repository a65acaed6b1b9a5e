"""Deformable attention beside its `grid_sample` form, and whole training steps of transformers' RT-DETR and D-FINE."""

import importlib.util

import torch
import torch.nn.functional as F

import tridet
from bench.case import Case
from bench.cases import autocast
from bench.harness import detr
from tridet.ops import deformable_attention

HEADS = 8
CLASSES = 80


def with_grid_sample(value, level_shapes, locations, weights, points):
    images, _, heads, _ = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in level_shapes], 2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).split(list(points), 2)
    samples = [
        F.grid_sample(level.unflatten(2, shape), grid, align_corners=False)
        for level, shape, grid in zip(maps, level_shapes, grids)
    ]
    sums = (torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return sums.unflatten(0, (images, heads)).flatten(1, 2).transpose(1, 2).contiguous()


def build_attention(contender, s, strides, channels=256, count=None):
    """`count` queries that look around objects, as in a decoder; or one for each cell, which looks around itself."""
    shapes = s.level_shapes(strides)
    points = (4,) * len(shapes)
    value = s.randn(s.images, sum(height * width for height, width in shapes), HEADS, channels // HEADS)
    if count:
        boxes = s.random_boxes(s.images, count).cpu() / torch.tensor(s.image_size[::-1] * 2)
        centres, reach = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) / 4
    else:
        grids = [torch.cartesian_prod(*[(torch.arange(n) + 0.5) / n for n in shape]).flip(1) for shape in shapes]
        centres, reach = torch.cat(grids).expand(s.images, -1, -1), torch.full((1, 1, 2), 0.03)
    samples = (*centres.shape[:2], HEADS, sum(points))
    locations = centres[:, :, None, None] + reach[:, :, None, None] * torch.randn(*samples, 2)
    inputs = value, *(x.to(s.device).requires_grad_() for x in (locations, torch.randn(samples).softmax(-1)))
    function = deformable_attention if contender == "tridet" else with_grid_sample
    function = autocast(s)(torch.compile(function) if contender == "compiled" else function)
    upstream = torch.randn(*samples[:2], channels, device=s.device)
    upstreams = {torch.float32: upstream, s.dtype: upstream.to(s.dtype)}  # autocast makes `grid_sample` float32

    def call():
        out = function(value, shapes, *inputs[1:], points)
        return torch.autograd.grad(out, inputs, upstreams[out.dtype])

    return call


def attention_case(images, size, strides, dtype=torch.bfloat16, count=None, **fields):
    parameters = {"images": images, "size": size, "strides": strides, "dtype": dtype}
    parameters |= {"count": count} if count else {}
    return Case("deformable_attention", build_attention, parameters, **fields)


def build_step(contender, s, family):
    """Forward, backward and AdamW. An image too small for 300 queries gets a narrow model."""
    model = detr.detector(family, **{"num_labels": CLASSES} if s.large else detr.narrow_settings(family)).to(s.device)
    if contender == "accelerated":
        tridet.accelerate(model)
    batch = detr.labelled_batch([s.boxes] * s.images, s.image_size, model.config.num_labels, s.device)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.0, fused=True)
    forward = autocast(s)(model)

    def step():
        loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def step_case(family):
    parameters = {"family": family, "images": 8, "size": (640, 640), "boxes": 7, "dtype": torch.bfloat16}
    fields = {"gpu": {"transformers": 1.5}, "variants": ("accelerated",), "stage": "steps", "seconds": 40}
    return Case("detr training", build_step, parameters, **fields)


CASES = [
    attention_case(8, (640, 640), (8, 16, 32), count=500, gpu={"grid_sample": 3, "compiled": 3}),
    attention_case(2, (800, 1344), (8, 16, 32, 64), gpu={"grid_sample": 3}),
    attention_case(
        2, (640, 640), (8, 16, 32), torch.float32, count=500, gpu={"grid_sample": 3}, cpu={"grid_sample": None}
    ),
    *(step_case(family) for family in ("rt_detr", "d_fine") if importlib.util.find_spec("transformers")),
]
