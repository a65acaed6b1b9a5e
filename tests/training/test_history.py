"""What a checkpoint knows about its images and labels, through `load`, `save` and chains of `init`."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

import tridet
from tests.support.datasets import coco_of, write
from tridet.cli import main
from tridet.data import load_dataset
from tridet.data.identity import content_keys
from tridet.models.weights.checkpoint import Checkpoint
from tridet.training import train

BOX = [10, 5, 20, 20]


def photos(folder, numbers, classes=lambda number: 1):
    """The photo of a number has the same bytes wherever it is, under a name that depends on its place."""
    boxes = [[{"bbox": BOX, "category_id": classes(number)}] for number in numbers]
    write(folder, {"labels.json": coco_of(boxes)})
    for place, number in enumerate(numbers, 1):
        (write(folder, {f"photo {number}.jpg": None}) / f"photo {number}.jpg").rename(folder / f"{place}.jpg")
    return folder


def keys(split):
    return set(content_keys(split.files).tolist())


@pytest.fixture
def run(settings, tmp_path):
    def trained(name, data, init=None, **options):
        start = {} if init is None else {"init": tmp_path / init, "backbone": "imagenet"}
        train(**settings | {"data": data, "out": tmp_path / name, "steps": 1} | start | options)
        return Checkpoint.read(tmp_path / name)

    return trained


@pytest.fixture
def score(tmp_path, capsys, monkeypatch):
    pytest.importorskip("pycocotools")
    monkeypatch.setattr("tridet.cli.eval_outputs.EvalOutputs.save_beside", lambda *_: None)

    def scored(checkpoint, data, *flags):
        capsys.readouterr()
        assert main(["eval", "--data", str(data), "--checkpoint", str(tmp_path / checkpoint), "--json", *flags]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"notes": printed.err}

    return scored


def as_released(folder):
    replace(Checkpoint.read(folder), trained_on=None).write(folder / "model.safetensors")


def test_load_and_save_keep_all_but_the_optimisers_state(run, score, tmp_path):
    data = photos(tmp_path / "data", range(20))
    before = run("first", data, steps=2, stop_after=1)
    model = tridet.load(tmp_path / "first")
    model.threshold = 0.3
    tridet.save(model, tmp_path / "first" / "model.safetensors")
    after = Checkpoint.read(tmp_path / "first", with_state=True)
    assert (after.category_ids, after.threshold, after.state) == ([1, 2], 0.3, {})
    assert after.run.items() >= before.run.items()
    assert (len(after.trained_on), after.trained_on.tolist()) == (18, before.trained_on.tolist())
    assert score("first", data)["images"] == 2
    with pytest.raises(ValueError, match=r"without the optimiser's state.*--init"):
        train(out=tmp_path / "first", resume=True)


def test_the_model_that_train_returns_knows_what_its_checkpoint_does(settings):
    result = train(**settings | {"steps": 1})
    loaded = tridet.load(result.checkpoint)
    assert result.model.category_ids == loaded.category_ids == (1, 2, 3)
    assert json.loads(json.dumps(result.model.run)) == loaded.run
    assert result.model.trained_on.tolist() == loaded.trained_on.tolist()


@pytest.mark.parametrize("released", [False, True])
def test_no_image_that_an_ancestor_trained_on_is_scored_as_unseen(released, run, score, tmp_path, capsys):
    first = run("first", photos(tmp_path / "unsplit", range(20)))
    run("second", photos(tmp_path / "other", range(50, 54)), "first")
    if released:
        as_released(tmp_path / "first")
        as_released(tmp_path / "second")
    held = [int(name.removesuffix(".jpg")) - 1 for _, name, *_ in first.run["held_out"]]
    trained = [number for number in range(20) if number not in held]
    photos(tmp_path / "split" / "train", [*trained[5:], held[0]])
    photos(tmp_path / "split" / "val", [*trained[:5], held[1]])

    capsys.readouterr()
    child = run("child", tmp_path / "split", "first")
    assert "13 training and 1 validation" in (notes := capsys.readouterr().err)
    assert "5 of the 6 validation images are not scored" in notes
    assert child.trained_on.tolist() == first.trained_on.tolist()
    run("grandchild", tmp_path / "split", "second", steps=2, stop_after=1)
    assert "14 training and 1 validation" in capsys.readouterr().err
    assert train(out=tmp_path / "grandchild", resume=True).step == 2
    for name in ("first", "second", "child", "grandchild"):
        scores = score(name, tmp_path / "split")
        assert (scores["images"], scores["trained_images"]) == (1, 0)
    scores = score("second", tmp_path / "split", "--split", "train")
    assert (scores["images"], scores["trained_images"]) == (14, 13)


def test_a_released_checkpoint_whose_data_has_moved_changed_or_gone(run, score, tmp_path):
    run("first", photos(tmp_path / "data", range(10)))
    as_released(tmp_path / "first")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert len(run("moved run", moved, "first", seed=1).trained_on) == 9
    assert "would be scored as unseen" in score("first", photos(tmp_path / "other", range(50, 53)))["notes"]
    shutil.rmtree(moved)
    grown = run("grown", photos(tmp_path / "grown data", range(20)), "first", val_fraction=0.5)
    assert len(grown.run["held_out"]) == 1  # nothing tells the new images from those that it trained on


def test_a_released_checkpoint_that_began_as_torchvisions_is_scored_without_doubts(run, score, tmp_path):
    first = run("first", photos(tmp_path / "data", range(10)))
    first.run["settings"]["init"] = "fcos_resnet50_fpn"
    replace(first, trained_on=None).write(tmp_path / "first" / "model.safetensors")
    assert "training images" not in score("first", tmp_path / "data")["notes"]


def test_with_nothing_unseen_the_run_has_no_validation(run, tmp_path, capsys):
    photos(tmp_path / "split" / "train", range(4))
    photos(tmp_path / "split" / "val", [9])
    run("first", tmp_path / "split")
    child = run("child", photos(tmp_path / "data", range(4)), "first", eval_every=1)
    assert "no image can be held out" in capsys.readouterr().err
    assert (child.run["held_out"], child.run["step"]) == (None, 1)


def test_held_out_images_are_topped_up_from_new_ones(tmp_path):
    old = load_dataset(photos(tmp_path / "old", range(10))).train_val()
    trained_on = content_keys(old.train.files)
    dataset = load_dataset(photos(tmp_path / "new", range(400)))
    new = dataset.train_val(3, 0.2, old.held_out, trained_on)
    assert (len(new.val), len(new.train)) == (80, 320)
    assert keys(old.val) <= keys(new.val)
    assert keys(old.train) <= keys(new.train)
    resumed = dataset.train_val(3, 0.2, new.held_out, np.union1d(trained_on, content_keys(new.train.files)))
    assert resumed.train.fingerprint() == new.train.fingerprint()


@pytest.mark.parametrize("seed", range(5))
def test_no_chain_of_runs_validates_on_a_trained_image(seed, tmp_path):
    chance = random.Random(seed)
    held_out, trained_on = None, content_keys([])
    for generation in range(5):
        numbers = chance.sample(range(30), 12)
        folder = tmp_path / str(generation)
        if chance.random() < 0.5:
            photos(folder, numbers)
        else:
            photos(folder / "train", numbers[3:])
            photos(folder / "val", numbers[:3])
        splits = load_dataset(folder).train_val(generation, 0.3, held_out, trained_on)
        held_out, trained_on = splits.held_out, np.union1d(trained_on, content_keys(splits.train.files))
        assert not keys(splits.val) & set(trained_on.tolist())
        resumed = load_dataset(folder).train_val(generation, 0.3, held_out, trained_on)
        assert (keys(resumed.train), keys(resumed.val)) == (keys(splits.train), keys(splits.val))


def test_every_class_is_trained_on_or_is_named(tmp_path):
    dataset = load_dataset(photos(tmp_path / "rare", range(30), lambda number: 2 if number == 7 else 1))
    for seed in range(10):
        splits = dataset.train_val(seed, 0.5)
        assert (len(splits.val), set(splits.train.labels.tolist())) == (15, {0, 1})
    photos(tmp_path / "split" / "train", range(2))
    photos(tmp_path / "split" / "val", [5], lambda number: 2)
    assert load_dataset(tmp_path / "split").train_val().notes == ("no training image has a box of 'dog'",)


def test_a_record_of_100_000_images_takes_under_a_megabyte(tmp_path):
    trained_on = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 100_000)
    Checkpoint(tridet.models.configure("fcos_tiny", 1), {}, None, trained_on=trained_on).write(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 810_000
    assert np.array_equal(Checkpoint.read(tmp_path / "file").trained_on, trained_on)


def test_several_data_sets_are_trained_on_resumed_and_scored(run, score, tmp_path):
    for name, first in (("a", 0), ("b", 10)):
        photos(tmp_path / name / "train", range(first, first + 3))
        photos(tmp_path / name / "val", [first + 5])
    paused = run("both", [tmp_path / "a", str(tmp_path / "b")], steps=2, stop_after=1)
    assert paused.run["train"]["images"] == 6
    assert main(["train", "--out", str(tmp_path / "both"), "--resume"]) == 0
    assert score("both", tmp_path / "a", "--data", str(tmp_path / "b"))["images"] == 2
