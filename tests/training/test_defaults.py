"""What a run chooses when it is not told: from the data, and from the other settings."""

import numpy as np
import pytest
import timm
from PIL import Image

import tridet
from tests.support import toy
from tests.support.datasets import coco_of, each, voc, write
from tridet.core.fcos_config import FCOSConfig
from tridet.data import TrainLoader
from tridet.training import TrainConfig, configure, train
from tridet.training.recipes import from_recipe
from tridet.training.run.first_model import requested_config


@pytest.mark.parametrize("name", toy.OPTIONS)
def test_the_cap_follows_the_training_data(name, settings, tmp_path, capsys):
    grid = [[4 * column, 4 * row, 4, 4] for row in range(10) for column in range(20)]
    data = write(tmp_path / "data", each("12", "{}.jpg") | {"labels.json": coco_of([grid, grid])})
    options = toy.OPTIONS[name] | ({"fcos": {"score_threshold": 0.0}} if name == "fcos_tiny" else {"rpn": {}})
    settings |= {"data": str(data), "model": name, "model_options": options, "min_size": 160, "max_size": 320}
    model = train(**settings | {"steps": 1}).model
    assert "up to 400 detections an image" in capsys.readouterr().err
    assert len(tridet.detect(model, data / "1.jpg")[0]["boxes"]) == 400


def test_a_cap_that_is_given_or_published_stands():
    assert requested_config(TrainConfig(), None, 93).max_detections == 186
    assert requested_config(TrainConfig(recipe="paper"), None, 93).max_detections == 100
    assert requested_config(TrainConfig(model_options={"fcos": {"max_detections": 7}}), None, 93).max_detections == 7


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({"min_size": 800}, (800, 1333)),
        ({"model_options": {"min_size": 800}}, (800, 1333)),
        ({"train_sizes": (640, 720, 800)}, (800, 1333)),
        ({"train_sizes": (200, 480)}, (240, 800)),
        ({"train_sizes": (640, 800), "min_size": 480}, (480, 1333)),
        ({"min_size": 800, "max_size": 900}, (800, 900)),
        ({"min_size": 96}, (96, 320)),
    ],
    ids=str,
)
def test_the_long_sides_limit_follows_the_short_side(given, size):
    model = requested_config(TrainConfig(**given), None)
    assert (model.min_size, model.max_size) == size


def test_the_size_reaches_small_objects_or_the_run_is_refused(settings, tmp_path, capsys):
    def run(side, max_size=None):
        boxes = [[3 + 7.3 * step, 2 + 3.1 * step, side, side] for step in range(10)]
        data = write(tmp_path / str(side), each("12", "{}.jpg") | {"labels.json": coco_of([boxes, boxes])})
        sizes = {"min_size": None, "max_size": max_size}
        return train(**settings | sizes | {"data": str(data), "out": tmp_path / f"run {side} {max_size}", "steps": 1})

    config = run(1.2).model.config
    assert 1.2 * min(config.min_size / 40, config.max_size / 80) > 7  # FCOS's finest locations are 8 px apart
    assert (
        f"fcos_tiny, task_aligned preset, at {config.min_size} by at most {config.max_size} px"
        in capsys.readouterr().err
    )
    with pytest.raises(ValueError, match="--min-size"):
        run(0.05)
    limited = run(1.2, max_size=999).model.config
    assert (limited.min_size > 240, limited.max_size) == (True, 999)
    with pytest.raises(ValueError, match="Raise --max-size"):
        run(1.2, max_size=200)


def test_options_of_fcoss_own_rule_choose_that_rule():
    assert configure().preset == "task_aligned"
    for options in ({"centerness": False}, {"fcos": {"center_radius": 2.5}}):
        assert from_recipe({"model_options": options}).preset == "improved"
    assert from_recipe({"model_options": {"fcos": {"nms_threshold": 0.5}}}).preset == "task_aligned"


@pytest.mark.parametrize(("name", "value"), [("decay_at", (0.5,)), ("val_fraction", 0.3)])
def test_a_setting_that_has_no_effect_is_named(name, value, settings, capsys):
    train(**settings | {name: value, "steps": 1})
    assert f"--{name.replace('_', '-')} has no effect" in capsys.readouterr().err


def test_the_papers_recipe_takes_the_papers_model_and_splits(settings, tmp_path, capsys):
    lists = {"train": "a", "val": "b", "trainval": "a\nb", "test": "c"}
    files = each("abc", "JPEGImages/{}.jpg") | each("abc", "Annotations/{}.xml", voc)
    files |= {f"ImageSets/Main/{name}.txt": names for name, names in lists.items()}
    write(tmp_path / "VOCdevkit" / "VOC2007", files)
    settings |= {"data": str(tmp_path / "VOCdevkit"), "steps": 1, "recipe": "paper"}
    paper = train(**settings)
    assert paper.model.config.fcos == FCOSConfig.paper()
    printed = capsys.readouterr().err
    for words in ("paper preset", "2 training and 1 validation", "trainval.txt", "test.txt"):
        assert words in printed
    tuned = {
        "init": str(paper.checkpoint),
        "backbone": "imagenet",
        "train_split": ("val", "test"),
        "val_split": "train",
    }
    train(**settings | tuned, overwrite=True)
    assert "1 of the 1 validation images are not scored" in capsys.readouterr().err  # it was in trainval
    assert tridet.load(settings["out"]).run["settings"]["train_split"] == ["val", "test"]


def test_text_becomes_the_type_of_each_setting():
    pytest.importorskip("pydantic")
    options = {"centerness": "false", "fcos": {"center_radius": "none", "max_detections": "1e3"}, "single_level": "16"}
    options["fcos"]["size_ranges"] = "[[0, Infinity]]"
    config = configure(steps="1e3", lr="2e-3", train_sizes="640", train_split="2007", model_options=options)
    assert (config.steps, config.lr, config.train_sizes, config.train_split) == (1000, 0.002, (640,), ("2007",))
    model = requested_config(config, None)
    assert (model.centerness, model.fcos.center_radius, model.fcos.size_ranges) == (False, None, ((0, float("inf")),))
    assert repr(model.max_detections) == "1000"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model_options": {"centerness": "flase"}}, "centerness cannot be 'flase'"),
        ({"model_options": {"fcos": {"nms_threshold": 60}}}, "fcos.nms_threshold .* less than or equal to 1"),
        ({"model_options": {"fcos": {"max_detections": 1.5}}}, "fcos.max_detections .* integer"),
        ({"model_options": {"fcos": {"focal_gamma": "nan"}}}, "fcos.focal_gamma .* finite"),
        ({"model_options": {"fcos": {"size_ranges": [[0, 64]]}}}, "needs 5 ranges"),
        ({"model_options": {"fcos": 3}}, "must be a FCOSConfig"),
        ({"model_options": {"roi": {"samples": 3}}}, "no setting 'roi'"),
        ({"model_options": {"num_classes": 3}}, "not a model option"),
        ({"model_options": {"image_std": [1, 0, 1]}}, "image_std .* greater than 0"),
        ({"model": "faster_rcnn_tiny", "model_options": {"rpn": {"low": 0.9}}}, "rpn.low cannot exceed"),
        ({"model": "faster_rcnn_tiny", "model_options": {"rpn": {"anchor_sizes": [[8]]}}}, "one per level"),
        ({"model": "faster_rcnn_tiny", "preset": "paper"}, "has none"),
        ({"recipe": "alternating"}, "for Faster R-CNN"),
        ({"decay_at": [0.5, 60_000]}, "decay_at"),
        ({"val_fraction": 10}, "val_fraction"),
        ({"steps": True}, "steps cannot be True"),
        ({"learning_rate": 1}, "no setting 'learning_rate'"),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_before_the_data_is_read(given, message, tmp_path):
    pytest.importorskip("pydantic")
    with pytest.raises(ValueError, match=message):
        tridet.train(data="absent", out=tmp_path / "runs" / "run", **given)
    assert not list(tmp_path.iterdir())


def test_the_scale_of_16_bit_images_is_measured_once_and_kept(settings, tmp_path, monkeypatch):
    labels = coco_of([[[1, 1, 30, 30]]] * 2)
    for image in labels["images"]:
        image["file_name"] = f"{image['id']}.png"
        pixels = np.linspace(0, 4000 + image["id"], 40 * 80).astype(np.uint16).reshape(40, 80)
        Image.fromarray(pixels).save(tmp_path / image["file_name"])
    loaders = []
    batches = TrainLoader.batches
    monkeypatch.setattr(TrainLoader, "batches", lambda loader, *span: loaders.append(loader) or batches(loader, *span))
    result = train(**settings | {"data": write(tmp_path, {"labels.json": labels}), "steps": 1})
    low, high = tridet.load(result.checkpoint).config.pixel_range
    assert 0 <= low < 200 < 3800 < high < 4100
    assert next(iter(batches(loaders[0], 0, 1))).batch.images.max() > 200


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({}, "--model fcos_dinov2 --recipe small"),
        ({"backbone": "timm/test_vit"}, "--model fcos_tiny --recipe small --model-options backbone=timm/test_vit"),
    ],
)
def test_a_failed_download_gives_the_flags_that_keep_the_model(given, flags, settings, monkeypatch):
    """`--backbone FILE` alone would choose another model, which the file does not fit."""

    def without_network(name, pretrained=False, **options):
        if pretrained:
            raise ConnectionError
        return create_model(name, **options | {"depth": 1})

    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", without_network)
    del settings["model"], settings["backbone"], settings["model_options"]
    with pytest.raises(OSError, match=f"could not download .*{flags} --backbone FILE"):
        train(**settings | given | {"device": "cpu"})


@pytest.mark.parametrize("stages", [4, 5])
def test_a_rate_for_a_frozen_backbone_is_noted(stages, settings, capsys):
    settings |= toy.settings(backbone="timm/test_vit", frozen_stages=stages)
    train(**settings | {"backbone_lr_factor": 0.1, "steps": 1})
    assert ("--backbone-lr-factor has no effect" in capsys.readouterr().err) == (stages == 5)
