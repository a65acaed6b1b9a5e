"""What a run asks of the device that it is on, with stand-ins for GPUs that differ."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests.support import stock, toy
from tridet import Batch, models
from tridet.runtime.devices import compute_dtype
from tridet.runtime.distributed import joined
from tridet.training import Diverged, train


@pytest.fixture
def two_gpus(monkeypatch):
    """Only the first has bfloat16."""
    current = [0]

    @contextlib.contextmanager
    def selected(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", selected)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: current[-1] == 0)


@pytest.mark.usefixtures("two_gpus")
def test_precision_follows_the_models_gpu():
    assert [compute_dtype("auto", torch.device("cuda", index)) for index in (0, 1)] == [torch.bfloat16, torch.float16]


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_torchrun_takes_a_backend_that_the_platform_has(has_nccl, backend, monkeypatch):
    chosen = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", lambda name, timeout: chosen.append(name))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    with joined(torch.device("cuda", 0)):
        assert chosen == [backend]


@pytest.mark.parametrize(("best", "advice"), [(torch.float16, "fp32"), (torch.bfloat16, "bf16 or fp32")])
def test_a_diverged_run_is_advised_a_precision_that_its_gpu_has(best, advice, settings, monkeypatch):
    monkeypatch.setattr("tridet.training.run.log.compute_dtype", lambda precision, device: best)
    monkeypatch.setattr("tridet.training.TrainStep.__call__", lambda step, batch: {"loss": torch.tensor(torch.nan)})
    with pytest.raises(Diverged, match=f"--precision {advice}$"):
        train(**settings | {"precision": "fp16", "steps": 1})


def test_batch_norm_on_one_value_says_what_to_change():
    with pytest.raises(ValueError, match=r"two images or more.*frozen_norm"):
        toy.model(classes=stock.CLASSES)(Batch.from_lists([torch.rand(3, 32, 32)]))


@pytest.mark.slow
def test_so_does_a_timm_backbone_that_pools_its_maps():
    pytest.importorskip("timm")
    model = models.build("fcos_tiny", stock.CLASSES, backbone="timm/resnest14d")
    with pytest.raises(ValueError, match=r"timm/resnest14d .* two images or more"):
        model(Batch.from_lists([torch.rand(3, 64, 64)]))
