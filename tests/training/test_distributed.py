import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support.processes import ENVIRONMENT, as_flags
from tridet.cli import main
from tridet.diagnostics.agreement import assert_agree
from tridet.models.weights.checkpoint import Checkpoint

pytestmark = pytest.mark.slow
ONE_RANK = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_RANKS = [*ONE_RANK, "--nproc-per-node=2"]


@pytest.mark.gpu
def test_one_rank_trains_through_nccl_as_it_does_alone():
    subprocess.run([*ONE_RANK, "-m", "tests.support.one_rank"], env=ENVIRONMENT, check=True, timeout=300)


def test_a_rank_without_a_gpu_of_its_own_is_told_why(monkeypatch, capsys):
    pytest.importorskip("pydantic")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert main(["train", "--data", ".", "--device", "cuda"]) == 1
    assert "lower --nproc-per-node" in capsys.readouterr().err


def test_two_ranks_one_without_boxes_give_one_processs_gradients(tmp_path):
    subprocess.run([*TWO_RANKS, "-m", "tests.support.two_ranks", tmp_path], env=ENVIRONMENT, check=True, timeout=300)
    for name, (joint, shared) in torch.load(tmp_path / "steps.pt").items():
        assert joint.abs().max() > 0
        assert_agree(shared, joint, 1e-5, name=name)


def test_dense_loss_on_two_ranks_gives_the_joint_batchs_losses_and_gradients(tmp_path):
    on_the_cpu = ENVIRONMENT | {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [*TWO_RANKS, "-m", "tests.support.two_ranks_dense", tmp_path], env=on_the_cpu, check=True, timeout=300
    )
    for name, (joint, shared) in torch.load(tmp_path / "losses.pt").items():
        assert joint[0].min() > 0
        for actual, expected in zip(shared, joint, strict=True):
            assert_agree(actual, expected, 1e-4, name=name)  # a sixth power multiplies float32's rounding


def test_a_terminated_run_and_sharded_evaluation_under_torchrun(settings):
    pytest.importorskip("pycocotools")
    pytest.importorskip("pydantic")
    out = Path(settings["out"])
    module = [*TWO_RANKS, "-m", "tridet"]
    settings |= {"model_options": "fcos.score_threshold=0", "device": "cpu", "steps": 400, "log_every": 1}
    with subprocess.Popen([*module, "train", *as_flags(settings)], env=ENVIRONMENT) as run:
        while not ((out / "log.jsonl").exists() and (out / "log.jsonl").stat().st_size):
            assert run.poll() is None
            time.sleep(0.05)
        run.terminate()
    assert 0 < Checkpoint.read(out).run["step"] < 400

    score = ["eval", *as_flags({"data": settings["data"], "checkpoint": out, "device": "cpu", "batch_size": 1})]
    subprocess.run([*module, *score, "--out", out / "sharded"], env=ENVIRONMENT, check=True, timeout=300)
    assert main([*score, "--out", str(out / "alone")]) == 0
    sharded, alone = (json.loads((out / name / "detections_val.json").read_bytes()) for name in ("sharded", "alone"))
    assert len(alone) > 5 * 10
    assert [row["image_id"] for row in sharded] == [row["image_id"] for row in alone]
    assert [row["score"] for row in sharded] == pytest.approx([row["score"] for row in alone], abs=1e-5)
