"""The method of timing, through pytest-benchmark. A stand-in takes the place of the GPU."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from bench import timing
from bench.case import Case
from bench.single_row import time_row

CPU = torch.device("cpu")
GPU = torch.device("cuda")


def case_of(call, **fields):
    return Case("planted", lambda contender, s: call, {}, **fields)


@pytest.fixture
def gpu(monkeypatch):
    """Logs what it is asked to do. It holds 100 bytes before a case and 350 at most, and any work takes it 2 ms."""
    gpu = SimpleNamespace(log=[], waited=False)
    event = SimpleNamespace(
        record=lambda: None, synchronize=lambda: None, query=lambda: gpu.waited, elapsed_time=lambda end: 2.0
    )
    functions = {
        "synchronize": lambda: gpu.log.append("sync"),
        "reset_peak_memory_stats": lambda: gpu.log.append("reset peak"),
        "_sleep": lambda cycles: gpu.log.append("sleep"),
        "empty_cache": lambda: None,
        "memory_allocated": lambda: 100,
        "max_memory_allocated": lambda: 350,
        "Event": lambda enable_timing: event,
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(timing, "_scratch", lambda: [SimpleNamespace(zero_=lambda: gpu.log.append("evict"))])
    monkeypatch.setattr(timing, "_claim_workspaces", lambda: None)
    monkeypatch.setattr(timing, "_copy_bandwidth", lambda: 1e6)
    monkeypatch.setattr(timing, "MAX_ROUNDS", 3)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return gpu


def test_on_a_gpu_each_timed_call_starts_with_a_cold_cache_and_ends_with_a_sync(gpu):
    result = time_row(case_of(lambda: gpu.log.append("call"), min_bytes=500), "tridet", GPU)
    warm_ups = ["call", "sync"] * 5
    timed = ["evict", "sync", "call", "sync"] * 3
    queued = ["evict", "sync", "sleep", "call"] * 3
    assert gpu.log == ["evict", "sync", *warm_ups, "reset peak", *timed, *queued]
    assert result == timing.Timing(result.seconds, peak_bytes=250, device_seconds=0.002, copy_bandwidth_share=0.25)


def test_a_call_that_waits_has_no_device_time_and_a_graph_no_peak_memory(gpu):
    gpu.waited = True
    result = time_row(case_of(lambda: None, min_bytes=500, graphs=True), "tridet", GPU)
    assert result == timing.Timing(result.seconds)


def test_a_fallback_is_not_timed():
    with pytest.raises(RuntimeError, match="UserWarning: tridet runs"):
        time_row(case_of(lambda: warnings.warn("tridet runs PyTorch's ops", stacklevel=1)), "tridet", CPU)


@pytest.mark.parametrize(
    ("device", "name", "value"),
    [(CPU, "TRIDET_BACKEND", "triton"), (GPU, "TRIDET_BACKEND", "torch"), (GPU, "TRITON_INTERPRET", "1")],
)
def test_neither_the_interpreter_nor_a_forced_backend_is_timed(device, name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(pytest.exit.Exception, match=f"unset {name}"):
        timing.time_contender(None, case_of(lambda: None), "tridet", device, min_rounds=1, max_seconds=1)
