"""Which recipe, model and precision a run takes, and runs of the default model."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import timm
import torch

from tests.support import toy
from tests.support.datasets import coco_of, each, write
from tridet import Batch, models
from tridet.data import load_dataset
from tridet.evaluation import choose_input_size
from tridet.models.backbones import catalog
from tridet.models.backbones.vit import vit_backbone
from tridet.training import TrainConfig, configure, train
from tridet.training.optim.optimizer import learning_rate
from tridet.training.recipes import suited_to
from tridet.training.run.first_model import requested_config

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("gib", "given", "recipe", "model"),
    [
        (7.8, {}, "accurate", "fcos_dinov2"),
        (7.8, {"epochs": 3}, "accurate", "fcos_dinov2"),
        (4, {}, "small", "fcos_dinov2"),
        (80, {"recipe": "small"}, "small", "fcos_dinov2"),
        (80, {"recipe": "paper"}, "paper", "fcos_tiny"),
        (80, {"model": "fcos_resnet50"}, "small", "fcos_resnet50"),
        (80, {"model": "fcos_tiny", "init": "run"}, "small", "fcos_tiny"),
        (80, {"backbone": "random"}, "small", "fcos_tiny"),
        (80, {"model_options": {"backbone": "resnet34"}}, "small", "fcos_tiny"),
        (4, {"recipe": "accurate", "backbone": "resnet34"}, "accurate", "fcos_tiny"),
    ],
    ids=str,
)
def test_a_gpu_with_the_memory_takes_the_accurate_recipe(gib, given, recipe, model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=gib * 2**30))
    config = suited_to(GPU, given)
    assert (config.recipe, config.model, config.precision) == (recipe, model, "auto")


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "auto")])
def test_a_vision_transformer_takes_bfloat16_on_a_cpu_that_has_it(native, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, raising=False)
    assert (suited_to(CPU, {}).recipe, suited_to(CPU, {}).precision) == ("small", precision)
    assert suited_to(CPU, {"backbone": "dinov2_small"}).precision == precision
    assert suited_to(CPU, {"precision": "fp32"}).precision == "fp32"
    assert suited_to(CPU, {"model": "fcos_tiny"}) == TrainConfig(preset="task_aligned")


@pytest.mark.parametrize(
    ("given", "is_vit"),
    [
        ({}, True),
        ({"model": "fcos_dinov2", "backbone": "dinov2.safetensors"}, True),
        ({"backbone": "dinov2_small"}, True),
        ({"model": "faster_rcnn_tiny", "backbone": "timm/test_vit"}, True),
        ({"model": "fcos_resnet50", "model_options": {"backbone": "dinov2_small"}}, True),
        ({"model": "fcos_dinov2", "backbone": "random"}, False),
        ({"model": "fcos_dinov2", "backbone": "resnet34"}, False),
        ({"model": "fcos_dinov2", "model_options": {"backbone": "resnet34"}}, False),
    ],
    ids=str,
)
def test_the_schedule_follows_the_backbone_and_not_the_models_name(given, is_vit):
    config = configure(**given)
    schedule = (config.model_options.get("frozen_stages"), config.lr, config.decay)
    assert schedule == ((5, 2e-3, "linear") if is_vit else (None, 1e-3, "cosine"))
    requested_config(replace(config, backbone="imagenet"), None)  # the family has all the recipe's options


@pytest.mark.parametrize(
    ("backbone", "pretrained", "options"),
    [("dinov2_small", True, {"frozen_stages": 5}), ("dinov2_small", False, {}), ("resnet18", True, {})],
)
def test_fine_tuning_freezes_only_a_pretrained_vision_transformer(backbone, pretrained, options):
    initial = models.configure("fcos_dinov2", 1, pretrained, backbone=backbone)
    assert suited_to(CPU, {"model": "fcos_dinov2", "init": "run"}, initial).model_options == options


def test_fine_tuning_trains_a_resnet_whatever_the_models_name(settings, tmp_path):
    first = models.build("fcos_dinov2", 3, backbone="resnet18", min_size=64, max_size=64)
    models.save(first, tmp_path / "first.safetensors")
    del settings["model"], settings["backbone"], settings["model_options"]
    tuned = train(**settings | {"init": tmp_path / "first.safetensors", "steps": 1, "eval_every": 0}).model
    assert not torch.equal(tuned.backbone.body.conv1.weight.cpu(), first.backbone.body.conv1.weight)


def test_model_options_change_only_their_own_part_of_the_recipe():
    options = configure(model_options={"tower_depth": 1}).model_options
    assert options == configure().model_options | {"tower_depth": 1}
    assert configure(model_options={"frozen_stages": 4}).model_options["frozen_stages"] == 4


@pytest.mark.parametrize(("model", "channels"), [("fcos_dinov2", 128), ("fcos_resnet50", 256)])
def test_the_accurate_recipe_never_narrows_a_head(model, channels):
    config = configure(model=model, recipe="accurate", backbone="dinov2_small")
    assert requested_config(config, None).fpn_channels == channels


def test_fine_tuning_by_the_accurate_recipe_keeps_the_checkpoints_layers():
    initial = models.configure("fcos_dinov2", 1, True)
    settings = {"model": "fcos_dinov2", "init": "run", "recipe": "accurate"}
    assert suited_to(CPU, settings, initial).model_options == {"frozen_stages": 3}


def test_freezing_the_backbone_drops_the_recipes_rate_for_it():
    """Otherwise `train` would say that a flag has no effect, though it was never given."""
    frozen = {"recipe": "accurate", "model_options": {"frozen_stages": 5}}
    assert configure(**frozen).backbone_lr_factor is None
    assert configure(**frozen, backbone_lr_factor=0.5).backbone_lr_factor == 0.5
    assert configure(recipe="accurate", model_options={"frozen_stages": 4}).backbone_lr_factor == 0.04


def test_a_given_length_replaces_the_recipes():
    assert TrainConfig(epochs=2, min_steps=25).length(10) == 30
    assert configure().length(1) == configure().min_steps
    assert (configure(epochs=2).length(10), configure(steps=7).length(10)) == (20, 7)


def test_linear_decay_holds_the_rate_and_then_falls_to_zero():
    config = TrainConfig(lr=3, decay="linear", warmup_steps=0)
    assert [learning_rate(config, step, 10) for step in (0, 4, 5, 9)] == pytest.approx([3, 3, 2.5, 0.5])


@pytest.mark.parametrize(("side", "expected"), [(20, 256), (3.1, 320), (1.5, 384)])
def test_the_size_follows_the_median_object_up_to_a_limit(side, expected, tmp_path):
    """The images' short side is 40."""
    boxes = [[2 + 3 * step, 3 + step, side, side] for step in range(10)]
    data = load_dataset(write(tmp_path, each("12", "{}.jpg") | {"labels.json": coco_of([boxes, boxes])}))
    config = models.configure("fcos_dinov2", 1, preset="task_aligned")
    assert choose_input_size(data, config, max_size=2000, object_size=24).min_size == expected


@pytest.fixture
def tiny_dinov2(monkeypatch):
    def create():
        return timm.models.VisionTransformer(28, 14, embed_dim=16, depth=4, num_heads=2, reg_tokens=4)

    monkeypatch.setitem(catalog.BACKBONES, "dinov2_small", vit_backbone(create, 16, create().state_dict))
    return catalog.BACKBONES["dinov2_small"].weights()


@pytest.mark.parametrize("recipe", ["small", "accurate"])
def test_a_default_run_resumes_exactly(recipe, settings, tiny_dinov2, tmp_path, capsys):
    del settings["model"], settings["backbone"]
    settings |= {"recipe": recipe, "device": "cpu", "steps": 3, "model_options": {"tower_depth": 1}}
    whole = train(**settings | {"out": tmp_path / "whole"}).model
    assert f"The {recipe} recipe" in capsys.readouterr().err
    train(**settings, stop_after=1)
    train(**settings, resume=True)
    torch.testing.assert_close(models.load(settings["out"]).state_dict(), whole.state_dict(), rtol=0, atol=0)
    body = whole.backbone.body.state_dict()
    assert any(not torch.equal(value, tiny_dinov2[key]) for key, value in body.items()) == (recipe == "accurate")


def test_the_coarsest_level_of_a_narrow_image_trains_in_bfloat16():
    """P6 has one column here, so the outer columns of P7's filters see only padding."""
    model = toy.model(frozen_norm=True)
    with torch.autocast("cpu", torch.bfloat16):
        levels, _ = model.features(Batch.from_lists([torch.rand(3, 128, 64)] * 2))
    levels[-1].sum().backward()
    expected = torch.zeros(64, 64, 3, 3)
    expected[:, :, 1:, 1] = levels[-2].detach().float().relu().sum(0)[:, :, 0]
    torch.testing.assert_close(model.backbone.fpn.extra_blocks.p7.weight.grad, expected, rtol=0.02, atol=1e-3)
