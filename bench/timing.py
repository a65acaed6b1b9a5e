"""Timing one contender of one case."""

import functools
import gc
import statistics
import time
import warnings
from typing import NamedTuple

import torch

SECONDS = 0.4  # spent on timed calls, within the bounds on their number
FEWEST_CALLS = 3
MOST_CALLS = 200
FASTEST_CLOCK = 3e9  # cycles a second, above any GPU's


class Timing(NamedTuple):
    seconds: float  # the median wall time of a call
    peak_bytes: int | None = None  # on the GPU, with inputs and weights
    device_seconds: float | None = None
    of_copy_bandwidth: float | None = None


def refuse_fallbacks():
    """tridet warns when it leaves work to PyTorch or torchvision, and that work must not be reported as its own."""
    warnings.filterwarnings("error", message=r"tridet[ .]")


def time_contender(case, contender, device):
    refuse_fallbacks()
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        return _time_on_gpu(case, contender, device)
    call = case.make_call(contender, device)
    call()
    return Timing(_median_seconds(call))


def _median_seconds(call, before=lambda: None):
    times = []
    while len(times) < FEWEST_CALLS or (sum(times) < SECONDS and len(times) < MOST_CALLS):
        before()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _time_on_gpu(case, contender, device):
    torch.backends.cudnn.benchmark = True
    torch.cuda.empty_cache()
    _evict_cache()
    _claim_workspaces()
    resident = torch.cuda.memory_allocated()
    call = case.make_call(contender, device)

    def call_and_wait():
        call()
        torch.cuda.synchronize()

    for _ in range(5):  # compiles, tunes and captures
        call_and_wait()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    seconds = _median_seconds(call_and_wait, before=_evict_cache)
    # A graph claims its memory when it is captured, where this peak cannot see it.
    peak_bytes = None if case.graphs else torch.cuda.max_memory_allocated() - resident
    device_seconds = _device_seconds(call, head_start=2 * seconds)
    if not (case.least_bytes and device_seconds and _copy_bandwidth()):
        return Timing(seconds, peak_bytes, device_seconds)
    return Timing(seconds, peak_bytes, device_seconds, case.least_bytes / device_seconds / _copy_bandwidth())


@functools.cache
def _scratch():
    """Two buffers, each larger than any GPU's L2 cache."""
    return torch.empty(2, 2**28, dtype=torch.uint8, device="cuda")


def _claim_workspaces():
    """cuBLAS keeps one for each thread from its first product on, which must not count as a contender's memory."""
    square = torch.ones(8, 8, device="cuda", requires_grad=True)
    (square @ square).sum().backward()


def _evict_cache():
    _scratch()[0].zero_()
    torch.cuda.synchronize()


def _device_seconds(call, head_start):
    """The GPU's time for a call whose launches are all queued before it starts. None if the call waits for the GPU.

    A profiler could time those too, but it can leave every later launch in the process slower.
    """
    times = []
    for _ in range(FEWEST_CALLS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        _evict_cache()
        torch.cuda._sleep(int((head_start + 1e-3) * FASTEST_CLOCK))
        start.record()
        call()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times) if times else None


@functools.cache
def _copy_bandwidth():
    source, target = _scratch()
    seconds = _device_seconds(lambda: target.copy_(source), head_start=1e-3)
    return seconds and 2 * source.numel() / seconds
