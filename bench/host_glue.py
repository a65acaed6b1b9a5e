"""Rows of `bench.host_time`: `fcos_loss` beside an autograd function that does nothing with the same inputs."""

import functools
import time

import torch

from bench import report
from bench.harness.inputs import FCOS_STRIDES, setting
from tridet import ops

TARGET = 2.5  # times the empty function's host time
COLUMNS = ["Loss, forward and backward", "tridet, us", "Empty function, us", "Ratio", f"At most {TARGET}"]
REPEATS = 20


class Empty(torch.autograd.Function):
    """The least that any fused loss must do: save its inputs, and allocate three losses and the gradients."""

    @staticmethod
    def forward(ctx, *maps):
        ctx.save_for_backward(*maps)
        return tuple(maps[0].new_empty((), dtype=torch.float32) for _ in range(3))

    @staticmethod
    def backward(ctx, *_):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def calls(padded):
    """`fcos_loss` and the empty function, each forward and backward."""
    s = setting(torch.device("cpu"), images=2, size=(64, 64), dtype=torch.bfloat16, channels_last=True, boxes=7)
    heads = [s.maps(channels, FCOS_STRIDES) for channels in (3, 4, 1)]
    maps = [level for head in heads for level in head]
    targets = s.targets(3) if padded else s.targets(3).to_list()
    config = ops.FCOSConfig.torchvision()

    def differentiate(losses):
        return torch.autograd.grad(sum(losses), maps)

    return [
        lambda: differentiate(ops.fcos_loss(*heads, targets, FCOS_STRIDES, config, in_strides=True).values()),
        lambda: differentiate(Empty.apply(*maps)),
    ]


def microseconds(call):
    start = time.thread_time()
    for _ in range(REPEATS):
        call()
    return 1e6 * (time.thread_time() - start) / REPEATS


def row(padded, profile):
    """The best of 40 turns each."""
    both = calls(padded)
    ours, empty = map(min, zip(*[list(map(microseconds, both)) for _ in range(40)]))
    return [f"{ours:.0f}", f"{empty:.0f}", f"{ours / empty:.2f}", report.verdict(TARGET * empty / ours)]


def rows():
    return {
        "fcos_loss glue, padded targets": functools.partial(row, True),
        "fcos_loss glue, a list of targets": functools.partial(row, False),
    }
