import json

import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import detection, resnet18

import tridet
from bench.harness.cost import measure
from tests.support import stock, toy
from tests.support.compare import assert_same_detections, assert_same_training, losses_and_gradients
from tridet import Batch, models
from tridet.models.backbones.backbone import BuildOptions
from tridet.models.backbones.catalog import BACKBONES
from tridet.training import TrainStep, make_optimizer

FEW = {"rpn": {"train_post_nms": 6, "test_post_nms": 6, "train_pre_nms": 20, "samples": 8}, "roi": {"samples": 4}}
TINY = pytest.mark.parametrize(("name", "options"), [("fcos_tiny", {}), ("faster_rcnn_tiny", FEW)])


def batch_of(device, images=2):
    return Batch.from_lists(*stock.batch(device, images))


def shallow(name, options, device):
    """Small enough for the interpreter to get through in seconds."""
    return stock.unsettle(toy.model(name, stock.CLASSES, frozen_norm=True, **options)).to(device)


@pytest.mark.parametrize(
    "name", [name if name in toy.OPTIONS else pytest.param(name, marks=pytest.mark.slow) for name in models.NAMES]
)
def test_every_model_trains_and_predicts(name, device):
    options = FEW | {"roi": {"samples": 4, "width": 16}} if "rcnn" in name else {}
    model = toy.build(name, stock.CLASSES, **options).to(device)
    batch = batch_of(device)
    losses, gradients = losses_and_gradients(model, batch)
    assert all(loss.isfinite() for loss in losses.values())
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients.values())
    assert model.predict(batch).boxes.shape[::2] == (2, 4)
    assert model.training
    assert models.config_from_dict(json.loads(json.dumps(model.config.to_dict()))) == model.config


@pytest.mark.parametrize(
    "options",
    [
        {"single_level": 16},
        {"centerness": False},
        {"group_norm": False},
        {"fcos": {"p6_from": "C5"}},
        {"preset": "paper"},
    ],
    ids=str,
)
def test_the_papers_ablations(options, device):
    model, usual = (toy.model(**own).to(device) for own in (options, {}))
    losses, gradients = losses_and_gradients(model, batch_of(device))
    assert ("bbox_ctrness" in losses) == model.config.centerness
    assert all(gradient is not None for gradient in gradients.values())
    shapes = [{name: value.shape for name, value in own.state_dict().items()} for own in (model, usual)]
    assert (shapes[0] == shapes[1]) == ("preset" in options)
    assert model.predict(batch_of(device)).counts.shape == (2,)


def test_vgg16_gives_the_papers_map(device):
    model = toy.build("faster_rcnn_vgg16", 20, roi={"width": 8}).to(device)
    with torch.no_grad():
        [features], _ = model.features(Batch.from_lists([torch.rand(3, 300, 400, device=device)]))
    assert features.shape == (1, 512, 18, 25)
    assert (model.rpn.head.cls_logits.out_channels, models.configure("faster_rcnn_vgg16", 20).roi.width) == (9, 4096)


@TINY
def test_any_image_size_and_pixel_type(name, options, device):
    model = toy.model(name, **options).to(device).eval()
    for size in ((1, 1), (33, 7)):
        pixels = torch.randint(256, (3, *size), dtype=torch.uint8, device=device)
        maps = [model.features(Batch.from_lists([image]))[0][0] for image in (pixels, pixels / 255)]
        torch.testing.assert_close(*maps, rtol=1e-4, atol=1e-4)
        assert (model.predict(Batch.from_lists([pixels])).boxes <= max(size)).all()


@TINY
@pytest.mark.slow
def test_a_step_on_the_kernels_equals_the_reference_and_reads_nothing(name, options, kernels, device):
    model, batch, results = shallow(name, options, device), batch_of(device), []
    for backend in ("triton", "torch"):
        with tridet.backend(backend):
            torch.manual_seed(0)
            results.append(losses_and_gradients(model, batch))
    assert_same_training(*results)
    step = TrainStep(model, make_optimizer(model), precision="bf16", clip_norm=10)
    assert measure(lambda: (step(batch), model.predict(batch))).syncs == 0


@TINY
@pytest.mark.slow
def test_a_step_compiles_as_one_graph(name, options, backend, device):
    model, batch = shallow(name, options, device), batch_of(device, 1)
    torch.compiler.reset()
    results = []
    for function in (torch.compile(model, fullgraph=True, backend="aot_eager"), model):
        torch.manual_seed(0)
        losses, gradients = losses_and_gradients(function, batch)
        results.append((losses, dict(enumerate(gradients.values()))))
    assert_same_training(*results)
    predict = torch.compile(model.eval().predict, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(predict(batch), model.predict(batch), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("builder", [detection.fcos_resnet50_fpn, detection.fasterrcnn_resnet50_fpn])
def test_torchvisions_weights_go_in_and_come_back(builder, device):
    """In float64, where untrained scores do not tie."""
    options = {"score_thresh": 0.0} if "fcos" in builder.__name__ else {"rpn_post_nms_top_n_test": 10}
    source = builder(weights_backbone=None, num_classes=4, **stock.SIZES, **options).eval()
    imported = models.from_torchvision(source)
    exported = models.to_torchvision(models.from_torchvision(source.state_dict()))
    torch.testing.assert_close(exported.state_dict(), source.state_dict(), rtol=0, atol=0)
    images = [torch.rand(3, 64, 80, dtype=torch.float64, device=device)]
    with torch.no_grad():
        expected = source.to(device).double()(images)
        assert_same_detections(models.to_torchvision(imported).to(device).double()(images), expected)
    [found] = imported.to(device).double().predict(Batch.from_lists(images)).to_list()
    assert_same_detections([found | {"labels": found["labels"] + ("rcnn" in builder.__name__)}], expected)


def test_a_pretrained_backbone_is_loaded_and_frozen(tmp_path):
    weights = resnet18().state_dict()
    save_file(weights, tmp_path / "resnet18.safetensors")
    body = models.build("fcos_tiny", 2, tmp_path / "resnet18.safetensors").backbone.body
    assert torch.equal(body.layer4[1].conv2.weight, weights["layer4.1.conv2.weight"])
    trained = {
        name.split(".")[0] for name, value in body.named_parameters() if value.requires_grad and "bn" not in name
    }
    assert trained == {"layer2", "layer3", "layer4"}
    with pytest.raises(ValueError, match="does not hold resnet50 weights"):
        models.build("fcos_resnet50", 2, tmp_path / "resnet18.safetensors")


@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_gives_the_maps_that_it_declares(name):
    config = models.ModelConfig(name=name, num_classes=1, backbone=name)
    options = BuildOptions(frozen_norm=False, norm_eps=1e-5, frozen_stages=0)
    with torch.device("meta"):
        images, wanted = torch.empty(2, 3, 64, 128), range(len(config.body.strides))
        maps = config.body.build(options, wanted)(images)
        if config.body.is_vit:
            maps = config.body.neck(wanted)(maps, images)
    shapes = [level.shape[1:] for level in (maps.values() if config.body.has_pyramid else [maps])]
    declared = zip(config.body.channels, config.body.strides, strict=True)
    assert shapes == [(channels, 64 // stride, 128 // stride) for channels, stride in declared]


def test_vgg16s_classifier_starts_the_box_head(tmp_path):
    model = toy.build("faster_rcnn_vgg16", 2, roi={"width": 8})
    weights = {key: torch.rand_like(value) for key, value in model.backbone.state_dict(prefix="features.").items()}
    weights |= {"pre_logits.fc1.weight": torch.rand(8, 512, 7, 7), "classifier.3.bias": torch.rand(8)}
    save_file(weights, tmp_path / "vgg16.safetensors")
    models.load_backbone(model, tmp_path / "vgg16.safetensors")
    assert torch.equal(model.backbone[28].weight, weights["features.28.weight"])
    assert torch.equal(model.roi_heads.box_head.fc6.weight, weights["pre_logits.fc1.weight"].flatten(1))
    assert torch.equal(model.roi_heads.box_head.fc7.bias, weights["classifier.3.bias"])


def test_bad_arguments():
    pytest.importorskip("pydantic")
    for call, message in [
        (lambda: models.build("yolo", 2), "there is no model"),
        (lambda: models.build("fcos_tiny", 2, backbone="vgg16"), "FCOS needs maps at strides"),
        (lambda: models.build("fcos_tiny", 2, fcos=tridet.ops.FCOSConfig(nms_threshold=60)), "nms_threshold"),
        (lambda: models.build("fcos_tiny", 0), "num_classes"),
        (lambda: models.build("fcos_tiny", 2, fcos={"centre_radius": 1}), "try center_radius"),
        (lambda: models.build("fcos_tiny", 2)(Batch.from_lists([torch.rand(3, 64, 64)] * 2)), "no targets"),
        (lambda: Batch.from_lists([torch.rand(8, 8, 3)]), r"must be \[3, H, W\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
