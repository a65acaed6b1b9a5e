"""What `accelerate` survives, and what it leaves alone."""

import copy
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torchvision.models import detection, resnet18
from torchvision.models.detection import _utils, roi_heads

import tridet
from tests.support import stock
from tests.support.compare import assert_same_detections, assert_same_training, losses_and_gradients
from tridet.patch import report

pytestmark = pytest.mark.filterwarnings("ignore:tridet leaves")
each_family = pytest.mark.parametrize("family", ["fcos", "retinanet", "mask_rcnn"])


def assert_equivalent(fast, model):
    images, targets = stock.batch("cpu")
    assert_same_training(*(losses_and_gradients(own.train(), images, targets) for own in (fast, model)))
    with torch.no_grad():
        assert_same_detections(fast.eval()(images), model.eval()(images))


@each_family
def test_copies_calling_twice_and_restoring(family):
    model = stock.FAMILIES[family]()
    fast = copy.deepcopy(model)
    parameters = list(fast.parameters())
    assert tridet.accelerate(tridet.accelerate(fast)) is fast
    assert all(a is b for a, b in zip(fast.parameters(), parameters, strict=True))
    assert list(fast.state_dict()) == list(model.state_dict())
    assert not report(stock.FAMILIES[family]()).accelerated  # nothing global changed
    for other in (copy.deepcopy(fast), copy.copy(fast), pickle.loads(pickle.dumps(fast))):
        assert report(other.train()) == report(fast.train())
        assert_equivalent(other, model)
    assert b"tridet" not in pickle.dumps(tridet.restore(fast))
    assert [type(module) for module in fast.modules()] == [type(module) for module in model.modules()]


@pytest.mark.parametrize("family", ["fcos", "faster_rcnn"])
def test_a_hook_on_any_module_sees_what_it_would_have(family):
    model, inputs = stock.FAMILIES[family](), stock.batch("cpu")
    fast = tridet.accelerate(copy.deepcopy(model))

    def shapes(detector, path):
        seen = []
        with detector.get_submodule(path).register_forward_hook(
            lambda *call: seen.append(getattr(call[2], "shape", 0))
        ):
            detector(*inputs)
        return seen

    for path, _ in model.named_modules():
        assert shapes(fast, path) == shapes(model, path), path


class Doubling(roi_heads.RoIHeads):
    def forward(self, *inputs):
        results, losses = super().forward(*inputs)
        return results, {name: 2 * loss for name, loss in losses.items()}


class Strict(_utils.Matcher):
    def __call__(self, quality):
        return super().__call__(quality * 0.8)


class Wrapped(detection.FCOS):
    def compute_loss(self, *inputs):
        return {name: loss + 1 for name, loss in super().compute_loss(*inputs).items()}


class Flattening(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x.view(-1).view(x.shape))


class Viewing(Flattening):
    def forward(self, maps):
        return self.body([x.view(-1).view(x.shape) for x in maps])

    def compute_loss(self, *inputs):
        return self.body.compute_loss(*inputs)


@pytest.mark.parametrize(
    ("family", "change", "part"),
    [
        ("faster_rcnn", lambda model: setattr(model.roi_heads, "__class__", Doubling), "model.roi_heads"),
        ("faster_rcnn", lambda model: setattr(model.rpn, "proposal_matcher", Strict(0.7, 0.3, True)), "model.rpn"),
        ("retinanet", lambda model: setattr(model, "proposal_matcher", Strict(0.5, 0.4, True)), "model"),
        ("retinanet", lambda model: setattr(model, "head", Viewing(model.head)), "model"),
        ("retinanet", lambda model: setattr(model.box_coder, "bbox_xform_clip", 0.01), "model"),
        ("fcos", lambda model: setattr(model, "__class__", Wrapped), "model"),
        ("fcos", lambda model: setattr(model, "backbone", Flattening(model.backbone)), "model.backbone"),
    ],
)
def test_a_custom_part_is_left_alone_and_named(family, change, part):
    model = stock.FAMILIES[family]()
    change(model)
    with pytest.warns(UserWarning, match=f"Accelerated: .*model.transform.* Left alone:( .*)? {part}: "):
        fast = tridet.accelerate(copy.deepcopy(model))
    assert_equivalent(fast, model)


def test_a_replaced_global_loss_is_still_used(monkeypatch):
    fast = tridet.accelerate(stock.rcnn())
    monkeypatch.setattr(roi_heads, "fastrcnn_loss", lambda *_: (torch.tensor(7.0), torch.tensor(8.0)))
    with pytest.warns(UserWarning, match="leaves RoIHeads alone"):
        assert fast(*stock.batch("cpu"))["loss_classifier"] == 7
    assert report(fast).left_alone == {
        "model": "its roi_heads is left alone, or has hooks",
        "model.roi_heads": "torchvision's fastrcnn_loss was replaced",
    }


def test_mobilenet_asks_for_absent_maps_in_silence():
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None).eval()
    with warnings.catch_warnings(action="error"):
        assert len(tridet.accelerate(model)([torch.rand(3, 32, 32)])) == 1


def test_under_distributed_data_parallel(tmp_path):
    model, inputs = stock.rcnn(), stock.batch("cpu")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = tridet.accelerate(nn.parallel.DistributedDataParallel(copy.deepcopy(model)))
        for _ in range(2):  # the second step fails if the first left a parameter out
            losses, gradients = losses_and_gradients(wrapped, *inputs)
    finally:
        torch.distributed.destroy_process_group()
    gradients = {name.removeprefix("module."): value for name, value in gradients.items()}
    assert_same_training((losses, gradients), losses_and_gradients(model, *inputs))


@pytest.mark.parametrize("family", ["fcos", "faster_rcnn"])
def test_restoring_after_fsdp2(family, tmp_path):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model, inputs = stock.FAMILIES[family](), stock.batch("cpu")
    expected = model(*inputs)
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        tridet.accelerate(model)
        sharded = [model.backbone.body.layer1[0], model.backbone, *([model.rpn] if "rcnn" in family else []), model]
        for module in sharded:
            fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        assert "model.transform" in report(model).accelerated
        assert ("model" in report(model).accelerated) == (family == "fcos")
        torch.testing.assert_close(model(*inputs), expected)
        tridet.restore(model)
        assert all(isinstance(module, FSDPModule) for module in sharded)
        assert not any("tridet" in base.__module__ for module in model.modules() for base in type(module).__mro__)
        torch.testing.assert_close(model(*inputs), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("family", ["fcos", "faster_rcnn"])
def test_threads_share_a_model_from_its_first_call(family):
    model, (images, _) = stock.FAMILIES[family]().eval().requires_grad_(False), stock.batch("cpu", 1)
    fast = tridet.accelerate(copy.deepcopy(model))
    barrier = threading.Barrier(3)

    def detect(_):
        barrier.wait()
        return fast(images)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(detect, range(3)))
    finally:
        sys.setswitchinterval(interval)
    for result in results:
        assert_same_detections(result, model(images))


def test_a_module_may_gain_an_attribute_at_any_line_of_a_first_call():
    """As it does when another thread stores its plans."""
    model, (images, _) = stock.fcos().eval().requires_grad_(False), stock.batch("cpu", 1)
    fast = tridet.accelerate(copy.deepcopy(model))

    def interfere(frame, event, _):
        if "fusion" not in frame.f_globals.get("__name__", ""):
            return None
        for attributes in (vars(fast.backbone), vars(fast.head)):
            if attributes.pop("_other_plans", None) is None and event == "line":
                attributes["_other_plans"] = 1
        return interfere

    previous = sys.gettrace()
    sys.settrace(interfere)
    try:
        detections = fast(images)
    finally:
        sys.settrace(previous)
    assert_same_detections(detections, model(images))


@pytest.mark.parametrize("family", ["fcos", "retinanet", "faster_rcnn", "mask_rcnn"])
def test_bad_targets_name_their_image(family):
    fast, (images, targets) = tridet.accelerate(stock.FAMILIES[family]()), stock.batch("cpu")
    targets[1]["labels"][0] = stock.CLASSES
    with pytest.raises(ValueError, match="index 1 has label 4"):
        fast(images, targets)
    for edge in (-1.0, torch.nan):
        targets[0]["boxes"][1, 2] = edge
        with pytest.raises(AssertionError, match=r"positive height and width.*index 0"):
            fast(images, targets)
    with pytest.raises(AssertionError, match="targets should not be none"):
        fast(images)


def test_nothing_to_accelerate():
    with pytest.raises(ValueError, match="ResNet has nothing to accelerate"):
        tridet.accelerate(resnet18())


@pytest.mark.parametrize(
    "path", ["backbone.body.layer1.1.bn3", "backbone.fpn.layer_blocks.0", "rpn.head.conv", "roi_heads.box_head"]
)
def test_a_custom_module_deep_inside_gets_nchw(path):
    model = stock.rcnn()
    model.set_submodule(path, Flattening(model.get_submodule(path)))
    assert_equivalent(tridet.accelerate(copy.deepcopy(model)), model)


def test_compiling_or_wrapping_forward_keeps_it_accelerated():
    fast = tridet.accelerate(stock.fcos())
    fast.head.compile()
    fast.forward = torch.autocast("cpu")(fast.forward)
    assert not report(fast).left_alone


@each_family
def test_losses_can_be_weighted_in_place(family, backend, device):
    losses = tridet.accelerate(stock.FAMILIES[family]().to(device))(*stock.batch(device, 1))
    for name in losses:
        losses[name] *= 2
    assert sum(losses.values()).requires_grad


@pytest.mark.parametrize("family", ["retinanet", "faster_rcnn"])
def test_a_background_image_with_a_label_and_no_limit_on_detections(family):
    model, (images, targets) = stock.FAMILIES[family](), stock.batch("cpu", empty=True)
    getattr(model, "roi_heads", model).detections_per_img = 10**12
    fast, targets[1]["labels"] = tridet.accelerate(copy.deepcopy(model)), torch.zeros(1, dtype=torch.int64)
    torch.testing.assert_close(fast(images, targets), model(images, targets))
    assert_equivalent(fast, model)


def test_a_wrapper_round_the_transform_is_called_as_torchvision_calls_it():
    model = stock.fcos()
    fast = tridet.accelerate(copy.deepcopy(model))
    forward = fast.transform.forward
    fast.transform.forward = lambda images, targets: forward(images, targets)
    assert_equivalent(fast, model)


@pytest.mark.parametrize(
    "change", [lambda cells: cells.insert(0, cells.pop(0) * 2), lambda cells: cells[0].mul_(2)], ids=["item", "values"]
)
def test_cell_anchors_changed_in_their_list(change):
    model = stock.retina()
    fast = tridet.accelerate(copy.deepcopy(model))
    for own in (model, fast):
        change(own.anchor_generator.cell_anchors)
    assert_equivalent(fast, model)
