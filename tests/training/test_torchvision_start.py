"""Fine-tuning torchvision's COCO detectors. Their files are generated, with the names and keys of the published."""

import json
import os
import re
import shutil
import urllib.error
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import detection, get_model, get_model_weights, resnet18
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tests.support import stock, toy
from tests.support.compare import assert_same_detections
from tridet import Batch, models
from tridet.cli import main
from tridet.models.weights.starting_points import TORCHVISION, read_starting_point
from tridet.training import train
from tridet.training.run.first_model import _describe_assumed

FCOS, RCNN = TORCHVISION
COCO = get_model_weights(FCOS).COCO_V1.meta["categories"]
BOTH = pytest.mark.parametrize("name", TORCHVISION)


def generated(name, classes=91):
    """Frozen norms with variances so small that `eps` shows, and the keys of torchvision before 0.13."""
    weights = {}
    model = stock.unsettle(get_model(name, weights_backbone=None, num_classes=classes))
    for key, value in model.state_dict().items():
        old = re.sub(r"(_blocks\.\d|rpn\.head\.conv)(\.0)+\.", r"\1.", key)
        if not key.endswith("num_batches_tracked"):
            weights[old] = value / 4 if key.endswith("bn3.weight") else value
    weights["backbone.body.bn1.running_var"] *= 1e-5
    weights["backbone.body.bn1.weight"] *= 1e-5**0.5
    assert "backbone.fpn.inner_blocks.0.weight" in weights
    for key in ("head.classification_head.cls_logits.bias", "roi_heads.box_predictor.cls_score.bias"):
        if key in weights and classes == len(COCO):  # as training leaves the labels that no object has
            weights[key][[label for label, own in enumerate(COCO) if own == "N/A"]] = -100
            weights[key][0] = -100 if name == FCOS else 1
    if name == FCOS:
        for kind in ("weight", "bias"):  # away from any fresh model's
            values = weights[f"head.classification_head.cls_logits.{kind}"]
            values += torch.randn_like(values) / 100
        weights["head.regression_head.bbox_reg.bias"] += 2
    return weights


def cached_file(home, name):
    return home / "hub" / "checkpoints" / get_model_weights(name).COCO_V1.url.rpartition("/")[2]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    home = tmp_path_factory.mktemp("torch")
    cached_file(home, FCOS).parent.mkdir(parents=True)
    torch.manual_seed(0)
    for name in TORCHVISION:
        torch.save(generated(name), cached_file(home, name), _use_new_zipfile_serialization=name == FCOS)
    return home


@pytest.fixture(autouse=True)
def offline(published, monkeypatch):
    def download(*arguments, **options):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(published))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)


@pytest.fixture
def run(settings):
    """On the shapes, two of which have COCO's names, out of COCO's order. The rate is 0, so the weights stay."""
    data = shutil.copytree(settings["data"], Path(settings["out"]).with_name("data"))
    for file in data.rglob("*.json"):
        content = json.loads(file.read_bytes())
        for category, name in zip(content["categories"], ["Toothbrush", "N/A", "person"], strict=True):
            category["name"] = name
        file.write_text(json.dumps(content))
    kept = {key: value for key, value in settings.items() if key not in ("model", "backbone", "model_options")}
    return kept | {"data": str(data), "steps": 1, "batch_size": 1, "lr": 0.0, "device": "cpu"}


@BOTH
def test_a_name_detects_what_torchvision_does(name, capsys):
    """In float64, where untrained scores do not tie."""
    few = {"score_thresh": 0.01} if name == FCOS else {"rpn_post_nms_top_n_test": 10, "box_score_thresh": 0.01}
    same = {"fcos": {"score_threshold": 0.01}}
    if name == RCNN:
        same = {"rpn": {"test_post_nms": 10}, "roi": {"score_threshold": 0.01}}
    images = [torch.rand(3, 64, 80, dtype=torch.float64)]
    with torch.no_grad():
        expected = get_model(name, weights="COCO_V1", **stock.SIZES, **few).double().eval()(images)

    before = torch.get_rng_state()
    start = read_starting_point(name)
    assert torch.equal(torch.get_rng_state(), before)
    assert (len(start.class_names), start.config.frozen_norm) == (80, True)
    assert start.config.name == TORCHVISION[name]
    model = models.from_config(start.config.with_options(same))
    model.load_state_dict(start.weights)
    [found] = model.double().predict(Batch.from_lists(images)).to_list()
    labels = torch.tensor([COCO.index(start.class_names[label]) for label in found["labels"]])
    assert len(set(labels.tolist())) > 3
    assert_same_detections([found | {"labels": labels}], expected)
    assert capsys.readouterr().out == ""


def test_a_name_loads_unless_a_run_has_it(tmp_path, monkeypatch):
    model = models.load(FCOS)
    assert not model.training
    assert (model.class_names[-1], model.category_ids[-1], len(model.class_names)) == ("toothbrush", 90, 80)
    monkeypatch.chdir(tmp_path)
    Path(FCOS).mkdir()
    models.save(toy.model(), Path(FCOS, "model.safetensors"))
    assert models.load(FCOS).config.backbone == "toy"


@BOTH
@pytest.mark.slow
def test_a_run_keeps_the_classes_of_cocos_names(name, run, published, capsys):
    few = {} if name == FCOS else {"roi": {"samples": 4}}
    model = train(**run | {"init": name, "model_options": few}).model
    assert f"from {name}: 'Toothbrush', 'person'. Starting afresh: 'N/A'" in capsys.readouterr().err
    source = torch.load(cached_file(published, name))
    for key in model.class_keys:
        old = source[key].unflatten(0, (91, -1))
        new = model.get_parameter(key).unflatten(0, (-1, old.shape[1]))
        toothbrush, other, person = new[-3:]
        assert torch.equal(toothbrush, old[90])
        assert torch.equal(person, old[1])
        assert not any(torch.equal(other, row) for row in old)
        assert name == FCOS or torch.equal(new[0], old[0])
    assert torch.equal(model.backbone.fpn.layer_blocks[1][0].weight, source["backbone.fpn.layer_blocks.1.weight"])


def test_a_file_is_read_as_the_name_is(published, tmp_path):
    named = read_starting_point(RCNN)
    weights = torch.load(cached_file(published, RCNN))
    save_file({f"module.{key}": value for key, value in weights.items()}, tmp_path / "coco.safetensors")
    for file in (cached_file(published, RCNN), tmp_path / "coco.safetensors"):
        start = read_starting_point(str(file))
        assert (start.config, start.class_names) == (named.config, named.class_names)
        torch.testing.assert_close(start.weights, named.weights, rtol=0, atol=0)


def test_batch_norm_that_trained_keeps_its_eps_and_is_frozen(tmp_path):
    torch.save(get_model(RCNN, weights_backbone=None).state_dict(), tmp_path / "own.pth")
    config = read_starting_point(str(tmp_path / "own.pth")).config
    assert "anchors of 32, 64, 128, 256, 512 px" in _describe_assumed(config, "own.pth")
    assert (config.norm_eps, config.frozen_norm) == (1e-5, True)


@pytest.mark.slow
def test_other_classes_start_afresh_and_resuming_needs_no_source(run, tmp_path, capsys):
    weights = generated(FCOS, classes=3)
    torch.save(weights, tmp_path / "own.pth")
    run |= {"init": str(tmp_path / "own.pth"), "steps": 2}
    train(**run | {"stop_after": 1})
    notes = capsys.readouterr().err
    assert "own.pth has no class names, so every class starts afresh" in notes
    assert "own.pth holds only weights, so these are assumed" in notes
    (tmp_path / "own.pth").unlink()
    result = train(**run, resume=True)
    kept = {key for key, value in result.model.state_dict().items() if key in weights and value.equal(weights[key])}
    assert result.step == 2
    assert "head.regression_head.bbox_reg.weight" in kept
    assert not kept & set(result.model.class_keys)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("retinanet_resnet50_fpn", "it is a RetinaNet"),
        ("maskrcnn_resnet50_fpn", "it has a mask head"),
        ("keypointrcnn_resnet50_fpn", "it has a keypoint head"),
        ("fasterrcnn_resnet50_fpn_v2", "its box head has convolutions"),
        ("fasterrcnn_mobilenet_v3_large_fpn", "its backbone is not a ResNet-50"),
        ("ssd300_vgg16", "it is an SSD"),
        ("ssdlite320_mobilenet_v3_large", "it is an SSD"),
    ],
)
def test_other_detectors_are_refused_with_the_cause(name, cause):
    with pytest.raises(ValueError, match=f"cannot express {name}: {cause}.*tridet.accelerate"):
        read_starting_point(name)


class RunsCode:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_files_that_are_no_starting_point(tmp_path):
    file = tmp_path / "file.pth"
    small = detection.FasterRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), 2).state_dict()
    for content, message in [
        (small, r"cannot express .*file.pth: its backbone is not a ResNet-50.*accelerate"),
        (resnet18().state_dict(), "file.pth are not those of torchvision's FCOS"),
        ({"model": {}, "epoch": 3}, "its entry 'model' is no tensor"),
        ({"model": RunsCode(tmp_path / "ran")}, "could run code"),
    ]:
        torch.save(content, file)
        with pytest.raises(ValueError, match=message):
            read_starting_point(str(file))
    assert not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        read_starting_point(str(file))
    with pytest.raises(ValueError, match=f"no checkpoint at fcos_resnet50, .* {FCOS}"):
        read_starting_point("fcos_resnet50")


def test_a_failed_download_and_a_damaged_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(OSError, match=rf"could not download {FCOS} from https://.*no route.*save it as .*fcos"):
        read_starting_point(FCOS)
    cached_file(tmp_path, FCOS).write_bytes(b"<html>")
    with pytest.raises(OSError, match=r"cannot read .*\.pth.* delete it"):
        read_starting_point(FCOS)


def test_options_that_do_not_suit_the_source(run):
    for options, message in [
        ({"model": "fcos_tiny"}, "holds a faster_rcnn_resnet50"),
        ({"model_options": {"frozen_norm": False}}, "add norm_eps"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(**run | {"init": RCNN} | options)


@pytest.mark.parametrize("preset", ["task_aligned", "atss", "improved"])
def test_tridets_own_state_dict_is_named(preset, tmp_path):
    torch.save(toy.model(preset=preset).state_dict(), tmp_path / "own.pth")
    with pytest.raises(ValueError, match=r"one of tridet's own FCOS models.*tridet.save"):
        read_starting_point(str(tmp_path / "own.pth"))


@pytest.mark.slow
def test_predict_takes_a_detectors_name(tmp_path):
    Image.effect_noise((64, 64), 60).save(tmp_path / "a.png")
    options = ["--min-size", "64", "--max-size", "64", "--score-threshold", "0", "--min-score", "0", "--no-draw"]
    assert (
        main(["predict", "--checkpoint", FCOS, "--out", str(tmp_path / "out"), str(tmp_path / "a.png"), *options]) == 0
    )
    detections = json.loads((tmp_path / "out" / "detections.json").read_bytes())
    assert detections
    assert all(COCO[each["category_id"]] == each["category_name"] for each in detections)
