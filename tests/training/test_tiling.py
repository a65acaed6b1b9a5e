"""Choosing crops, and scoring whole images after training on them."""

import json

import pytest
from PIL import Image
from torchvision.transforms import v2

import tridet
from tests.support import toy
from tests.support.datasets import coco_of
from tridet.inference import evaluate_model
from tridet.inference.tiles import input_side
from tridet.training import start, train


def dataset(folder, size, side, step):
    boxes = [[x, y, side, side] for x in range(9, size[1] - side, step) for y in range(9, size[0] - side, step)]
    content = coco_of([boxes] * 2, size=size)
    folder.mkdir()
    for number, image in enumerate(content["images"]):
        Image.new("L", size[::-1], number).save(folder / image["file_name"])
    (folder / "labels.json").write_text(json.dumps(content))
    return folder


class Planned(Exception):
    pass


def planned(monkeypatch, tmp_path, size, side, step, **settings):
    """The model's config and the loader of a run, which does not start."""

    def stop(config, model, loader, *_):
        raise Planned(model.config, loader)

    monkeypatch.setattr(start, "TrainState", stop)
    with pytest.raises(Planned) as stopped:
        train(data=dataset(tmp_path / "data", size, side, step), out=tmp_path / "run", **toy.settings() | settings)
    return stopped.value.args


def test_small_objects_in_large_images_get_crops_and_a_cap_for_one_tile(monkeypatch, tmp_path, capsys):
    config, loader = planned(monkeypatch, tmp_path, (3000, 4000), side=12, step=300)
    assert (config.tile_size, input_side(config), loader.shapes, config.max_detections) == (256, 256, [(256, 256)], 100)
    assert "learns from crops of 256 px" in capsys.readouterr().err
    assert loader.steps_per_epoch == 6  # four crops, and 17 for the 140 objects


def test_large_objects_get_whole_images(monkeypatch, tmp_path):
    config, loader = planned(monkeypatch, tmp_path, (1500, 2000), side=300, step=700)
    assert (config.tile_size, loader.tile_size, config.trained_size) == (0, 0, (1500, 2000))


@pytest.mark.parametrize(("side", "tile_size"), [(20, 64), (200, 0)])
def test_fine_tuning_keeps_the_tiles_unless_the_new_objects_are_larger(monkeypatch, tmp_path, capsys, side, tile_size):
    model = toy.model(tile_size=64, trained_size=(64, 64), min_size=64, max_size=64)
    tridet.save(model, tmp_path / "model.safetensors")
    settings = {"init": tmp_path / "model.safetensors", "backbone": "imagenet", "model_options": {}}
    config, loader = planned(monkeypatch, tmp_path, (480, 640), side, step=300, **settings)
    assert config.tile_size == loader.tile_size == tile_size
    assert ("tiles of 64 px are dropped" in capsys.readouterr().err) == (tile_size == 0)


def test_crops_can_be_refused(monkeypatch, tmp_path):
    config, loader = planned(monkeypatch, tmp_path, (2400, 2400), side=16, step=2400, tile_size=0)
    assert (config.tile_size, loader.tile_size) == (0, 0)


@pytest.mark.parametrize("tile_size", [None, 0])
def test_a_pipeline_that_crops_is_validated_at_its_own_scale_or_warned_of(monkeypatch, tmp_path, capsys, tile_size):
    crop = v2.Compose([v2.RandomCrop((240, 320)), v2.SanitizeBoundingBoxes()])
    config, loader = planned(monkeypatch, tmp_path, (960, 1280), 80, 300, transforms=crop, tile_size=tile_size)
    assert "the transforms crop" in capsys.readouterr().err
    assert (config.tile_size, input_side(config), loader.tile_size) == (320 if tile_size is None else 0, 320, 0)


def test_a_pipeline_that_does_not_crop_gets_the_crops(monkeypatch, tmp_path):
    flip = v2.RandomHorizontalFlip()
    config, loader = planned(monkeypatch, tmp_path, (600, 600), 40, 300, transforms=flip, tile_size=128, min_size=64)
    assert (config.tile_size, loader.tile_size) == (128, 64)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fcos_tiny", "faster_rcnn_tiny"])
def test_the_log_has_the_scores_that_the_checkpoint_gives(tmp_path, name):
    data = dataset(tmp_path / "data", (100, 150), side=24, step=40)
    options = {"fcos": {"score_threshold": 0.0}} if name == "fcos_tiny" else {}
    result = train(data=data, out=tmp_path / "run", tile_size=64, steps=2, quiet=True, **toy.settings(name, **options))
    model = tridet.load(result.checkpoint)
    again = evaluate_model(model, tridet.data.load_dataset(data).train_val().val)
    assert model.config.tile_size == 64
    assert again.results.corners()[:, 2].max() > 100
    assert again.results.boxes == pytest.approx(result.evaluation.results.boxes, abs=1e-3)
    assert again.scores.figures == result.evaluation.scores.figures
