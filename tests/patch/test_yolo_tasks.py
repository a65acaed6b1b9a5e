"""The losses for masks and poses, NMS and the `Conv` blocks, against Ultralytics itself."""

import copy
import functools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tridet
from bench.harness import yolo
from bench.harness.cost import count
from bench.harness.inputs import setting
from tests.support.yolo import HEADS, ULTRALYTICS, assert_same, results, write_data, write_model
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workloads.yolo import decoded_head
from tridet.patch import report
from tridet.patch.ultralytics import nms
from tridet.runtime.replay import replayed

pytestmark = [pytest.mark.filterwarnings("error:tridet"), *ULTRALYTICS]
TASKS = [
    ("yolo11n-seg", {}),
    ("yolov8n-seg", {"overlap_mask": False}),
    ("yolo11n-pose", {}),
    ("yolov8n-pose", {"data_kpt_shape": (5, 2)}),
]


@pytest.mark.parametrize(("name", "options"), TASKS)
def test_losses_and_gradients_are_ultralytics(name, options, device):
    network = yolo.network(name, 3, device, **options)
    theirs = network.init_criterion()
    # Where a box has too few scores above zero, `topk` picks among the zeros as it likes. tridet claims none of them.
    select = theirs.assigner.select_topk_candidates
    theirs.assigner.select_topk_candidates = lambda scores, **options: select(scores, **options) * (scores > 0)
    assert report(tridet.accelerate(network)).accelerated == ["criterion"]
    for seed in range(9):
        batch = {"boxes": (4, 0, 9)[seed % 3], "mask_stride": (4, 2, 8)[seed // 3]}
        assert_same(results(network.criterion, seed, **batch), results(theirs, seed, **batch))
    with torch.autocast(device.type, torch.bfloat16):
        half = results(network.criterion, dtype=torch.bfloat16, mask_stride=2)
    assert (half["losses"].dtype, half["gradient 2"].dtype) == (torch.float32, torch.bfloat16)
    assert_agree(half["losses"], results(theirs, mask_stride=2)["losses"], 2e-2)

    s = setting(device, images=16, size=(128, 128), dtype=torch.float16, boxes=20)
    preds, inputs = yolo.predictions(s, theirs)
    batch = yolo.labelled_batch(s, 3, theirs)
    with tridet.backend("triton"):
        cost = count(lambda: torch.autograd.grad(network.criterion(preds, batch)[0].sum(), inputs))
    assert (cost.launches <= 45, cost.syncs) == (True, 0)


def test_a_mask_loss_or_a_keypoint_loss_that_differs_is_declined(tmp_path, monkeypatch):
    losses = yolo.offline_ultralytics().utils.loss
    crop, similarity = losses.crop_mask, losses.KeypointLoss.forward
    monkeypatch.setattr(losses, "crop_mask", lambda masks, boxes: crop(masks, boxes.round()))
    monkeypatch.setattr(losses.KeypointLoss, "forward", lambda *own: similarity(*own[:-1], 0.53 * own[-1]))
    for task in ("segment", "pose"):
        with pytest.warns(UserWarning, match="criterion: its losses or their gradients differ"):
            tridet.accelerate(yolo.offline_ultralytics().YOLO(write_model(tmp_path, HEADS[task]), task=task))


def test_tf32_does_not_make_the_mask_loss_differ(tmp_path, monkeypatch):
    def as_tf32(factor):
        return factor.half().float() if factor.dtype == torch.float32 else factor

    def einsum(equation, *factors, exact=torch.einsum):
        return exact(equation, *map(as_tf32, factors))

    ultralytics = yolo.offline_ultralytics()
    monkeypatch.setattr(ultralytics.utils.loss, "torch", SimpleNamespace(**vars(torch) | {"einsum": einsum}))
    model = ultralytics.YOLO(write_model(tmp_path, HEADS["segment"]), task="segment")
    assert "criterion" in report(tridet.accelerate(model)).accelerated


@pytest.mark.parametrize(
    ("task", "head", "reason"),
    [
        ("segment", "Segment26, [nc, 32, 16]", "it is a SegmentLoss26"),
        ("pose", "Pose26, [nc, [2, 3]]", "it is a PoseLoss26"),
        ("obb", "OBB, [nc, 1]", "it is a v8OBBLoss.*nms: its boxes are rotated"),
    ],
)
def test_other_rules_are_declined(task, head, reason, tmp_path):
    with pytest.warns(UserWarning, match=reason):
        tridet.accelerate(yolo.offline_ultralytics().YOLO(write_model(tmp_path, head, end2end=True), task=task))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nms_gives_ultralytics_bits(dtype, backend, device):
    theirs = yolo.offline_ultralytics().utils.nms.non_max_suppression
    outputs = decoded_head(setting(device, images=2, size=(64, 64), dtype=dtype), 80, extras=2, mean_logit=-6)
    outputs[1, 9, :40] = 0.3  # the threshold, as this dtype has it
    for keywords in (
        {"multi_label": True, "max_det": 50},
        {"agnostic": True, "classes": [5, *range(40, 80)]},
        {"classes": 79, "conf_thres": 0.01, "multi_label": True},
        {"classes": range(40), "max_det": 9},
        {"classes": np.arange(40), "max_det": 9},
    ):
        keywords = {"conf_thres": 0.3, "iou_thres": 0.2, "nc": 80} | keywords
        expected = theirs(outputs.clone(), **keywords)
        assert len(expected[0]) > 3
        torch.testing.assert_close(nms.batched(theirs, outputs, **keywords), expected, rtol=0, atol=0)


def test_nms_takes_few_launches_and_one_sync(kernels, device):
    theirs = yolo.offline_ultralytics().utils.nms.non_max_suppression
    assert nms.why_left_alone(theirs) is None
    outputs = torch.zeros(16, 116, 8400, device=device)
    for keywords in ({"multi_label": True}, {"classes": [1], "max_det": 1000}):
        cost = count(functools.partial(nms.batched, theirs, outputs, nc=80, **keywords))
        assert (cost.launches <= 15, cost.syncs) == (True, 1)


@pytest.mark.parametrize("task", HEADS)
def test_val_and_predict_give_the_same_and_change_nothing_global(task, tmp_path, monkeypatch):
    ultralytics = yolo.offline_ultralytics()
    data = write_data(tmp_path, task)
    model = ultralytics.YOLO(write_model(tmp_path, HEADS[task]), task=task)
    for name, parameter in model.model.named_parameters():  # so that scores differ, and pass the thresholds
        if "dfl" not in name:
            parameter.data.normal_(std=0.02 if name.endswith("bias") else 0.3)
    calls = []
    flat_nms = nms.flat_nms
    nms.why_left_alone(ultralytics.utils.nms.non_max_suppression)
    monkeypatch.setattr(nms, "flat_nms", lambda *args, **kwargs: calls.append(1) or flat_nms(*args, **kwargs))

    def outputs():
        seen = []

        def note_detections(validator):
            validator.update_metrics = lambda preds, batch: seen.append(preds) or update(validator, preds, batch)

        update = model.task_map[task]["validator"].update_metrics
        model.add_callback("on_val_start", note_detections)
        model.val(data=data, imgsz=96, batch=8, max_det=20, device="cpu", plots=False, project=tmp_path)
        model.callbacks["on_val_start"].remove(note_detections)
        for result in model.predict(tmp_path / "images", imgsz=96, batch=8, classes=[1], max_det=50, device="cpu"):
            seen += [part.data for part in (result.boxes, result.masks, result.keypoints) if part is not None]
        return seen

    expected = outputs()
    assert len(expected[0][0]["conf"]) > 0
    assert sum(map(len, expected[1:])) > 0
    assert report(tridet.accelerate(model)).accelerated == ["criterion", "nms"]
    torch.testing.assert_close(outputs(), expected, rtol=0, atol=0)
    assert len(calls) == 2
    model.predictor.postprocess = model.predictor.postprocess  # a tracker keeps the bound method
    predictor = model.predictor
    tridet.restore(model).predict(tmp_path / "images", imgsz=96, device="cpu")
    assert (len(calls), model.predictor) == (2, predictor)
    assert report(model)[:2] == ([], {"criterion": "it has not been accelerated"})


def test_an_nms_that_was_replaced_or_differs_runs_itself(monkeypatch):
    module = yolo.offline_ultralytics().utils.nms
    outputs = decoded_head(setting("cpu", images=1, size=(32, 32)), 3, extras=0, mean_logit=0)
    with pytest.warns(UserWarning, match="non_max_suppression was replaced"):
        assert nms.batched(lambda outputs: "own", outputs) == "own"
    monkeypatch.setattr(module, "xywh2xyxy", lambda boxes: boxes)
    assert "differ from tridet's" in nms.why_left_alone.__wrapped__(module.non_max_suppression)


def test_conv_blocks_give_the_same_and_leave_no_trace(tmp_path, kernels, device):
    stock = yolo.offline_ultralytics().YOLO(write_model(tmp_path, HEADS["detect"])).model.to(device)
    with tridet.backend("torch"):
        network = tridet.accelerate(copy.deepcopy(stock))
    images = torch.rand(2, 3, 16, 16, device=device)
    with replayed():
        assert_agree(network.model[0](images), stock.model[0](images))
        assert any(name.endswith("_kernel") for name in count(lambda: network.model[0](images)).by_name)
    assert b"tridet" not in pickle.dumps(network)
    assert classes_in(copy.deepcopy(network)) == classes_in(stock) != classes_in(network)
    assert classes_in(network.fuse(verbose=False)) == classes_in(stock.fuse(verbose=False))


def test_conv_blocks_count_as_fused_only_under_graphs(tmp_path):
    model = yolo.offline_ultralytics().YOLO(write_model(tmp_path, HEADS["detect"]))
    model.model.model[0].act = torch.nn.Mish()
    for part in (model, model.model):
        assert report(tridet.accelerate(part)).convolutions["conv_blocks"][:2] == (0, 17)
        assert report(tridet.accelerate(part, capture=True)).convolutions["conv_blocks"][:2] == (16, 17)
        tridet.restore(part)


def classes_in(network):
    return list(map(type, network.modules()))
