"""Exported files as people deploy them, by the manual's own lines: converted, quantised, padded, with many classes."""

import re

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import tridet
from tests.models.test_export import any_size, needs_onnx
from tests.support import toy
from tests.support.processes import ROOT
from tridet.data import load_dataset, make_shapes
from tridet.reference.detections import exported_nms
from tridet.reference.rois.roi_align import LevelRule, choose_levels

FIRST_LABEL = 77  # of 80 classes, since the higher a class, the more an offset for it would round its boxes
MIN_SCORE = 0.4


def run_manual(page, word, **names):
    """Run the page's first example that has this word, and return its variables."""
    examples = re.findall(r"^```py\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)
    exec(next(example for example in examples if word in example), names)
    return names


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model with GroupNorm that knows four photos by heart, and a folder with them and with its ONNX file."""
    folder = tmp_path_factory.mktemp("deployed")
    split = load_dataset(make_shapes(folder / "shapes", train=4, val=1, size=(64, 96))).split("train")
    (folder / "photos").mkdir()
    photos, targets = [], []
    for index in range(len(split)):
        Image.open(split.file(index)).save(folder / "photos" / f"{index}.jpg", quality=95)
        photos.append(np.array(Image.open(folder / "photos" / f"{index}.jpg")))
        boxes, labels = map(torch.from_numpy, split.objects(index))
        targets.append({"boxes": boxes, "labels": labels + FIRST_LABEL})
    torch.manual_seed(0)
    model = toy.model("fcos_tiny", 80, "improved", min_size=64, max_size=128, single_level=8)
    batch = tridet.Batch.from_lists([torch.from_numpy(photo).permute(2, 0, 1) for photo in photos], targets)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        sum(model(batch).values()).backward()
        optimizer.step()
    tridet.export(model.eval(), folder / "model.onnx")
    return model, photos, folder


def assert_same_objects(outputs, expected, min_iou):
    boxes, scores, labels = map(torch.as_tensor, outputs)
    boxes, labels = boxes[scores >= MIN_SCORE].float(), labels[scores >= MIN_SCORE]
    assert len(boxes) == len(expected["boxes"]) > 0
    iou, nearest = torchvision.ops.box_iou(expected["boxes"], boxes).max(1)
    assert iou.min() >= min_iou
    assert labels[nearest].tolist() == expected["labels"].tolist()


@pytest.mark.slow
@needs_onnx
@any_size
class TestTheManualsRecipes:
    @pytest.fixture(autouse=True)
    def in_the_folder(self, trained, monkeypatch):
        monkeypatch.chdir(trained[2])

    @pytest.mark.parametrize("page", ["README.md", "docs/export.md"])
    def test_a_photo_with_exif_rotation_gives_the_boxes_of_detect(self, trained, page):
        model, photos, _ = trained
        exif = Image.Exif()
        exif[0x0112] = 6  # the viewer turns it clockwise
        Image.fromarray(np.rot90(photos[0])).save("photo.jpg", quality=95, exif=exif)
        names = run_manual(page, "InferenceSession")
        [expected] = tridet.detect(model, "photo.jpg", min_score=MIN_SCORE)
        assert_same_objects((names["boxes"], names["scores"], names["labels"]), expected, 0.999)

    def test_float16_and_int8_find_the_same_objects_in_small_and_large_images(self, trained):
        import onnxruntime

        model, photos, folder = trained
        Image.fromarray(photos[0]).save("photo.jpg")
        run_manual("docs/export.md", "quantize_static", **run_manual("docs/export.md", "InferenceSession"))
        images = [*photos, np.array(Image.fromarray(photos[0]).resize((3840, 2560)))]
        expected = tridet.detect(model, images, min_score=MIN_SCORE)
        for name, min_iou, size in (("float16.onnx", 0.99, 0.7), ("int8.onnx", 0.9, 0.6)):
            assert (folder / name).stat().st_size < size * (folder / "model.onnx").stat().st_size
            session = onnxruntime.InferenceSession(name)
            for image, detections in zip(images, expected):
                assert_same_objects(session.run(None, {"image": image}), detections, min_iou)

    def test_no_size_or_index_comes_from_a_float(self, trained):
        """onnxruntime computes much of a float16 file in float32 on a CPU, which would hide one."""
        import onnx

        graph = onnx.shape_inference.infer_shapes(onnx.load("model.onnx")).graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        casts = [
            node for node in graph.node if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.INT64
        ]
        assert {types[node.input[0]] for node in casts} == {onnx.TensorProto.BOOL}

    def test_photos_padded_to_a_fixed_shape_give_the_same_objects(self, trained):
        import onnxruntime

        model, photos, _ = trained
        tridet.export(model, "batched.onnx", fixed_shape=(1, 192, 256))
        for photo, expected in zip(photos, tridet.detect(model, photos, min_score=MIN_SCORE)):
            names = run_manual("docs/export.md", "batched.onnx", np=np, onnxruntime=onnxruntime, image=photo)
            boxes, scores, labels = (torch.from_numpy(names[name][0]) for name in ("boxes", "scores", "labels"))
            kept = torchvision.ops.batched_nms(boxes.float(), scores, labels, model.config.nms_threshold)
            assert_same_objects((boxes[kept], scores[kept], labels[kept]), expected, 0.7)


def crowded_boxes(count, classes, seed):
    """Boxes on whole pixels, which float16 holds exactly, and their classes, from `FIRST_LABEL` up."""
    generator = torch.Generator().manual_seed(seed)
    corners = torch.randint(1200, 1230, (count, 2), generator=generator)
    boxes = torch.cat([corners, corners + torch.randint(20, 40, (count, 2), generator=generator)], 1)
    return boxes.float(), torch.randint(classes, (count,), generator=generator) + FIRST_LABEL


def torchvisions_survivors(boxes, groups, threshold, limit):
    ranks = torch.arange(len(boxes), dtype=torch.float64)
    return torchvision.ops.batched_nms(boxes.double(), -ranks, groups, threshold)[:limit].tolist()


@needs_onnx
@pytest.mark.slow
def test_onnx_nms_equals_torchvisions_in_float16_too_and_takes_each_box_about_once():
    import onnx
    import onnxruntime
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from tridet.exporting.onnx_ops import translations

    class NMS(torch.nn.Module):
        def forward(self, boxes, groups):
            return exported_nms.exported_survivors(boxes, groups, 0.4567, 50)

    model = torch.onnx.export(
        NMS().eval(),
        crowded_boxes(9, 2, 0),
        dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2,
        opset_version=18,
        custom_translation_table=translations(),
    ).model_proto
    for converted in (model, convert_float_to_float16(model, keep_io_types=True)):
        session = onnxruntime.InferenceSession(converted.SerializeToString())
        for seed, (count, classes) in enumerate([(0, 1), (1, 1), (40, 1), (300, 3), (5000, 1), (200, 400)]):
            boxes, groups = crowded_boxes(count, classes, seed)
            [actual] = session.run(None, {"boxes": boxes.numpy(), "groups": groups.numpy()})
            assert actual.tolist() == torchvisions_survivors(boxes, groups, 0.4567, 50)

    [nms] = [node for node in model.graph.node if node.op_type == "NonMaxSuppression"]
    model.graph.output.append(onnx.ValueInfoProto(name=nms.input[1]))
    inputs = {"boxes": crowded_boxes(4000, 1, 0)[0].numpy(), "groups": np.arange(4000) % 400}
    _, scores = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert scores.shape == (401, 1, 10)


@pytest.mark.parametrize(("count", "classes", "most"), [(0, 1, 0), (70, 1, 70), (3000, 1, 4200), (20_000, 400, 80)])
def test_a_programs_nms_equals_torchvisions_and_stops_at_its_limit(count, classes, most, monkeypatch):
    lengths = []
    nms = exported_nms._torchvision_nms
    monkeypatch.setattr(exported_nms, "_torchvision_nms", lambda *args: lengths.append(len(args[0])) or nms(*args))
    boxes, groups = crowded_boxes(count, classes, 0)
    actual = exported_nms.exported_survivors(boxes, groups, 0.2345, 20)
    assert actual.tolist() == torchvisions_survivors(boxes, groups, 0.2345, 20)
    assert sum(lengths) <= most


def test_a_roi_whose_area_overflows_float16_keeps_its_level():
    rois = torch.tensor([[0, 0, 0, side, side] for side in (0.5, 100, 150, 300, 500, 1300)])
    assert choose_levels(rois.half(), LevelRule(224, 4, 2, 5)).tolist() == [0, 0, 1, 2, 3, 3]
