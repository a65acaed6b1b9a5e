"""An accelerated model against the stock one."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torchvision.models import detection

import tridet
from bench.harness.cost import count as count_work
from tests.support import stock
from tests.support.compare import assert_same_detections, assert_same_training, losses_and_gradients
from tridet.diagnostics.agreement import assert_agree

pytestmark = pytest.mark.filterwarnings("error:tridet.accelerate")
each_family = pytest.mark.parametrize("family", stock.FAMILIES)


def pair(family, device):
    model = stock.FAMILIES[family]().to(device)
    return model, tridet.accelerate(copy.deepcopy(model))


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("fcos", "retinanet", "mask_rcnn") else pytest.param(name, marks=pytest.mark.slow)
        for name in stock.FAMILIES
    ],
)
def test_losses_gradients_and_detections(family, backend, device):
    (model, fast), (images, targets) = pair(family, device), stock.batch(device, 3, empty=True)
    before = copy.deepcopy(targets)
    exact = None
    if family.endswith("v2"):  # through live batch norm, gradients are small differences of large terms
        doubled = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (images, targets))
        exact = losses_and_gradients(copy.deepcopy(model).double(), *doubled)
    assert_same_training(*(losses_and_gradients(own, images, targets) for own in (fast, model)), exact=exact)
    torch.testing.assert_close(targets, before, rtol=0, atol=0)
    for name, statistic in model.named_buffers():  # live batch norm saw no padding
        assert_agree(fast.get_buffer(name), statistic, 2e-4, name=name)
    with torch.no_grad():
        found, expected = fast.eval()(images[:2]), model.eval()(images[:2])
    assert list(found[0]) == list(expected[0])
    assert_same_detections(found, expected)


@each_family
def test_a_batch_without_objects(family, device):
    (model, fast), inputs = pair(family, device), stock.batch(device, 1, empty=True)
    assert_same_training(losses_and_gradients(fast, *inputs), losses_and_gradients(model, *inputs))


@each_family
def test_nothing_detected(family, device):
    model, fast = pair(family, device)
    for detector in (model, fast):
        getattr(detector, "roi_heads", detector).score_thresh = 1.0
    images, _ = stock.batch(device)
    with torch.no_grad():
        torch.testing.assert_close(fast.eval()(images), model.eval()(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fcos_resnet50_fpn",
        "retinanet_resnet50_fpn",
        "retinanet_resnet50_fpn_v2",
        "fasterrcnn_resnet50_fpn",
        "fasterrcnn_mobilenet_v3_large_fpn",
        "maskrcnn_resnet50_fpn_v2",
    ],
)
def test_torchvisions_own_builders(name, device):
    """In float64, where untrained scores do not tie."""
    options = {"score_thresh": 0.0, "detections_per_img": 3}
    if "rcnn" in name:
        options = {"rpn_batch_size_per_image": 10**4, "rpn_post_nms_top_n_train": 4, "rpn_post_nms_top_n_test": 4}
        options |= {"rpn_score_thresh": 0.0, "box_detections_per_img": 3}
    model = getattr(detection, name)(weights_backbone=None, num_classes=4, **stock.SIZES, **options).to(device).double()
    fast, (images, targets) = tridet.accelerate(copy.deepcopy(model)), stock.batch(device)
    images, targets = [x.double() for x in images], [{**t, "boxes": t["boxes"].double()} for t in targets]
    assert_same_training(losses_and_gradients(fast, images, targets), losses_and_gradients(model, images, targets))
    with torch.no_grad():
        assert_same_detections(fast.eval()(images), model.eval()(images))


@pytest.mark.parametrize("family", ["fcos", "retinanet", "faster_rcnn"])
def test_geometry_stays_float32_under_autocast(family, device):
    """bfloat16 has no odd numbers above 256, so torchvision's anchors collapse far down an image."""
    fast = tridet.accelerate(stock.FAMILIES[family](min_size=64, max_size=1280).to(device))
    images = [torch.rand(3, 1280, 64, device=device)]
    targets = [{"boxes": torch.tensor([[12.0, 1100, 52, 1140]]).to(device), "labels": torch.tensor([1]).to(device)}]
    if family == "faster_rcnn":
        fast.rpn.fg_bg_sampler.batch_size_per_image = 10**5
    expected = fast(images, targets)
    with torch.autocast(device.type, torch.bfloat16):
        losses, [found] = fast(images, targets), fast.eval()(images)
    for name, loss in expected.items():
        assert_agree(losses[name], loss, 0.05, name=name)
    assert found["boxes"].dtype == found["scores"].dtype == torch.float32


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", ["fcos", "retinanet", "faster_rcnn", "faster_rcnn_v2"])
def test_one_sync_and_no_launches_per_image(family, device):
    fast, costs = pair(family, device)[1], []
    for count in (2, 3):
        images, targets = stock.batch(device, count)
        targets = [{key: target[key] for key in ("boxes", "labels")} for target in targets]
        fast.zero_grad()
        costs.append(count_work(lambda x=images, y=targets: sum(fast(x, y).values()).backward()))
    assert [cost.syncs for cost in costs] == [1, 1]
    assert costs[1].by_name == costs[0].by_name


def test_fifty_steps_follow_the_stock_model(device):
    curves = []
    for model in pair("fcos", device):
        torch.manual_seed(1)
        model.transform.min_size = (48, 56, 64)
        optimizer, curve = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9), []
        for _ in range(50):
            losses, _ = losses_and_gradients(model, *stock.batch(device))
            optimizer.step()
            curve.append(sum(losses.values()).detach())
        curves.append(torch.stack(curve))
    torch.testing.assert_close(*curves, rtol=0.02, atol=0)
