"""Timing one contender of one case. pytest-benchmark makes the timed calls, and this module prepares for them."""

import functools
import gc
import math
import os
import statistics
import time
import warnings
from typing import NamedTuple

import pytest
import torch

GPU_WARM_UPS = 5  # calls that compile, tune and capture
MAX_ROUNDS = 200
DEVICE_TIME_ROUNDS = 3
FASTEST_CLOCK = 3e9  # cycles a second, above any GPU's


class Timing(NamedTuple):
    """The fields after the first are measured only on a GPU, and are the benchmark's `extra_info`."""

    seconds: float  # the median wall time of a call
    peak_bytes: int | None = None  # with inputs and weights
    device_seconds: float | None = None
    copy_bandwidth_share: float | None = None


def default_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def refuse_fallbacks():
    """tridet warns when it leaves work to PyTorch or torchvision, and that work must not be reported as its own."""
    warnings.filterwarnings("error", message=r"tridet[ .]")


def _refuse_forced_backends(device):
    """Only what users run is timed: compiled kernels on a GPU, and PyTorch's ops on a CPU. Never the interpreter."""
    on_gpu = device.type == "cuda"
    if os.environ.get("TRIDET_BACKEND", "") not in ("", "triton" if on_gpu else "torch"):
        pytest.exit(f"this would not time tridet's backend for {device.type}: unset TRIDET_BACKEND")
    if on_gpu and os.environ.get("TRITON_INTERPRET", "") not in ("", "0"):
        pytest.exit("this would time Triton's interpreter: unset TRITON_INTERPRET")


def time_contender(benchmark, case, contender, device, min_rounds, max_seconds):
    """Time it with the `benchmark` fixture, for about `max_seconds` but at least `min_rounds` calls."""
    _refuse_forced_backends(device)
    refuse_fallbacks()
    torch.compiler.reset()
    gc.collect()

    def count_rounds(call_seconds):
        return max(min_rounds, min(math.ceil(max_seconds / call_seconds), MAX_ROUNDS))

    benchmark.extra_info.update(Timing._field_defaults)
    time_on_device = _time_on_gpu if device.type == "cuda" else _time_on_cpu
    time_on_device(benchmark, case, contender, device, count_rounds)


def _warm_up(call):
    """Make one call. Its seconds decide how many rounds are timed, and are not reported."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _time_on_cpu(benchmark, case, contender, device, count_rounds):
    call = case.make_call(contender, device)

    def call_and_discard():  # pytest-benchmark would keep each result alive during the next call
        call()

    benchmark.pedantic(call_and_discard, rounds=count_rounds(_warm_up(call)))


def _time_on_gpu(benchmark, case, contender, device, count_rounds):
    torch.backends.cudnn.benchmark = True
    torch.cuda.empty_cache()
    _evict_cache()
    _claim_workspaces()
    resident_bytes = torch.cuda.memory_allocated()
    call = case.make_call(contender, device)

    def call_and_wait():
        call()
        torch.cuda.synchronize()

    call_seconds = min(_warm_up(call_and_wait) for _ in range(GPU_WARM_UPS))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    benchmark.pedantic(call_and_wait, setup=_evict_cache, rounds=count_rounds(call_seconds))

    measured = benchmark.extra_info
    if not case.graphs:  # a graph claims its memory when it is captured, where this peak cannot see it
        measured["peak_bytes"] = torch.cuda.max_memory_allocated() - resident_bytes
    device_seconds = _device_seconds(call, head_start=2 * benchmark.stats["median"])
    measured["device_seconds"] = device_seconds
    if case.min_bytes and device_seconds and _copy_bandwidth():
        measured["copy_bandwidth_share"] = case.min_bytes / device_seconds / _copy_bandwidth()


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
    for _ in range(DEVICE_TIME_ROUNDS):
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
