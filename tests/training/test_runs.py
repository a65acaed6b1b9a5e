"""A run can stop at any moment, and neither a model nor a user's file is lost."""

import json
import multiprocessing
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tridet
from tests.support import toy
from tests.support.datasets import coco, each, voc, write
from tests.support.processes import ENVIRONMENT
from tridet.data import make_shapes
from tridet.models.weights.checkpoint import Checkpoint
from tridet.training import Diverged, TrainStep, train
from tridet.training.run import run_data
from tridet.training.run.folder import PENDING

DIVERGING = {"steps": 30, "optimizer": "sgd", "lr": 1e6, "clip_norm": 0, "checkpoint_every": 1}
RUN_FILES = {"model.safetensors", "run.json", "log.jsonl", "curves.png"}
OLD_FINGERPRINT = "ffa29c198c533010883483cccc1b444afd1511b4b9751dfa779ea02a4c470615"  # as version 0.1.0 computed it


def assert_same_weights(first, second):
    torch.testing.assert_close(Checkpoint.read(first).weights, Checkpoint.read(second).weights, rtol=0, atol=0)


def log_of(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def fine_tuning(settings, source):
    return settings | {"init": str(source), "backbone": "imagenet"}


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def during_step(monkeypatch):
    """Call a function once, in the middle of that step from now."""

    def arrange(number, action):
        countdown = iter(range(number - 1, -(10**6), -1))
        update = TrainStep.__call__

        def disturbed(step, batch):
            if next(countdown) == 0:
                action()
            return update(step, batch)

        monkeypatch.setattr(TrainStep, "__call__", disturbed)

    return arrange


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(settings, tmp_path):
    settings |= {"device": "cpu", "steps": 20, "checkpoint_every": 2, "log_every": 1}
    script = f"import tests.support.toy, torch, tridet; torch.set_num_threads({torch.get_num_threads()})\n"
    command = [sys.executable, "-c", f"{script}tridet.train(**{settings})"]
    out = Path(settings["out"])
    with subprocess.Popen(command, env=ENVIRONMENT) as process:
        while not ((out / "model.safetensors").exists() and (out / ".model.safetensors.partial").exists()):
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()  # while it writes a checkpoint
    assert Checkpoint.read(out).run["step"] < 20
    train(**settings, resume=True)
    train(**settings | {"out": tmp_path / "whole"})
    assert_same_weights(out, tmp_path / "whole")
    assert [line["step"] for line in log_of(out)] == list(range(1, 21))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "average": 0.9, "accumulate": 2, "train_sizes": (40, 48)},
        {**toy.settings("faster_rcnn_tiny"), "recipe": "alternating", "steps": 2},
    ],
    ids=["sgd", "alternating"],
)
def test_a_paused_run_resumes_bit_for_bit(settings, options, tmp_path):
    settings |= {"device": "cpu", **options}
    train(**settings | {"stop_after": 3})
    resumed = train(**{"out": settings["out"], "device": "cpu"}, resume=True)
    assert resumed.step == resumed.steps
    assert_same_weights(resumed.checkpoint, train(**settings | {"out": tmp_path / "whole"}).checkpoint)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_an_interrupted_run_saves_first(number, raised, settings, during_step, tmp_path):
    settings |= {"device": "cpu"}
    handler = signal.getsignal(number)
    during_step(3, lambda: signal.raise_signal(number))
    with pytest.raises(raised):
        train(**settings)
    assert Checkpoint.read(settings["out"]).run["step"] == 3
    assert signal.getsignal(number) is handler
    resumed = train(**settings, resume=True)
    assert_same_weights(resumed.checkpoint, train(**settings | {"out": tmp_path / "whole"}).checkpoint)


def test_a_resumed_run_goes_on_with_its_loss_scale(settings, tmp_path):
    settings |= {"device": "cpu", "precision": "fp16", "steps": 3}
    train(**settings | {"stop_after": 2})
    train(**settings, resume=True)
    train(**settings | {"out": tmp_path / "whole"})
    resumed, whole = (Checkpoint.read(out).run["loss_scaler"] for out in (settings["out"], tmp_path / "whole"))
    assert resumed == whole
    assert whole["scale"] > 0


def test_a_run_that_died_before_its_first_checkpoint_restarts_with_its_own_settings(settings, during_step):
    during_step(2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])  # the second does not wait
    with pytest.raises(KeyboardInterrupt):
        train(**settings | toy.settings("faster_rcnn_tiny"))
    assert "model.safetensors" not in contents(settings["out"])
    restarted = train(**{"out": settings["out"], "data": settings["data"]}, resume=True)
    assert (restarted.model.config.name, restarted.model.config.backbone) == ("faster_rcnn_tiny", "toy")
    assert restarted.steps == 6


def test_a_run_is_never_overwritten_or_changed_unasked(settings, tmp_path):
    train(**settings | {"stop_after": 1})
    before = contents(settings["out"])
    with pytest.raises(FileExistsError, match="--resume"):
        train(**settings)
    with pytest.raises(ValueError, match=r"lr was \S+ and is now 0\.5"):
        train(**settings | {"lr": 0.5}, resume=True)
    with pytest.raises(ValueError, match="other data"):
        train(**settings | {"data": str(make_shapes(tmp_path / "other", train=4, val=1))}, resume=True)
    with pytest.raises(ValueError, match="no data set"):
        train(**settings | {"data": "absent"}, overwrite=True)
    assert contents(settings["out"]) == before


def test_the_old_model_stays_until_the_run_that_overwrites_it_ends(settings, during_step):
    out = Path(settings["out"])
    train(**settings)
    before = contents(out)
    with pytest.raises(Diverged):
        train(**fine_tuning(settings, out) | DIVERGING, overwrite=True)
    assert contents(out) == before
    assert (out / PENDING / "model.safetensors").exists()

    during_step(2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(**fine_tuning(settings, out) | {"steps": 4}, overwrite=True)
    assert contents(out) == before

    paused = train(**{"out": out, "stop_after": 3}, resume=True)
    assert (contents(out), Checkpoint.read(paused.checkpoint).run["step"]) == (before, 3)

    result = train(**{"out": out}, resume=True)
    assert {file.name for file in out.iterdir()} == before.keys()
    assert result.checkpoint == out / "model.safetensors"
    assert Checkpoint.read(out).run["step"] == log_of(out)[-1]["step"] == 4
    assert json.loads((out / "run.json").read_bytes())["init"] == str(out)


@pytest.mark.parametrize("how", [{}, {"resume": True}, {"overwrite": True}], ids=str)
@pytest.mark.parametrize("name", sorted(RUN_FILES | {"precision_recall.png", "confusion_matrix.png"}))
def test_a_users_own_file_is_never_replaced(name, how, settings):
    out = write(Path(settings["out"]), {name: {"step": 1, "mine": True}})
    if name == "model.safetensors":
        save_file({"weight": torch.ones(1)}, out / name)
    before = contents(out)
    with pytest.raises(FileExistsError, match=f"{name} is not from a tridet run"):
        train(**settings, **how)
    assert contents(out) == before


def test_the_folder_is_locked_before_the_data_is_read(settings, monkeypatch):
    read = run_data.load_dataset

    def read_while_another_run_starts(*arguments, **options):
        monkeypatch.setattr(run_data, "load_dataset", read)
        with pytest.raises(FileExistsError, match="another process is training"):
            train(**settings, overwrite=True)
        return read(*arguments, **options)

    monkeypatch.setattr(run_data, "load_dataset", read_while_another_run_starts)
    assert train(**settings).step == 6
    assert run_data.load_dataset is read


def test_decoding_starts_no_process_that_could_run_the_users_script_again(settings, monkeypatch):
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda process: pytest.fail("it started one"))
    assert train(**settings | {"workers": 8}).step == 6


def test_a_diverged_run_keeps_its_last_good_checkpoint(settings):
    with pytest.raises(Diverged, match=r"keeps step \d"):
        train(**settings | DIVERGING)
    assert all(value.isfinite().all() for value in tridet.load(settings["out"]).state_dict().values())


@pytest.mark.parametrize("name", toy.OPTIONS)
def test_fine_tuning_keeps_the_classes_that_it_knows(name, settings, tmp_path):
    settings |= toy.settings(name) | {"steps": 1}
    first = train(**settings)
    content = coco() | {"categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "Circle"}]}
    data = write(tmp_path / "other", each("abc", "{}.jpg") | {"labels.json": content})
    second = train(**fine_tuning(settings, first.checkpoint) | {"data": str(data), "out": tmp_path / "tuned", "lr": 0})
    assert second.model.class_names == ("cat", "Circle")
    old, new = (run.model.state_dict()[run.model.class_keys[0]] for run in (first, second))
    assert torch.equal(new[-1], old[-3])
    assert torch.equal(new[0], old[0]) == (name == "faster_rcnn_tiny")  # the background's row, or the new class's


def test_fine_tuning_holds_out_what_the_first_run_did(settings, tmp_path):
    settings |= {"data": str(make_shapes(tmp_path / "data", train=20, val=0, size=(48, 64))), "steps": 1}
    runs = [
        train(**settings),
        train(**fine_tuning(settings, settings["out"]) | {"seed": 1, "out": tmp_path / "tuned"}),
        train(**settings | {"seed": 1, "out": tmp_path / "fresh"}),
    ]
    first, tuned, fresh = (Checkpoint.read(run.checkpoint).run for run in runs)
    assert (tuned["held_out"], tuned["train"]) == (first["held_out"], first["train"])
    assert fresh["held_out"] != first["held_out"]


def test_fine_tuning_keeps_the_splits_that_the_first_run_chose(settings, tmp_path):
    files = each("abc", "JPEGImages/{}.jpg") | each("abc", "Annotations/{}.xml", voc)
    data = write(tmp_path / "data", files | {"train.txt": "a", "val.txt": "b", "test.txt": "c"})
    settings |= {"data": str(data), "steps": 1}
    first = train(**settings | {"train_split": ("train", "val"), "val_split": "test"})
    tuned = train(**fine_tuning(settings, first.checkpoint) | {"out": tmp_path / "tuned"})
    named = train(**fine_tuning(settings, first.checkpoint) | {"out": tmp_path / "named", "val_split": "val"})
    records = [Checkpoint.read(run.checkpoint).run for run in (first, tuned, named)]
    assert [record["settings"]["val_split"] for record in records] == ["test", "test", "val"]
    assert [record["train"]["images"] for record in records] == [2, 2, 1]


def test_a_run_of_version_0_1_0_resumes_by_the_recipe_that_it_began_with(settings, tmp_path, monkeypatch):
    old = {"scale_jitter": 0.0, "color_jitter": 0.0, "backbone_lr_factor": 1.0, "keep": "last"}
    settings |= toy.settings(frozen_norm=True) | {"optimizer": "adamw", "device": "cpu", "steps": None, **old}
    with monkeypatch.context() as earlier:
        earlier.setattr("tridet.training.config.DEFAULT_EPOCHS", 1)
        earlier.setattr("tridet.training.config.DEFAULT_STEPS", 1)
        whole = train(**settings | {"out": tmp_path / "whole"})
        path = train(**settings | {"stop_after": 2}).checkpoint
    saved = Checkpoint.read(path, with_state=True)
    run = {key: value for key, value in saved.run.items() if key not in ("ended", "scored", "selection", "transforms")}
    run["settings"] = {name: value for name, value in run["settings"].items() if name not in (*old, "patience")}
    replace(saved, run=run).write(path)
    assert_same_weights(train(**{"out": settings["out"], "device": "cpu"}, resume=True).checkpoint, whole.checkpoint)


def test_a_run_of_version_0_1_0_that_trained_on_copies_is_refused_with_the_way_on(settings, tmp_path):
    """That version trained on a repeated box, and on a copy of a validation image."""
    labels = coco("ab")
    labels["annotations"].append(labels["annotations"][0] | {"id": 9})
    data = write(tmp_path / "data", {"train/l.json": labels, "val/l.json": coco("c")} | each("ab", "train/{}.jpg"))
    shutil.copy(data / "train/b.jpg", data / "val/c.jpg")
    path = train(**settings | {"data": str(data), "stop_after": 1}).checkpoint
    saved = Checkpoint.read(path, with_state=True)
    assert (saved.run["train"]["images"], saved.run["train"]["boxes"]) == (1, 2)
    replace(saved, run=saved.run | {"train": {"images": 2, "boxes": 4, "fingerprint": OLD_FINGERPRINT}}).write(path)
    with pytest.raises(ValueError, match=r"other data: .* not 2 images with 4 boxes.* --init"):
        train(out=settings["out"], resume=True)
    assert train(**fine_tuning(settings, path) | {"data": str(data), "out": tmp_path / "on"}).step == 6


@pytest.mark.parametrize("writer", ["another library", "tridet.save", "tridet.save, of another run"])
def test_a_users_model_in_a_runs_folder_is_never_replaced(writer, settings, tmp_path):
    path = train(**settings | {"steps": 1}).checkpoint
    if writer == "another library":
        save_file({"weight": torch.ones(1)}, path)
    elif writer == "tridet.save":
        tridet.save(toy.model(), path)
    else:
        tridet.save(train(**settings | {"steps": 2, "out": tmp_path / "other"}).model, path)
    before = contents(path.parent)
    with pytest.raises(FileExistsError, match="is not from a tridet run"):
        train(**settings, overwrite=True)
    assert contents(path.parent) == before


@pytest.mark.parametrize("how", ["resume", "overwrite"])
@pytest.mark.parametrize("name", ["curves.png", "confusion_matrix.png"])
def test_a_picture_that_has_become_the_users_is_kept(name, how, settings, monkeypatch, capsys):
    pytest.importorskip("pycocotools")
    plots = {"confusion_matrix.png": lambda scores, path: path.write_text("drawn")}
    monkeypatch.setattr("tridet.training.run.folder._SCORE_PLOTS", plots)
    settings |= {"steps": 1, "eval_every": 1}
    picture = train(**settings).checkpoint.with_name(name)
    picture.write_text("mine")
    train(**settings, **{how: True})
    assert picture.read_text() == "mine"
    assert capsys.readouterr().err.count(f"{name} is not as") == 1


@pytest.mark.parametrize("name", [PENDING, "model.safetensors", "run.json", "log.jsonl", "curves.png"])
def test_a_kill_while_the_pending_run_moves_loses_nothing(name, settings, monkeypatch):
    out = train(**settings | {"steps": 1}).checkpoint.parent
    before = contents(out)

    def dying(move):
        def moved(source, target):
            if name == source.name and (name == PENDING or target == out / name):
                raise SystemExit
            return move(source, target)

        return moved

    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", dying(Path.replace))
        killed.setattr(Path, "rename", dying(Path.rename))
        with pytest.raises(SystemExit):
            train(**settings | {"steps": 3, "log_every": 1}, overwrite=True)
    assert train(out=out, resume=True).step == 3
    assert [line["step"] for line in log_of(out)] == [1, 2, 3]
    assert {file.name for file in out.iterdir()} == before.keys()
