"""torchvision's detectors with `capture=True` give what they give without it, step for step."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torchvision.models.detection import roi_heads, transform

import tridet
from tests.support import stock
from tridet.diagnostics.agreement import assert_agree
from tridet.patch import report
from tridet.patch.torchvision import stages

pytestmark = pytest.mark.usefixtures("cuda_graphs")
# Fewer samples than candidates, so that the losses depend on the generator, and no image is short of proposals.
BY_CHANCE = {"rpn_batch_size_per_image": 16, "box_batch_size_per_image": 4, "box_positive_fraction": 1.0}
QUICK = ("fcos", "faster_rcnn_v2")
each_family = pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in stock.FAMILIES]
)


def pair(family, device, options=BY_CHANCE):
    takes_options = "rcnn" in family and "single_map" not in family
    model = stock.FAMILIES[family](**options if takes_options else {}).to(device)
    return tridet.accelerate(copy.deepcopy(model)), tridet.accelerate(model, capture=True)


def train(model, device, steps):
    """Each step has other images and boxes, and every third an image with none."""
    torch.manual_seed(1)
    seen = []
    for step in range(steps):
        losses = model(*stock.batch(device, empty=step % 3 == 2))
        sum(losses.values()).backward()
        seen.append((losses, [parameter.grad for parameter in model.parameters()]))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0 if parameter.grad is None else 1e-3 * parameter.grad
        model.zero_grad()
    return seen, model.state_dict()


def replayed(model):
    return {path: replays.replayed for path, replays in report(model).replays.items()}


@each_family
def test_training_equals_eager(family, device):
    eager, captured = pair(family, device)
    torch.testing.assert_close(train(captured, device, 5), train(eager, device, 5), rtol=1e-4, atol=1e-5)
    assert replayed(captured)["model"] >= 2, report(captured)
    if family in ("faster_rcnn_v2", "mask_rcnn_v2"):
        assert replayed(captured)["model.roi_heads.box_head"] == 3


@each_family
def test_inference_equals_eager_and_earlier_results_stay(family, device):
    eager, captured = (model.eval() for model in pair(family, device))
    batches = [stock.batch(device)[0] for _ in range(5)]
    with torch.inference_mode():
        results = list(map(captured, batches))
        expected = list(map(eager, batches))
    assert len(expected[-1][0]["boxes"])
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert replayed(captured)["model"] >= 2, report(captured)


@pytest.mark.slow
def test_the_kernels_themselves_replay(device, kernels, monkeypatch):
    monkeypatch.setattr("tridet.patch.capture.replayer.EAGER_CALLS", 1)  # interpreting is slow
    eager, captured = pair("fcos", device)
    eager.transform.min_size = captured.transform.min_size = (20,)
    batches = [stock.batch(device, 1) for _ in range(3)]
    for model, inputs in [(captured, batches), (eager, batches[-1:])]:
        for batch in inputs:
            model.zero_grad()
            sum(model(*batch).values()).backward()
    for actual, expected in zip(captured.parameters(), eager.parameters()):
        assert_agree(actual.grad, expected.grad)
    assert replayed(captured) == {"model": 2}


@pytest.mark.slow
def test_a_box_head_with_batch_norm_never_sees_padding(device):
    eager, captured = pair("faster_rcnn_v2", device, options={})
    torch.testing.assert_close(train(captured, device, 5), train(eager, device, 5), rtol=1e-4, atol=1e-5)
    assert report(captured).replays["model.roi_heads.box_head"].eager == {"an image had too few proposals": 5}
    assert replayed(captured)["model"] == 2


@pytest.mark.slow
def test_under_ddp_the_heads_gradients_are_ready_before_the_bodys_backward_pass(device, cuda_graphs, monkeypatch):
    eager, captured = pair("fcos", device)
    monkeypatch.setattr(stages, "_shares_gradients", lambda: True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        replays = {}
        for name in ("backbone.fpn.inner_blocks.0.0.weight", "backbone.body.conv1.weight"):
            note = lambda _, name=name: replays.update({name: cuda_graphs.replays})  # noqa: E731
            captured.get_parameter(name).register_post_accumulate_grad_hook(note)
        results = [train(torch.nn.parallel.DistributedDataParallel(model), device, 5) for model in (captured, eager)]
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    pyramid, body = replays.values()
    assert (pyramid, body) == (cuda_graphs.replays - 1, cuda_graphs.replays)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "detections_per_img", 3),
        lambda model: setattr(model.box_coder, "weights", (2.0, 2.0, 2.0, 2.0)),
        lambda model: model.anchor_generator.cell_anchors[0].mul_(0.5),
    ],
)
def test_a_setting_that_changes_after_the_capture_is_heeded(change, device):
    eager, captured = (model.eval() for model in pair("retinanet", device))
    images, _ = stock.batch(device, 1)
    with torch.no_grad():
        before = [captured(images) for _ in range(3)][-1]
        assert replayed(captured) == {"model": 1}
        change(eager), change(captured)
        after = captured(images)
        torch.testing.assert_close(after, eager(images))
    assert not torch.equal(after[0]["boxes"], before[0]["boxes"])


@pytest.mark.slow
def test_images_that_pad_alike_but_are_pooled_at_other_strides_share_no_graph(device):
    eager, captured = (model.eval() for model in pair("faster_rcnn", device))
    with torch.no_grad():
        for width in [96, 94, 92, 90, 65]:
            images = [torch.rand(3, 64, width, device=device)]
            torch.testing.assert_close(captured(images), eager(images), rtol=1e-4, atol=1e-4)
    assert replayed(captured) == {"model": 1}


def test_copies_hold_no_graphs_and_moving_or_restoring_frees_them(device):
    _, model = pair("fcos", device)
    images, _ = stock.batch(device, 1)
    with torch.no_grad():
        for _ in range(3):
            model.eval()(images)
    assert "CUDA graphs of model: 1 calls were replayed, and 1 graphs are held; 2 ran eagerly" in str(report(model))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert report(other).replays == {"model": (0, 0, {})}
    assert report(model.to(device)).replays["model"].graphs == 1
    assert report(model.half()).replays["model"].graphs == 0
    assert b"tridet" not in pickle.dumps(tridet.restore(model))


@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [("mask_rcnn", transform, "paste_masks_in_image"), ("keypoint_rcnn", roi_heads, "heatmaps_to_keypoints")],
)
def test_a_replaced_function_for_masks_or_keypoints_is_still_called(family, owner, name, device, monkeypatch):
    model = tridet.accelerate(stock.FAMILIES[family]().to(device)).eval()
    images, _ = stock.batch(device)
    calls, function = [], getattr(owner, name)
    with torch.no_grad():
        expected = model(images)
        monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(1), function(*arguments))[1])
        torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == len(images)


@pytest.mark.slow
def test_a_compiled_model_runs_without_graphs_and_says_so(device):
    eager, captured = (model.eval() for model in pair("fcos", device))
    images, _ = stock.batch(device, 1)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(captured, backend="eager")(images), eager(images))
    assert report(captured).replays["model"] == (0, 0, {"the model was compiled": 1})


def test_a_model_on_a_device_without_graphs_says_so(monkeypatch):
    monkeypatch.setattr("tridet.runtime.graphs.DEVICE_TYPES", ["cuda"])
    _, model = pair("fcos", "cpu")
    model(*stock.batch("cpu", 1))
    assert report(model).replays["model"] == (0, 0, {"the model is on cpu, not on a CUDA GPU": 1})
