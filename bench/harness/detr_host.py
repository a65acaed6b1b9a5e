"""The calls of `bench.host_time`'s rows for transformers' detectors: accelerated, and stock.

The models have all their layers, but few channels and queries, and get 8 images of 32x32 with 3 boxes each.
"""

import copy
import functools
import importlib.util
import warnings
from unittest.mock import patch

import torch

import tridet
from bench.harness import detr
from tridet.runtime.graphs import EAGER_CALLS

LOSS_TARGET = 0.1  # of transformers' host time
STEP_TARGET = 0.5


def _attention(query, *_, **__):
    return torch.empty_like(query), query.new_empty(query.shape[:-1], dtype=torch.float32)


@functools.cache
def skip_attentions_arithmetic():
    """Both kinds of attention only allocate their results, as the idle GPU's convolutions do. This lasts."""
    like = torch.empty_like
    stand_ins = {
        "_scaled_dot_product_flash_attention_for_cpu": _attention,
        "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, *rest, **__: tuple(map(like, rest[:3])),
        "grid_sampler_2d": lambda maps, grid, *_: maps.new_empty(*maps.shape[:2], *grid.shape[1:3]),
        "grid_sampler_2d_backward": lambda _, maps, grid, *__: (like(maps), like(grid)),
    }
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, stand_in in stand_ins.items():
            library.impl(name, stand_in, "CPU")
    return library


def training_step(model, batch):
    parameters = list(model.parameters())

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        for parameter in parameters:
            parameter.grad = None

    return step


def calls(family, make_call, capture=False):
    skip_attentions_arithmetic()
    stock = detr.detector(family, **detr.narrow_settings(family, deep=True))
    batch = detr.labelled_batch([3] * 8, (32, 32), stock.config.num_labels)
    # `accelerate` compares results. The idle GPU gives none for kernels, convolutions or matrix products.
    with tridet.backend("torch"), patch("tridet.patch.derived.check_override"):
        accelerated = tridet.accelerate(copy.deepcopy(stock), capture=capture)
    ours, theirs = (make_call(model, batch) for model in (accelerated, stock))
    if capture:
        for _ in range(EAGER_CALLS + 1):
            ours()
        replays = tridet.patch.report(accelerated).replays
        assert all(status.replayed for status in replays.values()), replays
    return [ours, theirs]


def rows():
    """By name, a function that makes the two calls, and the target for the ratio of their times, if there is one."""
    if not importlib.util.find_spec("transformers"):
        return {}
    losses = {
        f"{family} matching and losses": (functools.partial(calls, family, detr.loss_alone), LOSS_TARGET)
        for family in ("detr", "deformable_detr", "rt_detr", "d_fine", "rf_detr")
    }
    steps = {
        f"{family} training step{suffix}": (functools.partial(calls, family, training_step, capture), STEP_TARGET)
        for family in ("rt_detr", "d_fine")
        for capture, suffix in ((False, ""), (True, " with graphs"))
    }
    return losses | steps
