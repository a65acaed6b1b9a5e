"""The model that a run keeps, when it stops early, and what its callback and its transforms see."""

import dataclasses
import functools
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from torchvision.transforms import v2

import tridet
from tests.support import toy
from tridet.models.weights.checkpoint import Checkpoint
from tridet.training import train
from tridet.training.run import validation
from tridet.training.run.pipelines import describe_pipeline

EPOCH = 6
APS = [0.1, 0.4, 0.3, 0.4, 0.2]


@pytest.fixture
def scripted(settings, monkeypatch):
    """Settings for a run of five epochs, and each epoch's weights. The epochs score `APS`, with thresholds 0.01 up."""
    pytest.importorskip("pycocotools")
    monkeypatch.setattr("tridet.training.run.folder.RunFolder.draw", lambda *_: None)  # which takes longer than the run
    evaluate_model = validation.evaluate_model
    weights = []

    def evaluate(model, *arguments, **options):
        own = {name: value.clone() for name, value in model.state_dict().items()}
        known = [all(torch.equal(own[name], value) for name, value in earlier.items()) for earlier in weights]
        if not any(known):
            weights.append(own)
        epoch = [*known, True].index(True)
        real = evaluate_model(model, *arguments, **options)
        figures = real.scores.figures | {"AP": APS[epoch]}
        scores = dataclasses.replace(real.scores, figures=figures, threshold=(1 + epoch) / 100)
        return dataclasses.replace(real, scores=scores)

    monkeypatch.setattr(validation, "evaluate_model", evaluate)
    return settings | {"steps": EPOCH * len(APS), "eval_every": 1, "device": "cpu"}, weights


def assert_kept(result, weights, epoch):
    for model in (result.model, tridet.load(result.checkpoint.parent)):
        torch.testing.assert_close(model.state_dict(), weights[epoch - 1], rtol=0, atol=0, check_stride=False)
        assert model.threshold == epoch / 100


def scores_in_log(settings):
    lines = map(json.loads, Path(settings["out"], "log.jsonl").read_text().splitlines())
    return [line["AP"] for line in lines if "AP" in line]


def change_validation_boxes(data, kept):
    path = Path(data, "annotations", "instances_val.json")
    labels = json.loads(path.read_text())
    path.write_text(json.dumps(labels | {"annotations": labels["annotations"][kept]}))


@pytest.mark.parametrize(("options", "epoch"), [({}, 4), ({"keep": "last"}, 5), ({"recipe": "paper"}, 5)], ids=str)
def test_the_best_model_is_kept(options, epoch, scripted):
    settings, weights = scripted
    result = train(**settings | options | {"lr": 1e-3})
    assert_kept(result, weights, epoch)
    assert result.evaluation.scores.ap == APS[epoch - 1]
    assert Checkpoint.read(result.checkpoint, with_state=True).state == {}


@pytest.mark.parametrize("average", [0.0, 0.9])
@pytest.mark.slow
def test_a_run_goes_on_from_its_latest_weights_while_it_keeps_earlier_ones(average, scripted, tmp_path):
    """Other weights than the whole run's would be a sixth epoch, which has no score."""
    settings, weights = scripted
    settings |= {"average": average}
    train(**settings | {"out": tmp_path / "whole"})
    for stop, epoch in ((3 * EPOCH, 2), (3 * EPOCH + 2, 2), (4 * EPOCH, 4), (None, 4), (None, 4)):
        assert_kept(result := train(**settings | {"stop_after": stop}, resume=True), weights, epoch)
    assert result.evaluation.scores.ap == 0.4
    assert scores_in_log(settings) == APS


def test_the_last_model_has_its_chance_after_evaluation_is_turned_off(scripted):
    settings, weights = scripted
    settings |= {"steps": 2 * EPOCH}
    train(**settings | {"stop_after": EPOCH})
    assert_kept(train(**settings | {"eval_every": 0}, resume=True), weights, 2)
    assert scores_in_log(settings) == APS[:2]


def test_the_kept_model_is_scored_again_on_changed_labels(scripted, tmp_path, monkeypatch):
    settings, weights = scripted
    settings |= {"data": str(shutil.copytree(settings["data"], tmp_path / "data")), "steps": 3 * EPOCH}
    train(**settings | {"stop_after": 2 * EPOCH + 1})
    change_validation_boxes(settings["data"], slice(1, None))
    monkeypatch.setitem(globals(), "APS", [0.05, 0.2, 0.3])
    assert_kept(train(**settings, resume=True), weights, 3)


def test_without_validation_boxes_the_last_model_is_kept(settings, tmp_path, capsys):
    pytest.importorskip("pycocotools")
    settings |= {"data": str(shutil.copytree(settings["data"], tmp_path / "data")), "steps": 7, "eval_every": 1}
    change_validation_boxes(settings["data"], slice(0))
    with pytest.raises(ValueError, match=r"patience needs an AP, and the val split .* has no box"):
        train(**settings | {"patience": 1})
    assert Checkpoint.read(train(**settings).checkpoint).run["selection"]["step"] == 7
    assert "has no box" in capsys.readouterr().err


def test_early_stopping_ends_the_run(scripted, capsys):
    settings, weights = scripted
    for _ in range(2):
        result = train(**settings | {"patience": 1}, resume=True)
        assert result.step == result.steps == 3 * EPOCH
        assert_kept(result, weights, 2)
        assert scores_in_log(settings) == APS[:3]
    assert capsys.readouterr().err.count("this run has stopped early") == 1
    with pytest.raises(ValueError, match="patience needs evaluations"):
        train(**settings | {"patience": 1, "eval_every": 0}, overwrite=True)


def test_a_run_that_died_in_its_last_evaluation_still_chooses(scripted):
    settings, weights = scripted

    def die(line):
        if line.get("AP") == APS[-1]:
            raise MemoryError

    with pytest.raises(MemoryError):
        train(**settings, callback=die)
    assert_kept(train(**settings, resume=True), weights, 4)
    assert scores_in_log(settings) == APS


def test_the_callback_gets_each_line_of_the_log(scripted):
    settings, _ = scripted
    lines = []
    for stop in (EPOCH, None):
        train(**settings | {"steps": 8, "log_every": 4, "stop_after": stop}, callback=lines.append, resume=True)
    assert [(line["step"], "AP" in line) for line in lines] == [(4, 0), (6, 0), (6, 1), (8, 0), (8, 1)]
    assert lines == list(map(json.loads, Path(settings["out"], "log.jsonl").read_text().splitlines()))


def test_a_run_with_transforms_resumes_with_the_same_ones_only(settings, tmp_path):
    def pipeline(p=0.5):
        return v2.Compose([v2.RandomPhotometricDistort(), v2.RandomVerticalFlip(p), lambda *sample: sample])

    settings |= toy.settings("faster_rcnn_tiny") | {"device": "cpu", "steps": 4}
    train(**settings | {"stop_after": 2}, transforms=pipeline())
    for other in (None, pipeline(0.9)):
        with pytest.raises(ValueError, match="other transforms"):
            train(**settings, resume=True, transforms=other)
    resumed = train(**settings | {"workers": 1}, resume=True, transforms=pipeline())
    whole, other = (train(**settings | {"out": tmp_path / str(p)}, transforms=pipeline(p)) for p in (0.5, 0.0))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(*(next(run.model.parameters()) for run in (whole, other)))
    with pytest.raises(ValueError, match="put scale_jitter in the pipeline"):
        train(**settings | {"scale_jitter": 0.2}, transforms=pipeline())


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_every_parameter_of_a_pipeline_counts_from_the_runs_start(has_checkpoint, settings):
    def pipeline(p):
        return v2.Compose([v2.RandomApply([v2.RandomInvert()], p)])

    path = train(**settings | {"steps": 2, "stop_after": 1}, transforms=pipeline(0.1)).checkpoint
    if not has_checkpoint:
        path.unlink()
    for other in (None, pipeline(0.9)):
        with pytest.raises(ValueError, match="other transforms"):
            train(out=settings["out"], resume=True, transforms=other)
    assert train(out=settings["out"], resume=True, transforms=pipeline(0.1)).step == 2


def test_pipelines_are_told_apart_by_parameters_and_not_by_state():
    class Gamma:
        def __init__(self, power):
            self.power = power
            self.calls = random.random()

        def __call__(self, image, target):
            return image**self.power, target

    makers = [
        Gamma,
        lambda value: Gamma(value).__call__,
        lambda value: functools.partial(pow, exp=value),
        lambda value: v2.Lambda(lambda image: image * value),
        lambda value: v2.RandomChoice([v2.Identity(), v2.RandomInvert()], [value, 1]),
    ]
    for make in makers:
        assert describe_pipeline(make(0.5)) == describe_pipeline(make(0.5)) != describe_pipeline(make(0.6))


def test_a_tie_is_no_gain(scripted, monkeypatch):
    settings, weights = scripted
    monkeypatch.setitem(globals(), "APS", [0.4] * 5)
    result = train(**settings | {"patience": 2})
    assert result.step == 3 * EPOCH
    assert_kept(result, weights, 3)


def test_patience_counts_epochs_however_long_the_run_is(scripted):
    settings, _ = scripted
    assert train(**settings | {"patience": 3, "eval_every": None, "steps": 1200}).step == 5 * EPOCH


@pytest.mark.parametrize(("aps", "kept"), [([0.879, 0.831, 0.85], 1), ([0.5, 0.6, 0.4], 2)])
def test_the_starting_model_is_kept_while_it_is_the_best(aps, kept, scripted, monkeypatch, capsys):
    settings, weights = scripted
    monkeypatch.setitem(globals(), "APS", aps)
    train(**settings | {"steps": EPOCH})
    settings |= {"init": settings["out"], "backbone": "imagenet", "steps": 2 * EPOCH}
    train(**settings | {"stop_after": 1}, overwrite=True)
    assert_kept(train(**settings, resume=True), weights, kept)
    assert scores_in_log(settings) == aps
    assert f"The starting model scores AP {aps[0]:.3f}" in capsys.readouterr().err
