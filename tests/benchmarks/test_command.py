"""`pytest --benchmark-only` times tridet beside its peers, and nothing else does."""

import json

import pytest
import torch

from bench import ROOT
from bench.plugin import benchmark_rows

DEVICES = [torch.device("cpu"), torch.device("cuda")]


@pytest.fixture
def run_pytest(monkeypatch):
    """Runs pytest in this process, which has already paid for importing torch."""
    monkeypatch.chdir(ROOT)
    return lambda *arguments: pytest.main([*arguments, "-p", "no:cacheprovider", "-p", "no:unraisableexception"])


def test_the_command_times_tridet_beside_torchvision_and_skips_nothing(run_pytest, tmp_path, capsys, device):
    saved = tmp_path / "timings.json"
    chosen = "nms and 10000 and not batched"
    assert run_pytest("--benchmark-only", "-k", chosen, "--benchmark-max-time=0.01", f"--benchmark-json={saved}") == 0
    output = capsys.readouterr().out
    assert "nms: tridet" in output
    assert "skipped" not in output
    results = json.loads(saved.read_text())
    assert results["machine_info"]["device"]
    assert torch.__version__.startswith(results["machine_info"]["torch"])
    assert [row["name"] for row in results["benchmarks"]] == ["nms: tridet", "nms: torchvision"]
    for row in results["benchmarks"]:
        assert row["group"] == "nms, count 10000, groups 1, crowded"
        assert row["stats"]["rounds"] >= 3
        assert row["stats"]["median"] > 0
        assert (row["extra_info"]["peak_bytes"] is not None) == (device.type == "cuda")


@pytest.mark.parametrize(
    "arguments",
    [["--benchmark-only", "tests"], ["--benchmark-only", "tests/test_imports.py"], ["bench/test_benchmarks.py"]],
    ids=" ".join,
)
def test_a_run_that_times_nothing_is_no_success(arguments, run_pytest):
    assert run_pytest(*arguments) == pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_the_default_has_a_loss_roi_pooling_nms_and_training_beside_torchvision(device):
    rows = benchmark_rows(device, every_case=False).values()
    compared = {case.name for case, contender in rows if contender == "torchvision"}
    assert compared >= {"fcos_loss", "MultiScaleRoIAlign", "nms", "fcos training", "faster_rcnn training"}
    assert compared == {case.name for case, contender in rows if contender in ("tridet", "accelerated")}


def test_every_case_includes_the_settings_that_users_train_in():
    rows = benchmark_rows(torch.device("cuda"), every_case=True)
    step = "fcos training, images 2, size 800x1344"
    assert set(rows) >= {
        f"{step}, float32: accelerated",
        f"{step}, float16: accelerated",
        f"{step}, bfloat16, changing sizes 8: accelerated",
        f"{step}, bfloat16: accelerated and compiled",
        "mask_rcnn inference, images 2, size 800x1344, bfloat16, masks 100: accelerated",
    }
