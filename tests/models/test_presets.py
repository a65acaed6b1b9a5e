"""The presets that train by the rules of FCOS's descendants."""

import json

import pytest
import torch
from torch import nn

import tridet
from bench.harness.cost import count
from tests.support import stock, toy
from tests.support.compare import assert_same_training, losses_and_gradients
from tests.support.datasets import coco_of, write
from tridet import Batch, models, ops
from tridet.cli import main
from tridet.core.structures import IGNORED
from tridet.data import make_shapes
from tridet.diagnostics.agreement import assert_agree
from tridet.evaluation import assigner_of
from tridet.models.config import config_from_dict
from tridet.training import train

PUBLISHED = {  # the rule, the bins, and the gains of the class, box and distribution losses
    "task_aligned": (ops.DenseConfig.yolo(full_reach=True), 16, (2, 7.5, 1.5)),
    "atss": (ops.DenseConfig.gfl(locations="cell", full_reach=True), 17, (1, 2, 0.25)),
    "dynamic_k": (ops.DenseConfig.rtmdet(locations="cell", full_reach=True), 17, (1, 2, 0.25)),
}
each_preset = pytest.mark.parametrize("preset", PUBLISHED)


def test_the_background_does_not_drown_an_untrained_heads_objects():
    """From FCOS's prior, this loss would be in the hundreds."""
    images, targets = stock.batch("cpu", 2)
    model = toy.model(classes=80, preset="task_aligned")
    assert model(Batch.from_lists(images, targets, size=(256, 320)))["classification"] < 50


@each_preset
def test_the_losses_are_the_rules_times_their_gains(preset, device):
    rule, bins, gains = PUBLISHED[preset]
    model = toy.model(classes=stock.CLASSES, preset=preset).to(device)
    batch = Batch.from_lists(*stock.batch(device, 2))
    losses, gradients = losses_and_gradients(model, batch)
    features, _ = model.features(batch)
    classifier = model.head.classification_head
    regressor = model.head.regression_head
    logits = [classifier.cls_logits(classifier.conv(level)) for level in features]
    sides = [regressor.bbox_reg(regressor.conv(level)) for level in features]
    expected = ops.dense_loss(logits, sides, batch.targets, model.config.strides, rule)
    assert sides[0].shape[1] == 4 * bins
    assert losses.keys() == expected.keys()
    for name, gain in zip(expected, gains, strict=True):
        assert_agree(losses[name], gain * expected[name], 1e-4, name=name)
    assert all(gradient.any() for name, gradient in gradients.items() if name.startswith("head"))


def test_a_detection_is_the_mean_of_its_bins_and_scores_its_class(device):
    model = toy.model(classes=1, preset="task_aligned", single_level=16).to(device)
    odds = torch.zeros(4, 16)
    odds[:, 1] = torch.tensor([7, 3, 4, 15])  # against 1 for a whole stride: 2, 4, 3.2 and 1 px
    odds[:, 2] = 1
    predictors = (model.head.regression_head.bbox_reg, model.head.classification_head.cls_logits)
    for predictor, bias in zip(predictors, (odds.log().clamp(min=-50), torch.tensor(0.3).logit())):
        nn.init.zeros_(predictor.weight)
        predictor.bias.data.copy_(bias.flatten())
    [found] = model.predict(Batch.from_lists([torch.rand(3, 32, 32, device=device)])).to_list()
    expected = [[x - 2, y - 4, x + 3.2, y + 1] for x in (8, 24) for y in (8, 24)]
    assert_agree(torch.tensor(sorted(found["boxes"].tolist())), torch.tensor(expected))
    assert_agree(found["scores"], torch.full((4,), 0.3))


def test_a_box_that_negative_distances_turn_inside_out_is_dropped():
    model = toy.model(classes=1, preset="task_aligned", single_level=16)
    nn.init.constant_(model.head.classification_head.cls_logits.bias, 3)
    model.head.regression_head.bbox_reg.bias.data.view(4, 16)[:, 0] = 50
    [detections] = model.predict(Batch.from_lists([torch.rand(3, 32, 32)])).to_list()
    assert len(detections["boxes"]) == 0


def test_a_config_from_before_full_reach_keeps_its_bins():
    values = models.configure("fcos_tiny", 1, preset="task_aligned").to_dict()
    del values["dense"]["full_reach"]
    assert config_from_dict(values).dense.first_bin == 0


@each_preset
def test_analyze_assigns_as_an_untrained_model_would(preset, device):
    model = toy.model(classes=stock.CLASSES, preset=preset).to(device)
    for predictor in (model.head.regression_head.bbox_reg, model.head.classification_head.cls_logits):
        nn.init.zeros_(predictor.weight)
    boxes = torch.tensor([[3.3, 5.1, 21.2, 24.9], [30.7, 11.4, 92.1, 60.3], [1, 35, 26, 62]], device=device)  # no ties
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 3, IGNORED], device=device)}]
    batch = Batch.from_lists([torch.rand(3, 64, 96, device=device)], targets)
    features, size = model.features(batch)
    logits, sides, _ = model.head(features)
    expected = ops.dense_assign(logits, sides, batch.targets, model.config.strides, model.config.dense)
    found = assigner_of(model.config)(batch.targets, batch.image_sizes, size)
    assert found.box_index.unique().tolist() == [IGNORED, -1, 0, 1]
    assert_agree(found.box_index, expected.box_index)


def test_the_analyze_command_follows_the_preset(tmp_path, capsys):
    """The second box holds no location, and only the dynamic-k rule's pool offers it others."""
    write(tmp_path, {"labels.json": coco_of([[[20, 20, 50, 40], [101, 101, 6, 6]]], (240, 320))})
    pytest.importorskip("pydantic")
    for preset, missed in (("task_aligned", 1), ("atss", 1), ("dynamic_k", 0)):
        assert main(["analyze", "--data", str(tmp_path), "--preset", preset, "--min-size", "240", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["missed"] == missed, preset


@each_preset
def test_a_checkpoint_keeps_the_rule_and_torchvision_refuses_it(preset, tmp_path):
    model = toy.model(preset=preset, dense={"bins": 5, "box_gain": 3.0, "assigner": {"top_k": 4}})
    tridet.save(model, tmp_path / "model.safetensors")
    loaded = tridet.load(tmp_path)
    assert loaded.config == model.config
    assert (loaded.config.dense.assigner.rule, loaded.config.dense.assigner.top_k) == (preset, 4)
    with pytest.raises(ValueError, match=f"no distribution head, as this {preset} model has"):
        models.to_torchvision(loaded)


def test_a_run_resumes_to_the_same_weights(tmp_path):
    data = make_shapes(tmp_path / "shapes", train=4, val=1, size=(48, 64))
    settings = toy.settings(dense={"assigner": {"top_k": 4}})
    settings |= {"data": str(data), "preset": "task_aligned", "steps": 3, "min_size": 48, "eval_every": 0}
    whole = train(**settings | {"out": tmp_path / "whole"}, quiet=True)
    train(**settings | {"out": tmp_path / "paused", "stop_after": 1}, quiet=True)
    resumed = train(**{"out": tmp_path / "paused"}, resume=True, quiet=True)
    assert resumed.model.config.dense.assigner == ops.TaskAligned(top_k=4)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_options_change_part_of_a_preset():
    pytest.importorskip("pydantic")
    dense = models.configure("fcos_tiny", 1, preset="dynamic_k", dense={"bins": "8", "assigner": {"top_k": "5"}}).dense
    assert (dense.bins, dense.assigner.top_k, dense.assigner.prior, dense.box_loss) == (8, 5, "distance", "giou")
    assert models.configure("fcos_tiny", 1, preset="atss", dense={"assigner": dense.assigner}).dense.assigner.top_k == 5


@pytest.mark.parametrize(
    ("preset", "options", "cause"),
    [
        ("improved", {"dense": {"bins": 8}}, "need one of the presets task_aligned"),
        ("atss", {"dense": {"bins": 1}}, "dense.bins cannot be 1"),
        ("atss", {"dense": "tood"}, "dense must be a DenseHeadConfig"),
        ("atss", {"dense": {"assigner": {"beta": 2}}}, "no setting 'beta'"),
        ("atss", {"dense": {"locations": "corner"}}, "dense.locations='cell'"),
        ("atss", {"fcos": {"center_radius": 2}, "centerness": True}, "has no fcos.center_radius, centerness"),
        ("yolo", {}, "one of .*task_aligned"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(preset, options, cause):
    pytest.importorskip("pydantic")
    with pytest.raises(ValueError, match=cause):
        models.configure("fcos_tiny", 1, preset=preset, **options)


@pytest.mark.slow
def test_a_step_on_the_kernels_equals_pytorchs_and_reads_nothing(kernels, device):
    model = toy.model(classes=stock.CLASSES, preset="task_aligned", frozen_norm=True).to(device)
    batch = Batch.from_lists(*stock.batch(device, 2))
    with tridet.backend("torch"):
        expected = losses_and_gradients(model, batch)
    assert_same_training(losses_and_gradients(model, batch), expected)
    assert count(lambda: (sum(model(batch).values()).backward(), model.predict(batch))).syncs == 0


@pytest.mark.slow
def test_a_step_compiles_as_one_graph(device):
    model = toy.model(classes=stock.CLASSES, preset="task_aligned", fcos={"score_threshold": 0.0}).to(device)
    batch = Batch.from_lists(*stock.batch(device, 1))
    torch.compiler.reset()
    for function in (model, model.predict):
        compiled = torch.compile(function, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(batch), function(batch), rtol=1e-3, atol=1e-3)
