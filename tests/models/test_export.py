"""Exported files, against `detect`. Tracing takes seconds, so each test asks much of one file."""

import importlib.util
import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image

import tridet
from tests.support import toy
from tests.support.processes import ROOT
from tridet.cli import main
from tridet.data.loading.sampling import resized
from tridet.diagnostics.agreement import assert_agree
from tridet.exporting import writing as exporting
from tridet.exporting.deployed import OUTPUTS, AnySize, _resized
from tridet.models.backbones.catalog import BACKBONES, Backbone
from tridet.models.presets import PRESETS
from tridet.runtime.torch_internals import map_rows

NAMES = ("cat", "Ünïcode", 'a "quoted" one')
INPUT = {"min_size": 64, "max_size": 160, "image_mean": (128 / 255,) * 3, "image_std": (0.01,) * 3}
# Sizes at which resizing is exact or absent, so that no rounding decides which boxes win. None is traced.
SIZES = ((64, 64), (64, 150), (97, 64), (32, 50), (1, 160), (160, 1))
WIDE = {"single_level": 8, "fpn_channels": 128}  # enough for Winograd's algorithm, in the pyramid's convolution
any_size = pytest.mark.skipif(torch.__version__ < exporting.ANY_SIZE_NEEDS, reason="needs a newer PyTorch")
needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxscript"), reason="needs the export extra")


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


GREY = np.full((64, 80, 3), 128, dtype=np.uint8)


def fcos(preset=None, **options):
    """It finds boxes in noise, and none in `GREY`, which it normalises to zeros."""
    model = toy.model("fcos_tiny", 3, preset, **INPUT | {"tower_depth": 0} | options).eval()
    head = model.head
    with torch.no_grad():
        head.classification_head.cls_logits.weight.mul_(10 if model.config.single_level else 4)
        if not head.has_bins:
            head.regression_head.bbox_reg.bias.fill_(2)
    model.class_names, model.threshold = NAMES, 0.37
    return model


def faster_rcnn(**options):
    model = toy.model("faster_rcnn_tiny", 3, **INPUT | options).eval()
    with torch.no_grad():
        model.roi_heads.box_predictor.cls_score.weight.mul_(6)
        model.roi_heads.box_predictor.cls_score.bias[0] = 4
    model.class_names = NAMES
    return model


def opened(file):
    """A function from pixels to the outputs, and the metadata, as the manual gets them."""
    if file.suffix == ".pt2":
        extra = {"class_names": "", "threshold": "", "pixel_range": ""}
        program = torch.export.load(file, extra_files=extra).module()
        return lambda pixels: program(torch.from_numpy(pixels)), extra
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    extra = session.get_modelmeta().custom_metadata_map
    name = {3: "image", 4: "images"}
    return lambda pixels: list(map(torch.from_numpy, session.run(OUTPUTS, {name[pixels.ndim]: pixels}))), extra


def assert_same(outputs, detections):
    for name, output in zip(OUTPUTS, outputs, strict=True):
        assert_agree(output, detections[name], tolerance=2e-4, name=name)


def assert_detects_alike(model, file):
    run, metadata = opened(file)
    assert (tuple(json.loads(metadata["class_names"])), json.loads(metadata["threshold"])) == (NAMES, model.threshold)
    assert json.loads(metadata["pixel_range"]) == model.config.pixel_range
    assert str(ROOT).encode() not in file.read_bytes()
    images = [*(noise(*size) for size in SIZES), GREY]
    expected = tridet.detect(model, images)
    for image, detections in zip(images, expected):
        assert_same(run(image), detections)
    assert all(len(detections["boxes"]) > 1 for detections in expected[:3])
    assert len(expected[-1]["boxes"]) == 0


def assert_converts_to_float16(file, pixels):
    """An untrained model has many near ties, so only most of its best detections stay."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted = file.with_name("float16.onnx")
    onnx.save(convert_float_to_float16(onnx.load(file), keep_io_types=True), converted)
    (boxes, scores, labels), (half_boxes, _, half_labels) = (opened(path)[0](pixels) for path in (file, converted))
    best = scores.flatten().argsort(descending=True)[:10]
    same_box = torchvision.ops.box_iou(boxes.view(-1, 4)[best], half_boxes.view(-1, 4)) > 0.95
    assert (same_box & (labels.flatten()[best, None] == half_labels.flatten())).any(1).float().mean() >= 0.8


@any_size
@pytest.mark.slow
def test_the_command_writes_a_program_that_detects_alike(tmp_path, capsys):
    model = fcos(single_level=8)
    tridet.save(model, tmp_path / "model.safetensors")
    assert main(["export", "--checkpoint", str(tmp_path), "--out", str(tmp_path / "model.pt2")]) == 0
    assert re.search(r"agrees with the model on [1-9]", capsys.readouterr().out)
    assert_detects_alike(model, tmp_path / "model.pt2")


@pytest.mark.slow
@pytest.mark.parametrize("preset", [preset for preset in PRESETS if preset not in ("improved", "dynamic_k")])
@any_size
def test_each_kind_of_fcos_head_exports(preset, tmp_path):
    """The default is tested above, and that of `dynamic_k` is that of `atss`."""
    model = fcos(preset, **({} if preset == "torchvision" else {"single_level": 8}))
    tridet.export(model, tmp_path / "model.pt2")
    assert_detects_alike(model, tmp_path / "model.pt2")


@pytest.mark.slow
@needs_onnx
@pytest.mark.parametrize("kind", ["fcos", "align", "pool"])
@any_size
def test_an_onnx_file_detects_alike(kind, tmp_path, monkeypatch):
    import onnx

    def one_map(config, maps):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.MaxPool2d(16))

    monkeypatch.setitem(BACKBONES, "one map", Backbone(build=one_map, strides=(16,), channels=(8,), weights=""))
    pool = {"backbone": "one map", "size_multiple": 1, "rpn": {"anchor_sizes": ((16, 40),)}, "roi": {"pooling": "pool"}}
    model = fcos(**WIDE) if kind == "fcos" else faster_rcnn(**pool if kind == "pool" else {})
    tridet.export(model, tmp_path / "model.onnx")
    assert_detects_alike(model, tmp_path / "model.onnx")
    assert winograd_count(onnx.load(tmp_path / "model.onnx")) == 0
    assert_converts_to_float16(tmp_path / "model.onnx", noise(64, 150))


@pytest.mark.slow
@any_size
def test_the_manuals_lines_run_a_program_where_tridet_cannot_be_imported(tmp_path):
    model = faster_rcnn()
    tridet.export(model, tmp_path / "model.pt2")
    np.save(tmp_path / "image.npy", noise(64, 150))
    lines = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "export.md").read_text("utf-8"), re.S | re.M)[1]
    before = "import json, sys, numpy\nsys.modules.update(tridet=None, tridet_kernels=None)\n"
    script = f"{before}image = numpy.load('image.npy')\n{lines}torch.save((boxes, scores, labels), 'found.pt')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same(torch.load(tmp_path / "found.pt"), tridet.detect(model, noise(64, 150))[0])


@pytest.mark.slow
@needs_onnx
def test_a_fixed_graph_is_static_and_with_nms_gives_the_models_detections(tmp_path):
    import onnx

    model = fcos("task_aligned", fpn_channels=128)
    tridet.export(model, tmp_path / "model.onnx", fixed_shape=(2, 60, 90))
    written = onnx.load(tmp_path / "model.onnx")
    assert not {"NonMaxSuppression", "NonZero"} & {node.op_type for node in written.graph.node}
    assert winograd_count(written) == 0
    assert [node.op_type for node in written.graph.node if "images" in node.input] == ["Cast"]  # as TensorRT needs
    images = noise(120, 90).reshape(2, 60, 90, 3)
    assert_converts_to_float16(tmp_path / "model.onnx", images)
    expected = model.predict(tridet.Batch.from_lists(list(torch.from_numpy(images).permute(0, 3, 1, 2)))).to_list()
    for boxes, scores, labels, detections in zip(*opened(tmp_path / "model.onnx")[0](images), expected):
        kept = torchvision.ops.batched_nms(boxes, scores, labels, model.config.nms_threshold)
        kept = kept[labels[kept] >= 0][: model.config.max_detections]
        assert len(kept) > 1
        assert_same((boxes[kept], scores[kept], labels[kept]), detections)


@pytest.mark.parametrize("size", [(48, 61), (200, 333), (700, 90), (129, 128), (2, 900), (1, 1)])
def test_the_graph_resizes_as_detect_does(size, monkeypatch):
    model = fcos(single_level=8)
    batches = []
    features = model.features
    monkeypatch.setattr(model, "features", lambda batch: batches.append(batch) or features(batch))
    tridet.detect(model, Image.fromarray(noise(*size)))
    AnySize(model)(torch.from_numpy(noise(*size)))
    expected, actual = batches
    assert actual.image_sizes.tolist() == expected.image_sizes.tolist()
    assert torch.equal(actual.images, expected.images)


def test_integer_arithmetic_gives_the_loaders_sizes():
    sizes = np.random.default_rng(0).integers(1, 5000, (100, 2))
    halves = [(side, 2 * side) for side in range(700, 760)] + [(2 * side, 3 * side) for side in range(1, 60)]
    sizes = np.concatenate([sizes, halves])
    for limits in ((800, 1333), (333, 1335)):
        actual = torch.stack([_resized(sides, *limits) for sides in torch.from_numpy(sizes)])
        assert actual.tolist() == resized(sizes, *limits).tolist()


@needs_onnx
@any_size
def test_onnx_resizes_as_pytorch_does_but_for_rounding():
    import onnxruntime

    from tridet.exporting.onnx_ops import translations

    class Resize(torch.nn.Module):
        def forward(self, image, like):
            return F.interpolate(image[None].permute(0, 3, 1, 2), like.shape, mode="bilinear", antialias=True)

    program = torch.onnx.export(
        Resize().eval(),
        (torch.from_numpy(noise(20, 30)), torch.zeros(11, 13)),
        dynamic_shapes=[dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2,
        opset_version=18,
        custom_translation_table=translations(),
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    sides = [(1, 1), (1, 9), (7, 1), (64, 64), (375, 240), (90, 161), (33, 32), (1999, 17), (12, 700)]
    differences = []
    for (height, new_height), (width, new_width) in itertools.permutations(sides, 2):
        image, like = noise(height, width), torch.zeros(new_height, new_width)
        [actual] = session.run(None, {"image": image, "like": like.numpy()})
        expected = Resize()(torch.from_numpy(image), like).numpy()
        assert actual.shape == expected.shape
        differences.append(np.abs(actual.astype(int) - expected).ravel())
    assert np.concatenate(differences).max() <= 1
    assert np.concatenate(differences).mean() < 0.005


@needs_onnx
@any_size
def test_winograds_algorithm_takes_the_convolutions_that_it_suits_and_gives_pytorchs_results():
    import onnxruntime

    from tridet.exporting.onnx_ops import translations

    class Convolutions(torch.nn.ModuleList):
        def forward(self, level):
            return *(layer(level) for layer in self), self[0](level.repeat(2, 1, 1, 1))

    torch.manual_seed(0)
    usual = {"in_channels": 128, "out_channels": 136, "kernel_size": 3, "padding": 1}
    suited = [{}, {"bias": False}]
    others = [{"out_channels": 8}, {"kernel_size": 1}, {"stride": 2}, {"padding": (1, 2)}, {"groups": 2}]
    others.append({"dilation": 2, "padding": 2})
    layers = Convolutions(torch.nn.Conv2d(**usual | changes) for changes in suited + others).eval()
    model = torch.onnx.export(
        layers,
        (torch.zeros(1, 128, 9, 11),),
        dynamic_shapes=[dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)],
        opset_version=18,
        custom_translation_table=translations(winograd=True),
    ).model_proto
    assert winograd_count(model) == len(suited)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    layers.double().requires_grad_(False)
    for size in itertools.product((1, 2, 3, 4, 5, 8, 14), (1, 7)):
        level = torch.randn(1, 128, *size)
        for actual, expected in zip(session.run(None, {"level": level.numpy()}), layers(level.double()), strict=True):
            torch.testing.assert_close(torch.from_numpy(actual), expected.float())


@needs_onnx
def test_group_norms_and_merged_predictors_give_pytorchs_results():
    import onnxruntime

    from tridet.exporting.onnx_ops import merge_narrow_convolutions, translations

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = torch.nn.ModuleList([torch.nn.GroupNorm(4, 16, 0.1), torch.nn.GroupNorm(2, 16, affine=False)])
            usual = {"in_channels": 16, "out_channels": 4, "kernel_size": 3, "padding": 1, "bias": False}
            merged = [{}, {"out_channels": 1}, {"out_channels": 2}]
            others = [{"kernel_size": 1}, {"stride": 2}, {"bias": True}, {"groups": 2}, {"groups": 2}]
            self.layers = torch.nn.ModuleList(torch.nn.Conv2d(**usual | changes) for changes in merged + others)

        def forward(self, level):
            tower, other = (norm(level).relu() for norm in self.norms)
            return *(layer(tower) for layer in self.layers), self.layers[0](other)

    torch.manual_seed(0)
    head = Head().eval().requires_grad_(False)
    for vector in head.norms.parameters():
        vector.normal_()
    level = torch.randn(2, 16, 5, 7) + 3
    program = torch.onnx.export(head, (level,), opset_version=18, custom_translation_table=translations())
    merge_narrow_convolutions(program.model.graph)
    convolutions = sum(node.op_type == "Conv" for node in program.model.graph)
    assert convolutions == 9  # two norms, the three as one, five others, and one on the other map
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for actual, expected in zip(session.run(None, {"level": level.numpy()}), head(level), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected)


def winograd_count(model):
    """Its convolutions have a group for each of six points."""
    return sum(field.name == "group" and field.i == 6 for node in model.graph.node for field in node.attribute)


@pytest.mark.slow
@needs_onnx
@any_size
def test_the_command_writes_a_file_with_winograds_algorithm_that_detects_alike(tmp_path):
    import onnx

    model = fcos(**WIDE)
    tridet.save(model, tmp_path / "model.safetensors")
    file = tmp_path / "model.onnx"
    assert main(["export", "--checkpoint", str(tmp_path), "--out", str(file), "--winograd"]) == 0
    assert winograd_count(onnx.load(file)) == 1
    assert_detects_alike(model, file)


def fake_writer(monkeypatch, change=lambda boxes, scores, labels: (boxes, scores, labels)):
    def write(module, example, sizes, metadata, file):
        file.write_text(metadata["class_names"])
        return lambda pixels: change(*module(pixels))

    monkeypatch.setattr(exporting, "_write_program", write)


@pytest.mark.parametrize(
    "change",
    [
        lambda boxes, scores, labels: (boxes + 1, scores, labels),
        lambda boxes, scores, labels: (boxes, scores * 0.9, labels),
        lambda boxes, scores, labels: (boxes, scores, (labels + 1) % 3),
        lambda *outputs: [output[:0] for output in outputs],
        lambda boxes, scores, labels: (torch.cat([boxes, boxes + 9]), scores.repeat(2), labels.repeat(2)),
    ],
)
@any_size
def test_a_file_that_disagrees_does_not_replace_the_last_one(change, tmp_path, monkeypatch):
    model = fcos(single_level=8)
    file = tmp_path / "model.pt2"
    fake_writer(monkeypatch)
    assert tridet.export(model, file) < tridet.export(model, file, check_images=noise(64, 64))
    before = file.read_bytes()
    model.class_names = ("a", "b", "c")
    fake_writer(monkeypatch, change)
    with pytest.raises(ValueError, match="is not kept"):
        tridet.export(model, file)
    assert file.read_bytes() == before
    assert {entry.name for entry in tmp_path.iterdir()} == {"model.pt2", ".tridet-outputs"}


@any_size
def test_mistakes_are_refused_before_any_tracing(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.delattr(AnySize, "forward")
    model = fcos().train()
    (tmp_path / "mine[1].pt2").write_text("precious")
    with pytest.raises(FileExistsError, match="not as tridet wrote it"):
        tridet.export(model, tmp_path / "mine[1].pt2")
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        tridet.export(model, tmp_path / "model.engine")
    for shape in ((0, 64, 64), (1, 64.0, 64), 64):
        with pytest.raises(ValueError, match="fixed shape"):
            tridet.export(model, tmp_path / "model.pt2", fixed_shape=shape)
    with pytest.raises(ValueError, match=r"Winograd.*ONNX.*model\.pt2"):
        tridet.export(model, tmp_path / "model.pt2", winograd=True)
    with pytest.raises(ValueError, match=r"Winograd.*fixed shape"):
        tridet.export(model, tmp_path / "model.onnx", fixed_shape=(1, 64, 64), winograd=True)
    cut = tmp_path_factory.mktemp("photos") / "cut.jpg"
    Image.fromarray(noise(200, 200)).save(cut)
    cut.write_bytes(cut.read_bytes()[:2000])
    with pytest.raises(ValueError, match="cannot read the image"):
        tridet.export(model, tmp_path / "model.pt2", check_images=cut)
    with pytest.raises(ValueError, match="is missing"):
        tridet.export(model, tmp_path / "model.pt2", check_images=tmp_path / "absent.jpg")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"onnxscript.*tridet\[export\]"):
        tridet.export(model, tmp_path / "model.onnx")
    assert all(module.training for module in model.modules())
    assert [entry.name for entry in tmp_path.iterdir()] == ["mine[1].pt2"]


@any_size
@pytest.mark.slow
@needs_onnx
def test_a_file_with_tiles_gives_what_detect_does(tmp_path):
    model = fcos(single_level=8, max_size=64, tile_size=64, agnostic_nms=True)
    tridet.export(model, tmp_path / "model.onnx")
    run, _ = opened(tmp_path / "model.onnx")
    for pixels in (noise(40, 50), noise(64, 128), noise(128, 128), GREY):
        [expected] = tridet.detect(model, pixels, max_detections=100)
        boxes, scores, labels = map(torch.as_tensor, run(pixels))
        assert (len(boxes) == 0) == (pixels is GREY)
        assert torch.equal(labels, expected["labels"])
        torch.testing.assert_close((boxes, scores), (expected["boxes"], expected["scores"]), atol=2e-3, rtol=0)


@any_size
def test_a_programs_loop_may_have_weights_constants_and_sizes_that_it_reads(tmp_path):
    class Looping(torch.nn.Linear):
        def forward(self, sizes):
            return map_rows(self, self.row, [sizes], sizes)[0]

        def row(self, size, _):
            ones = torch.ones(torch.sym_sum([*size.tolist(), 1]))
            return [ones.sum() * self.bias + torch.tensor([1.0, 2.0])]

    module, sizes = Looping(1, 2).requires_grad_(False), torch.tensor([[1, 2], [3, 4], [0, 7]])
    run = exporting._write_program(module, sizes, None, {}, tmp_path / "loop.pt2")
    assert torch.equal(run(sizes.flip(0)), module(sizes.flip(0)))
