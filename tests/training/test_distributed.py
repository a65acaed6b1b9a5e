import json
import subprocess
import sys

import pytest
import torch

from tests.support.compare import assert_near
from tests.support.processes import ENVIRONMENT, as_flags
from tridet.cli import main

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def test_two_ranks_one_without_boxes_give_one_processs_gradients(tmp_path):
    subprocess.run([*TORCHRUN, "-m", "tests.support.two_ranks", tmp_path], env=ENVIRONMENT, check=True, timeout=300)
    for name, (joint, shared) in torch.load(tmp_path / "steps.pt").items():
        assert joint.abs().max() > 0
        assert_near(shared, joint, 1e-6, name)


def test_training_and_sharded_evaluation_under_torchrun(settings):
    pytest.importorskip("pycocotools")
    out, module = settings["out"], [*TORCHRUN, "-m", "tridet"]
    train = ["train", *as_flags(settings), "--device", "cpu", "--model-options", "fcos.score_threshold=0"]
    subprocess.run([*module, *train], env=ENVIRONMENT, check=True, timeout=300)
    score = ["eval", *as_flags({"data": settings["data"], "checkpoint": out, "device": "cpu", "batch_size": 1})]
    subprocess.run([*module, *score, "--out", out / "sharded"], env=ENVIRONMENT, check=True, timeout=300)
    assert main([*score, "--out", str(out / "alone")]) == 0
    sharded, alone = (json.loads((out / name / "detections_val.json").read_bytes()) for name in ("sharded", "alone"))
    assert len(alone) == 5 * 100
    assert [row["image_id"] for row in sharded] == [row["image_id"] for row in alone]
    assert [row["score"] for row in sharded] == pytest.approx([row["score"] for row in alone], abs=1e-5)
