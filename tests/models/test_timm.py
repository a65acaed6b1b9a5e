"""timm's models as backbones, against the same models as timm runs them. Nothing is downloaded."""

import copy
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import tridet
from tests.support import stock, toy
from tests.support.compare import assert_same_training, losses_and_gradients
from tridet import Batch, models
from tridet.cli import main
from tridet.data import make_shapes
from tridet.exporting import writing as exporting
from tridet.fusion.swap import unswap_all
from tridet.models.backbones import catalog as backbones
from tridet.runtime.settings import merged
from tridet.training import TrainStep, make_optimizer, train

timm = pytest.importorskip("timm")

SLOW = ["resnet18", "mobilenetv3_large_100", "swin_tiny_patch4_window7_224", "hrnet_w18_small", "xception41"]
# test_mambaout gives NHWC. The others cover timm's ways of taking maps: by rewriting, by hooks, and a model's own.
QUICK = ["test_resnet", "test_efficientnet", "test_convnext", "test_mambaout", "regnetx_002", "mobilenetv3_small_050"]
EACH = pytest.mark.parametrize("name", [*QUICK, *[pytest.param(name, marks=pytest.mark.slow) for name in SLOW]])
FAMILIES = pytest.mark.parametrize("family", toy.OPTIONS)


def detector(name, family="fcos_tiny", pretrained=False, **options):
    """`models.build`, with small heads and without pydantic."""
    options = merged(toy.OPTIONS[family], {"backbone": f"timm/{name}", **options})
    model = models.from_config(models.configure(family, stock.CLASSES, pretrained).with_options(options))
    if pretrained:
        models.load_backbone(model, pretrained)
    return model


def classifier_file(name, folder):
    weights = stock.unsettle(timm.create_model(name)).state_dict()
    save_file(weights, folder / f"{name}.safetensors")
    return folder / f"{name}.safetensors"


def trained(model):
    return {name for name, parameter in model.backbone.body.net.named_parameters() if parameter.requires_grad}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Stands for Hugging Face: it has the files that `classifier_file` has put in `tmp_path`."""

    def download(repo_id, filename, **options):
        file = tmp_path / f"{repo_id.removeprefix('timm/').partition('.')[0]}.safetensors"
        if not file.exists():
            raise ConnectionError
        return str(file)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)


@EACH
@pytest.mark.parametrize("downloaded", [True, False])
def test_a_pretrained_body_gives_timms_maps_even_in_training(name, downloaded, tmp_path, caplog):
    name = name.replace("test_mambaout", "mambaout_femto")  # which has published weights
    file = classifier_file(name, tmp_path)
    model = detector(name, "faster_rcnn_tiny", downloaded or file).train()
    assert not caplog.records
    for part in model.modules():
        if isinstance(part, timm.layers.DropPath):
            part.eval()
    own = timm.create_model(name, pretrained=True, features_only=True).eval()
    settings = timm.data.resolve_data_config(model=own)
    pixels = torch.rand(3, 224, 224)
    expected = own(
        (pixels[None] - torch.tensor(settings["mean"]).view(3, 1, 1)) / torch.tensor(settings["std"]).view(3, 1, 1)
    )
    if getattr(own, "output_fmt", "NCHW") == "NHWC":
        expected = [level.permute(0, 3, 1, 2) for level in expected]
    seen = []
    model.backbone.body.register_forward_hook(lambda module, inputs, maps: seen.extend(maps.values()))
    model.features(Batch.from_lists([pixels]))
    torch.testing.assert_close(seen, expected[-4:], rtol=1e-3, atol=1e-4)


@EACH
@FAMILIES
def test_every_parameter_that_trains_gets_a_gradient(name, family, device):
    model = detector(name, family).to(device, memory_format=torch.channels_last)
    losses, gradients = losses_and_gradients(model, Batch.from_lists(*stock.batch(device)))
    assert all(loss.isfinite() for loss in losses.values())
    assert all(gradient is not None for gradient in gradients.values())
    assert any(key.startswith("backbone.body.") for key in gradients)
    assert model.predict(Batch.from_lists([torch.rand(3, 1, 33, device=device)])).counts.shape == (1,)


def test_data_parallel_waits_for_no_layer_that_feeds_no_map():
    """HRNet has layers that feed only the map at stride 4, which FCOS does not take."""
    model = detector("hrnet_w18_small")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        step = TrainStep(model, make_optimizer(model), process_group=dist.group.WORLD)
        for _ in range(2):  # DistributedDataParallel raises at the second step if a gradient did not come
            step(Batch.from_lists(*stock.batch("cpu")))
    finally:
        dist.destroy_process_group()


def test_a_map_that_misses_cells_is_left_out():
    """Xception's stem is unpadded, so that its map at stride 4 is one cell short."""
    assert detector("legacy_xception").config.body.strides == (8, 16, 32)
    with pytest.raises(ValueError, match=r"strides \(8, 16, 32, 64\), so rpn.anchor_sizes needs 4"):
        detector("legacy_xception", "faster_rcnn_tiny")


@EACH
def test_the_kernels_equal_the_unfused_model(name, kernels, device):
    model = stock.unsettle(detector(name, frozen_norm=True, fpn_channels=8, group_norm=False)).to(device).eval()
    plain = copy.deepcopy(model)
    unswap_all(plain)
    batch = Batch.from_lists(*stock.batch(device, 1))
    with tridet.backend("triton"):
        actual = losses_and_gradients(model, batch)
    with tridet.backend("torch"):
        expected = losses_and_gradients(plain, batch)
        exact = losses_and_gradients(copy.deepcopy(plain).double(), batch)
    assert_same_training(actual, expected, exact=exact)
    assert all(not type(part).__module__.startswith("tridet") for part in model.backbone.body.net.modules())


@pytest.mark.parametrize("stages", range(6))
def test_stages_and_norms_are_frozen_as_in_torchvisions_resnet(stages):
    ours = toy.model(backbone="resnet18", frozen_norm=True, frozen_stages=stages).backbone.body
    expected = {name for name, parameter in ours.named_parameters() if parameter.requires_grad}
    assert trained(detector("resnet18", frozen_norm=True, frozen_stages=stages)) == expected


def test_a_stem_of_stride_4_is_the_first_stage():
    everything, without_stem, later = (trained(detector("test_convnext", frozen_stages=count)) for count in range(3))
    assert {name.partition(".")[0] for name in everything - without_stem} == {"stem_0", "stem_1"}
    assert {name.partition(".")[0] for name in without_stem - later} == {"stages_0"}


@pytest.mark.slow
def test_hrnets_fine_map_does_not_freeze_the_whole_network():
    assert any(name.startswith("stage3") for name in trained(detector("hrnet_w18_small", frozen_stages=2)))


@pytest.mark.parametrize("frozen", [True, False])
def test_only_frozen_norms_keep_their_statistics(frozen):
    model = detector("test_efficientnet", frozen_norm=frozen).eval().train()
    batch = Batch.from_lists(*stock.batch("cpu"))
    model.predict(batch)
    model(batch)
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]
    assert {bool(norm.running_mean.any()) for norm in norms} == {not frozen}


@pytest.mark.slow
@torch.no_grad()
def test_attention_biases_are_not_kept_from_an_earlier_evaluation():
    """The moving average of the weights changes like this, and is only ever evaluated."""
    model = detector("tiny_vit_5m_224").eval()
    batch = Batch.from_lists(*stock.batch("cpu", 1))
    model.features(batch)
    for name, parameter in model.named_parameters():
        if name.endswith("attention_biases"):
            parameter.normal_()
    torch.testing.assert_close(model.features(batch), model.eval().features(batch), rtol=0, atol=0)


def test_the_normalisation_is_the_backbones_unless_it_is_given():
    config = models.configure("fcos_tiny", 1)
    own = config.with_options({"backbone": "timm/test_resnet", "image_std": (1, 1, 1)})
    assert (own.image_mean, own.image_std) == ((0.5, 0.5, 0.5), (1, 1, 1))
    assert own.with_options({"backbone": "timm/test_resnet"}) == own
    assert own.with_options({"backbone": "resnet18"}) == config


def test_examining_a_model_draws_no_random_number_and_works_in_any_mode(monkeypatch):
    monkeypatch.setattr(backbones, "_from_timm", {})
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        backbones.find_backbone("timm/test_resnet")
    assert torch.equal(torch.get_rng_state(), before)
    assert "conv1.0.weight" in trained(detector("test_resnet"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("eva02_tiny_patch14_224", {}, "needs maps at strides 8, 16 and 32, and timm/eva02.* has them only at 14"),
        ("efficientformerv2_s0", {}, "is made for one image size"),
        ("resnett18", {}, "no model 'resnett18'; try timm/resnet18"),
        ("hf-hub:timm/resnet18.a1_in1k", {}, "has no model"),
        ("resnet18.newest", {}, "no weights 'resnet18.newest'; it has .*resnet18.a1_in1k"),
        ("test_resnet", {"norm_eps": 0.1}, "norm_eps cannot be set"),
        ("starnet_s050", {"pretrained": True}, "timm has no pretrained weights"),
    ],
)
def test_a_refusal_has_its_cause(name, options, message):
    with pytest.raises(ValueError, match=message):
        detector(name, **options)


def test_weights_that_cannot_be_had(tmp_path):
    with pytest.raises(OSError, match="could not download the backbone timm/test_resnet"):
        detector("test_resnet", pretrained=True)
    with pytest.raises(ValueError, match="does not hold timm/test_resnet weights: it lacks"):
        detector("test_resnet", pretrained=classifier_file("test_convnext", tmp_path))
    with pytest.raises(FileNotFoundError, match="pass backbone='timm/test_resnet'"):
        models.build("fcos_tiny", 2, "timm/test_resnet")


def test_without_timm_the_error_names_the_extra(tmp_path, monkeypatch):
    models.save(detector("test_resnet"), tmp_path / "model.safetensors")
    monkeypatch.setattr(backbones, "_from_timm", {})
    monkeypatch.setitem(sys.modules, "timm", None)
    for call in (lambda: detector("test_resnet"), lambda: models.load(tmp_path / "model.safetensors")):
        with pytest.raises(ImportError, match=r"pip install 'tridet\[timm\]'"):
            call()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("tridet.training.run.folder.plot_curves", lambda log, path: path.write_text(""))
    data = make_shapes(tmp_path / "shapes", train=8, val=2, size=(48, 64))
    sizes = {"min_size": 48, "max_size": 64, "batch_size": 2, "accumulate": 2, "steps": 4, "workers": 0}
    return {"data": str(data), "out": str(tmp_path / "run"), "eval_every": 0, "device": "cpu", **sizes}


@FAMILIES
def test_a_run_resumes_exactly_and_loads_without_the_hub(family, run, tmp_path):
    file = classifier_file("test_efficientnet_gn" if family == "fcos_tiny" else "test_efficientnet", tmp_path)
    options = {key: value for key, value in toy.OPTIONS[family].items() if key != "backbone"}
    run |= {"model": family, "backbone": f"timm/{file.stem}", "model_options": options}
    whole = train(**run | {"out": str(tmp_path / "whole")}).model
    train(**run | {"stop_after": 2})
    first = timm.models.load_state_dict(str(file))
    file.unlink()
    train(**run, resume=True)
    loaded = models.load(run["out"])
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)
    body = loaded.backbone.body.net.state_dict()
    changed = {key for key, value in body.items() if not torch.equal(value, first[key])}
    assert changed == trained(loaded) != set()
    assert loaded.config.image_mean == timm.get_pretrained_cfg(file.stem).mean
    assert len(tridet.detect(loaded, [np.zeros((40, 70, 3), np.uint8)])) == 1


def test_the_backbone_flag_says_what_it_takes(run, capsys):
    pytest.importorskip("pydantic")
    for flags, message in [
        (["--backbone", "mobilenetv3_large_100"], "or timm/NAME"),
        (["--model-options", "backbone=mobilenetv3_large_100"], "or timm/NAME"),
        (["--backbone", "resnet34", "--model-options", "backbone=timm/test_resnet"], "model options choose"),
    ]:
        assert main(["train", "--data", run["data"], "--out", run["out"], *flags]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [("test_efficientnet", None), ("test_mambaout", (1, 64, 96))])
def test_export_to_onnx(name, shape, tmp_path):
    """`export` compares the file's detections with the model's."""
    pytest.importorskip("onnxscript")
    if shape is None and torch.__version__ < exporting.ANY_SIZE_NEEDS:
        pytest.skip("needs a newer PyTorch")
    model = stock.unsettle(detector(name, min_size=64, max_size=128, fcos={"score_threshold": 0.0}))
    nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.1)
    assert models.export(model, tmp_path / "model.onnx", fixed_shape=shape) > 0


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.onnx", "model.pt2"])
def test_a_backbone_that_pads_by_the_images_size_needs_a_fixed_shape(file, tmp_path):
    pytest.importorskip("onnxscript")
    with pytest.raises(ValueError, match="give a fixed shape"):
        models.export(detector("tf_mobilenetv3_small_minimal_100"), tmp_path / file)
