"""Every case runs without a GPU, at a small size, and the contenders in a whole step do the same work."""

import dataclasses
import sys
from unittest.mock import patch

import pytest
import torch
import torchvision
from torch.utils._pytree import tree_leaves

from bench import ROOT, learning
from bench.case import all_cases
from bench.cases import export, steps
from bench.detectors import OWN_FAMILIES, score_as_if_trained, stock_model
from bench.isolation import run_command
from tridet.diagnostics.agreement import assert_agree

CPU = torch.device("cpu")
LARGEST = {
    "images": 2, "size": (64, 96), "boxes": 7, "channels": 8, "rois": 4, "rows": 30, "columns": 20, "count": 50,
    "min_size": 64, "max_size": 96, "changing_sizes": 2, "masks": 4,
}  # fmt: skip


def small_runs():
    """Each contender of each case, except those that capture a CUDA graph, once for each size that is left."""
    runs = {}
    for case in [case for case in all_cases() if case.stage != "export"]:  # which takes minutes: one is tested below
        parameters = {
            key: min(value, LARGEST[key]) if key in LARGEST else value for key, value in case.parameters.items()
        }
        small = dataclasses.replace(case, parameters=parameters)
        for contender in (*(() if case.graphs else case.variants), *case.gpu, *case.cpu):
            name = small.name.removesuffix(" with capture=True")  # its peers are those of other cases
            runs[f"{name}, {small.size}: {contender}"] = small, contender
    return [pytest.param(*runs[name], id=name) for name in sorted(runs)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:tridet")
@pytest.mark.parametrize(("case", "contender"), small_runs())
def test_a_case_runs_at_a_small_size(case, contender):
    if case.stage == "loader" and contender == "torchvision":
        pytest.importorskip("pycocotools")
    # Dynamo traces the ops, but generates no code. Tracing whole models would take minutes.
    stance = {"stance": "default", "force_backend": "eager"} if case.stage == "ops" else {"stance": "force_eager"}
    with torch.compiler.set_stance(**stance):
        results = case.make_call(contender, CPU)()
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    assert any(tensor.any() for tensor in tensors)
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.slow
@pytest.mark.parametrize("family", OWN_FAMILIES)
def test_every_contender_detects_the_same_in_images_that_need_resizing(family):
    case = steps.case(family, training=False, images=1, size=(96, 128), dtype=torch.float32)
    images = [torch.rand(3, 48, 64, generator=torch.Generator().manual_seed(0))]
    [expected], *others = (case.make_call(name, CPU).func(images, None) for name in ("torchvision", *case.variants))
    assert len(expected["boxes"]) > 0
    for [detections] in others:
        assert_agree(detections["boxes"], expected["boxes"])
        assert_agree(detections["scores"], expected["scores"])


@pytest.mark.slow
def test_both_exported_files_detect_what_the_model_does():
    pytest.importorskip("onnxscript")
    pytest.importorskip("torch", minversion="2.14")
    case = dataclasses.replace(export.CASES[0], parameters={"size": (240, 320)})
    expected, *others = (case.make_call(name, CPU)() for name in (export.PEER, *case.variants))
    assert len(expected[0]) > 0
    for outputs in others:
        for field, expected_field in zip(outputs, expected, strict=True):
            assert_agree(field[:20], expected_field[:20], tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*OWN_FAMILIES, "retinanet"])
def test_as_many_candidates_reach_nms_as_were_asked_for(family):
    torch.manual_seed(0)
    options = {"rpn_post_nms_top_n_test": 100} if family == "faster_rcnn" else {}
    model = stock_model(family, min_size=96, max_size=128, **options)
    image = torch.rand(3, 96, 128)
    score_as_if_trained(model, image, candidates=40)
    with patch.object(torchvision.ops.boxes, "batched_nms", wraps=torchvision.ops.batched_nms) as nms, torch.no_grad():
        model([image])
    assert 20 <= len(nms.call_args.args[0]) <= 80


def test_a_true_positive_is_a_close_box_of_its_class_among_the_best():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]])
    target = {"boxes": boxes, "labels": torch.tensor([0, 1, 2])}
    shifts = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [4, 0, 4, 0]])
    detections = {"boxes": torch.cat([boxes + shifts, boxes]), "labels": torch.tensor([0, 2, 2, 0, 1, 2])}
    assert learning.count_true_positives(detections, target) == 1


@pytest.mark.slow
@pytest.mark.parametrize("model", ["fcos_tiny", "faster_rcnn_tiny"])
def test_the_check_of_learning_fails_a_model_that_has_not_learnt(model, monkeypatch):
    monkeypatch.setattr(learning, "VALIDATION_IMAGES", learning.BATCH)
    assert learning.main([model, "--steps", "1"]) == 1


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="needs Linux without a GPU")
@pytest.mark.parametrize(
    ("module", "rows"),
    [("host_time", ["fcos accelerated inference changing", "drop-in box_iou forward and"]), ("counts", ["RoIAlign"])],
)
def test_the_commands_that_need_no_gpu_give_their_rows(module, rows, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    pytest.importorskip("triton")
    output = run_command([sys.executable, "-m", f"bench.{module}", *rows], limit=900, cwd=ROOT)
    assert all(row in output for row in rows)


def test_changing_sizes_are_padded_to_different_sizes():
    for largest, count in (((800, 1344), 8), ((256, 320), 4)):
        padded = {(-(-height // 32), -(-width // 32)) for height, width in steps.image_sizes(largest, count)}
        assert len(padded) == count


@pytest.mark.slow
def test_the_case_of_100_masks_gives_100_masks():
    case = steps.on_cpu("mask_rcnn", training=False, options={"masks": 100})
    [detections] = case.make_call("accelerated", CPU)()
    assert len(detections["masks"]) == 100
