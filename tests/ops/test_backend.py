"""Where the kernels cannot run, ops take PyTorch's path and say why, once."""

import importlib
import warnings
from types import SimpleNamespace

import pytest
import torch

from tridet import ops

triton = pytest.importorskip("triton")
backend = importlib.import_module("tridet.runtime.backend")
ON_GPU = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0))


@pytest.fixture
def gpu(monkeypatch):
    """A recent GPU, not yet seen by tridet."""
    monkeypatch.delenv("TRIDET_BACKEND", raising=False)
    monkeypatch.setattr(backend, "_kernels_run_on", {})
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(backend.shutil, "which", lambda name: name != "absent-cc" and name)
    monkeypatch.setattr(backend.Path, "exists", lambda path: True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1)), "capability is 6.1"),
        (lambda patch: patch.setenv("CC", "absent-cc"), "needs a C compiler, and found no absent-cc"),
        (lambda patch: patch.setattr(backend.shutil, "which", lambda name: None), "needs a C compiler"),
        (lambda patch: patch.setattr(backend.Path, "exists", lambda path: False), "found no Python.h"),
        (lambda patch: patch.setattr(triton, "__version__", "3.5.1"), "Triton 3.5.1 is older than 3.6"),
        (lambda patch: patch.setattr(backend, "HAS_TRITON", False), "Triton is not installed"),
    ],
)
def test_the_cause_is_named_once(spoil, cause, gpu, monkeypatch):
    spoil(monkeypatch)
    with pytest.warns(UserWarning, match=cause) as caught:
        assert [backend.backend_for(ON_GPU) for _ in range(3)] == ["torch"] * 3
    assert len(caught) == 1


def test_a_working_gpu_takes_the_kernels_in_silence(gpu):
    with warnings.catch_warnings(action="error"):
        assert backend.backend_for(ON_GPU) == "triton"


def test_blocks_that_end_in_another_order_leave_no_backend_forced(monkeypatch):
    """As those of two threads can."""
    monkeypatch.delenv("TRIDET_BACKEND", raising=False)
    blocks = [backend.backend(name) for name in ("reference", "torch", "reference")]
    for block in blocks:
        block.__enter__()
    seen = []
    for index in (2, 0, 1):
        blocks[index].__exit__(None, None, None)
        seen.append(backend._forced[0])
    assert seen == ["torch", "torch", None]


def test_a_backend_can_be_forced_inside_a_compiled_function():
    def choices(x):
        with backend.backend("torch"):
            with backend.backend("reference"):
                inner = backend.backend_for(x)
            return x + 1, inner, backend.backend_for(x)

    assert torch.compile(choices, fullgraph=True, backend="eager")(torch.ones(1))[1:] == ("reference", "torch")


def test_a_kernel_that_fails_raises(kernels, device, monkeypatch):
    def fail(*arguments, **keywords):
        raise RuntimeError("the compiler failed")

    monkeypatch.setattr("tridet_kernels.runtime.launch.Kernel.launch", fail)
    with pytest.raises(RuntimeError, match="the compiler failed"):
        ops.box_iou(*torch.ones(2, 1, 4, device=device))
