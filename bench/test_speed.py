"""Times every row of the table: `pytest --benchmark-only`, narrowed with `-k`."""

import functools
import gc
import time

import pytest
import torch

from bench.table import all_cases

SECONDS = 0.6  # spent on each contender, within the bounds on rounds
ROUNDS = (3, 200)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROWS = [
    pytest.param(case, contender, id=f"[{stage}] {case.op}: {case.size}: {contender}")
    for stage, case in all_cases()
    for contender in case.contenders(DEVICE)
]


@functools.cache
def scratch():
    """Larger than any GPU's L2 cache."""
    return torch.empty(2, 2**27, dtype=torch.uint8, device=DEVICE)


def evict_cache():
    if DEVICE.type == "cuda":
        scratch().zero_()
        torch.cuda.synchronize()


def device_seconds(call):
    """Time spent inside the GPU's kernels and copies in one call, without the gaps between them."""
    evict_cache()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    on_device = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in on_device) / 1e6


@functools.cache
def copy_bandwidth():
    source, target = scratch()
    return 2 * source.numel() / max(1e-9, min(device_seconds(lambda: target.copy_(source)) for _ in range(3)))


@pytest.mark.parametrize(("case", "contender"), ROWS)
def test_speed(benchmark, case, contender, device):
    on_gpu = device.type == "cuda"
    gc.collect()
    torch.compiler.reset()
    torch.manual_seed(0)
    evict_cache()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
    work = case.build(contender, device)

    def call():
        work()
        if on_gpu:
            torch.cuda.synchronize()

    for _ in range(5 if on_gpu else 1):  # compiles, tunes and captures
        call()
    if on_gpu and not getattr(work, "replays_graph", False):  # a graph's memory is all claimed at capture
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    call()
    rounds = int(min(max(SECONDS / (time.perf_counter() - start), ROUNDS[0]), ROUNDS[1]))
    benchmark.pedantic(call, setup=evict_cache, rounds=rounds)

    benchmark.group = f"{case.op}: {case.size}"
    target = (case.gpu_targets if on_gpu else case.cpu_targets).get(contender)
    benchmark.extra_info.update(op=case.op, size=case.size, contender=contender, target=target, items=case.items)
    if on_gpu:
        benchmark.extra_info["peak_bytes"] = torch.cuda.max_memory_allocated() - resident
        benchmark.extra_info["device_seconds"] = seconds = device_seconds(work)
        if case.least_bytes and seconds:
            benchmark.extra_info["of_copy_bandwidth"] = case.least_bytes / seconds / copy_bandwidth()
