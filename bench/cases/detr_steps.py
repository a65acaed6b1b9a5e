"""Whole training steps (forward, backward, AdamW) of transformers' RT-DETR and D-FINE, stock and accelerated."""

import importlib.util

import torch

import tridet
from bench.case import Case
from bench.cases import autocast
from bench.harness import detr

CLASSES = 80


def build(contender, s, family):
    """An image too small for 300 queries gets a narrow model."""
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


def case(family):
    parameters = {"family": family, "images": 8, "size": (640, 640), "boxes": 7, "dtype": torch.bfloat16}
    fields = {"gpu": {"transformers": 1.5}, "variants": ("accelerated",), "stage": "steps", "seconds": 40}
    return Case("detr training", build, parameters, **fields)


CASES = [case(family) for family in ("rt_detr", "d_fine") if importlib.util.find_spec("transformers")]
