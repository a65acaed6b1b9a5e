"""The commands, as a new user meets them."""

import json
import subprocess
import sys

import pytest
from PIL import Image

import tridet
from tests.support.datasets import coco, each, write
from tests.support.processes import ENVIRONMENT
from tridet.cli import main


def run(capsys, *words):
    capsys.readouterr()
    status = main(list(map(str, words)))
    return status, *capsys.readouterr()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    pytest.importorskip("pycocotools")
    out = tmp_path_factory.mktemp("demo")
    assert main(["demo", "--out", str(out)]) == 0
    return out


def test_the_demo_learns_and_the_other_commands_agree(demo, capsys, tmp_path):
    assert {"model.safetensors", "log.jsonl", "curves.png", "precision_recall.png"} <= {f.name for f in demo.iterdir()}
    scores = json.loads(run(capsys, "eval", "--data", demo / "shapes", "--checkpoint", demo, "--json")[1])
    assert scores["AP50"] > 0.9
    assert run(capsys, "predict", "--checkpoint", demo, "--out", tmp_path, demo / "shapes" / "val")[0] == 0
    assert len(list((tmp_path / "drawn").iterdir())) == 48
    again = run(capsys, "eval", "--data", demo / "shapes", "--detections", tmp_path / "detections.json", "--json")
    assert json.loads(again[1])["AP"] == pytest.approx(scores["AP"], abs=1e-3)

    file = next((demo / "shapes" / "val").iterdir())
    with Image.open(file) as image:
        image.resize((3 * image.width, 3 * image.height)).save(tmp_path / "large.png")
    small, large = tridet.detect(tridet.load(demo), [file, tmp_path / "large.png"], min_score=0.5)
    assert (large["boxes"] - 3 * small["boxes"][0]).abs().amax(1).min() < 6


def test_eval_scores_the_images_that_a_run_held_out(tmp_path, capsys):
    pytest.importorskip("pycocotools")
    content = coco() | {"categories": [{"id": 1, "name": "[bold]猫\x1b[0m"}, {"id": 2, "name": "$\\frac$"}]}
    data = write(tmp_path / "data", each("abc", "{}.jpg") | {"labels.json": content})
    config = write(tmp_path, {"run.yaml": "backbone: random\nmin-size: 40\nmax_size: 80\nsteps: 9\n"}) / "run.yaml"
    status, out, notes = run(
        capsys, "train", "--data", data, "--config", config, "--steps", 2, "--out", tmp_path / "run"
    )
    assert status == 0
    assert "1 images are held out" in notes
    assert "[bold]猫\\x1b[0m" in out
    scores = json.loads(run(capsys, "eval", "--data", data, "--checkpoint", tmp_path / "run", "--json")[1])
    assert (scores["split"], scores["images"]) == ("held-out", 1)


@pytest.mark.parametrize("options", [[], ["--preset", "paper", "--single-level", 16], ["--model", "faster_rcnn_vgg16"]])
def test_analyze_needs_no_images(options, tmp_path, capsys):
    data = write(tmp_path, {"labels.json": coco()})
    found = json.loads(run(capsys, "analyze", "--data", data, "--json", *options)[1])
    assert (found["images"], found["boxes"], found["best_possible_recall"]) == (3, 4, 1)
    assert "Best possible recall" in run(capsys, "analyze", "--data", data, *options)[1]


def test_check():
    pytest.importorskip("triton")
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "TRITON_INTERPRET"}
    out = subprocess.check_output([sys.executable, "-m", "tridet", "check", "fcos_assign"], env=environment, text=True)
    assert "ok     fcos_assign" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "give --data"),
        (["train", "--data", "absent"], "no data set at"),
        (["train", "--data", ".", "--model", "yolo"], "model must be one of"),
        (["train", "--data", ".", "--epochs", "many"], "epochs must be a whole number"),
        (["predict", "--checkpoint", "absent", "--out", "x", "y.jpg"], "no checkpoint"),
        (["tune", "--device", "cpu"], "needs a GPU"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = run(capsys, *words)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error
    assert not list(tmp_path.iterdir())


def test_the_ops_work_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, tridet\n"
        "assert tridet.ops.box_iou(torch.tensor([[0., 0, 2, 2]]), torch.tensor([[0., 0, 2, 1]])) == 0.5\n"
        "assert not any(name.startswith('tridet_kernels') for name in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, check=True)
