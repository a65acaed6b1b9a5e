"""Whole steps of Ultralytics' networks, for the benchmark and for `bench.host_time`. They need Ultralytics."""

import functools
import time

import torch

import tridet
from bench import report
from bench.harness import yolo
from bench.harness.inputs import setting

MODELS = ("yolo11n", "yolo11n-seg")
STOCK, COMPILED = "Ultralytics", "Ultralytics compiled with graphs"
ACCELERATED, CAPTURED = "accelerated", "accelerated with graphs"
HOST_TARGETS = {CAPTURED: 0.2, ACCELERATED: 1.0}  # of the stock model's host time
COLUMNS = ["Network and loss, forward and backward", "tridet, ms", "Ultralytics, ms", "Ratio", "At most", "Met"]
NARROW = [0.5, 1 / 16, 1024]  # yolo11n's depth, with a quarter of its channels


def _batch(s, network):
    images = torch.rand(s.images, 3, *s.image_size, generator=s.generator).to(s.device)
    return yolo.labelled_batch(s, network.criterion.nc, network.criterion) | {"img": images}


def training_step(contender, s, model):
    """What Ultralytics' trainer does for a batch: forward, backward, clipping, SGD and the EMA, in its default layout.

    The compiled peer is its `compile="reduce-overhead"`, which compiles the network and leaves the loss eager.
    """
    on_gpu = s.device.type == "cuda"
    network = yolo.network(model, 80, s.device)
    if on_gpu:
        network.to(memory_format=torch.channels_last)
    average = yolo.offline_ultralytics().utils.torch_utils.ModelEMA(network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.0, momentum=0.9, nesterov=True)
    scaler = torch.amp.GradScaler(s.device.type, enabled=on_gpu)
    batch = _batch(s, network)
    compiled = torch.compile(network, mode="reduce-overhead") if contender == COMPILED else None
    if contender in (ACCELERATED, CAPTURED):
        tridet.accelerate(network, capture=contender == CAPTURED)

    def step():
        with torch.autocast(s.device.type, s.dtype, enabled=on_gpu):
            losses, logged = network(batch) if compiled is None else network.loss(batch, compiled(batch["img"]))
        scaler.scale(losses.sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 10.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        average.update(network)
        return logged

    return step


def _host_seconds(network, batch):
    start = time.thread_time()
    with torch.autocast("cpu", torch.bfloat16):
        losses, _ = network(batch)
    losses.sum().backward()
    seconds = time.thread_time() - start
    network.zero_grad()
    return seconds


def host_row(model, contender, profile):
    """Narrow networks on two tiny images, so that little arithmetic shows. Each gets the best of 20 turns."""
    s = setting(torch.device("cpu"), images=2, size=(32, 32), boxes=2)
    ours, theirs = (yolo.network(model, 3, s.device, scale=NARROW) for _ in range(2))
    with tridet.backend("torch"):  # `accelerate` compares results, and the idle GPU gives none
        tridet.accelerate(ours, capture=contender == CAPTURED)
    batch = _batch(s, ours)
    times = [[_host_seconds(network, batch) for network in (ours, theirs)] for _ in range(20)]
    if contender == CAPTURED:
        replays = tridet.patch.report(ours).replays["model"]
        assert replays.replayed, replays
    our_time, their_time = map(min, zip(*times))
    ratio, target = our_time / their_time, HOST_TARGETS[contender]
    return [f"{our_time * 1e3:.2f}", f"{their_time * 1e3:.2f}", f"{ratio:.2f}", target, report.verdict(target / ratio)]


def rows():
    return {
        f"{model} {contender} training": functools.partial(host_row, model, contender)
        for model in (MODELS if yolo.HAS_ULTRALYTICS else ())
        for contender in HOST_TARGETS
    }
