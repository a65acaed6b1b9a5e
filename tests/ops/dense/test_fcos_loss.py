import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection import FCOS

import tridet
from bench.harness.cost import measure
from bench.harness.inputs import flattened, image_list, weightless
from tridet import Targets, ops
from tridet.core.structures import BACKGROUND, IGNORED
from tridet.diagnostics.agreement import TOLERANCE, assert_agree
from tridet.diagnostics.workload import DTYPES, Setting

CASE = json.loads(Path(__file__).with_name("fcos_loss.json").read_bytes())
STRIDES = (8, 16, 32, 64, 128)
IMPROVED = ops.FCOSConfig.improved()


def target(boxes, labels, device):
    return {
        "boxes": torch.tensor(boxes, dtype=torch.float32, device=device).view(-1, 4),
        "labels": torch.tensor(labels, dtype=torch.int64, device=device),
    }


def heads_of(s, classes):
    return s.maps(classes, STRIDES, mean=-3), s.maps(4, STRIDES, 3, 0.5), s.maps(1, STRIDES)


def run(heads, targets, config=IMPROVED, **options):
    losses = ops.fcos_loss(*heads, targets, STRIDES, config, in_strides=True, **options)
    return losses, gradients(losses, heads)


def gradients(losses, heads):
    total = sum(weight * loss for weight, loss in zip((16, 32, 48), losses.values()))
    return torch.autograd.grad(total, [level for head in heads for level in head])


@pytest.mark.parametrize("preset", ["paper", "improved"])
def test_the_papers_equations(preset, every_backend, device):
    def wave(step, channels):
        shapes = [(3, channels, *shape) for shape in CASE["level_shapes"]]
        return [torch.sin(torch.arange(math.prod(s), dtype=torch.float64) * step).view(s) for s in shapes]

    heads = (
        [3 * x - 2 for x in wave(0.37, CASE["classes"])],
        [stride * (4 + 3 * x) for stride, x in zip(STRIDES, wave(0.73, 4))],
        [2 * x for x in wave(1.19, 1)],
    )
    targets, config = [target(**t, device=device) for t in CASE["targets"]], ops.FCOSConfig.preset(preset)
    losses = ops.fcos_loss(*[[x.float().to(device) for x in head] for head in heads], targets, STRIDES, config)
    positives = (ops.fcos_assign(targets, CASE["level_shapes"], STRIDES, config).box_index >= 0).sum()
    found = {"positives": int(positives)} | {name: float(loss) for name, loss in losses.items()}
    assert found == pytest.approx(CASE["expected"][preset], rel=1e-5)


@settings(max_examples=6)
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([1, 3, 91]),
    boxes=st.integers(1, 9),
    size=st.sampled_from([(64, 96), (160, 96)]),
    channels_last=st.booleans(),
)
def test_the_torchvision_preset_equals_torchvision(backend, device, seed, classes, boxes, size, channels_last):
    s = Setting(device, torch.float32, channels_last, 2, size, boxes, torch.Generator().manual_seed(seed))
    heads, targets, model = heads_of(s, classes), s.targets(classes).to_list(), weightless(FCOS, num_classes=classes)
    outputs = {n: flattened(h, h[0].shape[1]) for n, h in zip(("cls_logits", "bbox_regression", "bbox_ctrness"), heads)}
    anchors = model.anchor_generator(image_list(s), heads[0])
    expected = model.compute_loss(targets, outputs, anchors, [level[0, 0].numel() for level in heads[0]])
    losses, found = run(heads, targets, ops.FCOSConfig.torchvision(), padded_size=size)
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-6)
    for actual, wanted in zip(found, gradients(expected, heads)):
        assert_agree(actual, wanted, 5e-5)


@pytest.mark.parametrize(("dtype", "box_loss"), list(zip(DTYPES, ["log_iou", "iou", "giou"])))
def test_each_dtype_is_near_float64_far_down_an_image(dtype, box_loss, backend, device):
    heads, config = heads_of(Setting(device, dtype, True, 1, (1280, 64)), 3), ops.FCOSConfig(box_loss=box_loss)
    targets = [target([12, 1100, 52, 1140], [1], device)]
    with torch.autocast(device.type, torch.bfloat16):
        losses, found = run(heads, targets, config)
    exact = run([[x.detach().double().requires_grad_() for x in head] for head in heads], targets, config)
    for name, loss in losses.items():
        assert loss.dtype == torch.float32
        assert_agree(loss, exact[0][name], TOLERANCE[torch.float32])
    for actual, wanted in zip(found, exact[1]):
        assert_agree(actual, wanted, TOLERANCE[dtype])


def test_the_smaller_box_wins_then_the_first(every_backend, device):
    boxes = [[11, 11, 22, 20], [10, 12, 22, 20], [10, 12, 22, 20]]
    assigned = ops.fcos_assign([target(boxes, [0, 1, 2], device)], [(1, 1)], [32], ops.FCOSConfig.paper())
    assert (assigned.box_index.item(), assigned.labels.item()) == (1, 1)
    assert assigned.distances.tolist() == [[[6, 4, 6, 4]]]
    assert (assigned.centerness.item(), assigned.claims.item(), assigned.contested.item()) == (1, 3, True)


def test_a_region_is_neither_object_nor_background(every_backend, device):
    s = Setting(device, images=1)
    heads = heads_of(s, 3)
    box = [8, 8, 40, 40]
    with_region = [target([[20, 0, 60, 36], box], [IGNORED, 1], device)]
    without = [target([box], [1], device)]
    shapes = s.level_shapes(STRIDES)
    plain = ops.fcos_assign(without, shapes, STRIDES, IMPROVED).labels[0]
    centres = [
        (stride // 2 + column * stride, stride // 2 + row * stride)
        for stride, (height, width) in zip(STRIDES, shapes)
        for row in range(height)
        for column in range(width)
    ]
    inside = torch.tensor([20 < x < 60 and 0 < y < 36 for x, y in centres], device=device)
    ignored = inside & (plain == BACKGROUND)
    assert ignored.any()
    assert (inside & (plain == 1)).any()

    assigned = ops.fcos_assign(with_region, shapes, STRIDES, IMPROVED)
    assert torch.equal(assigned.labels[0], plain.masked_fill(ignored, IGNORED))
    assert torch.equal(assigned.box_index[0], assigned.labels[0])
    assert torch.equal(assigned.claims[0], (plain == 1).long())

    # Without the region, a logit far below zero has no loss and no gradient either.
    masks = ignored.split([height * width for height, width in shapes])
    silenced = [x.masked_fill(mask.view(x.shape[2:]), -200) for x, mask in zip(heads[0], masks)]
    expected = ops.fcos_loss(silenced, *heads[1:], without, STRIDES, IMPROVED, in_strides=True)
    losses, found = run(heads, with_region)
    for actual, wanted in zip([*losses.values(), *found], [*expected.values(), *gradients(expected, heads)]):
        assert_agree(actual, wanted)
    assert not flattened(found[:5], 3)[0, ignored].any()


def test_many_boxes_on_every_level_equal_the_reference(backend, device):
    s = Setting(device, images=1, image_size=(192, 256), boxes=140)
    boxes, labels, counts = s.targets(3)
    boxes[0, :120] += 1000  # off the image, and quick to pass over
    labels[0, 130] = IGNORED
    config = ops.FCOSConfig.paper(size_ranges=((0, 16), (16, 32), (32, 64), (64, 96), (96, math.inf)))
    arguments = (Targets((boxes / 4).round() * 4, labels, counts), s.level_shapes(STRIDES), STRIDES, config)
    with tridet.backend("reference"):
        expected = ops.fcos_assign(*arguments)
    for actual, wanted in zip(ops.fcos_assign(*arguments), expected):
        assert_agree(actual, wanted)


def test_only_some_heads_need_gradients(backend, device):
    s = Setting(device)
    logits, distances, _ = heads_of(s, 3)
    targets = s.targets(3)
    both = gradients(ops.fcos_loss(logits, distances, None, targets, STRIDES, IMPROVED), (logits, distances))
    frozen = [level.detach() for level in logits]
    one = gradients(ops.fcos_loss(frozen, distances, None, targets, STRIDES, IMPROVED), (distances,))
    torch.testing.assert_close(one, both[5:], rtol=0, atol=0)


def test_no_box_at_all(backend, device):
    losses, found = run(heads_of(Setting(device), 3), [target([], [], device)] * 2)
    assert losses["classification"] > 0
    assert losses["bbox_regression"] == losses["bbox_ctrness"] == 0
    assert all(not gradient.any() for gradient in found[5:])


@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_label_without_a_class_makes_the_loss_nan(label, backend, device):
    losses, _ = run(heads_of(Setting(device, images=1), 3), [target([4, 4, 40, 40], [label], device)])
    assert losses["classification"].isnan()


def test_a_nan_logit_reaches_the_loss(backend, device):
    s = Setting(device)
    heads = heads_of(s, 3)
    heads[0][1].data[1, 2, 0, 0] = torch.nan
    assert run(heads, s.targets(3))[0]["classification"].isnan()


def test_padding_and_bad_boxes_change_nothing(every_backend, device):
    s = Setting(device)
    heads, (boxes, labels, counts) = heads_of(s, 3), s.targets(3)
    spoilt = Targets(boxes.clone(), labels.clone(), counts)
    spoilt.boxes[1, 2], spoilt.labels[1, 2] = torch.nan, 99
    torch.testing.assert_close(run(heads, spoilt), run(heads, Targets(boxes, labels, counts)), rtol=0, atol=0)
    spoilt.labels[1, 2] = 0
    counted = Targets(spoilt.boxes, spoilt.labels, torch.full_like(counts, 1000))
    torch.testing.assert_close(run(heads, counted), run(heads, Targets(boxes, labels, counts)), rtol=0, atol=0)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("images", [2, 5])
def test_cost(images, device):
    s = Setting(device, images=images, image_size=(128, 192), boxes=7)
    heads = heads_of(s, 80)
    targets, inputs = s.targets(80).to_list(), [level for head in heads for level in head]
    cost = measure(lambda: torch.autograd.grad(sum(ops.fcos_loss(*heads, targets, STRIDES, IMPROVED).values()), inputs))
    assert (cost.launches <= 14, cost.syncs) == (True, 0), cost
    assert cost.bytes <= 3.5 * sum(level.nbytes for level in inputs)


def test_a_backward_pass_uses_the_backend_of_its_forward(kernels, device):
    s = Setting(device)
    heads = heads_of(s, 3)
    losses = ops.fcos_loss(*heads, s.targets(3), STRIDES, IMPROVED)
    with tridet.backend("torch"):
        cost = measure(lambda: sum(losses.values()).backward(retain_graph=True))
    assert cost.by_name["fcos_loss_backward_kernel"] == 1


def test_bad_arguments(device):
    s = Setting(device)
    (logits, distances, centerness), targets = heads_of(s, 3), s.targets(3)
    for arguments, message in [
        ((logits, distances[:4], centerness, targets, STRIDES), "distances has 4 levels"),
        ((logits, centerness, centerness, targets, STRIDES), r"distances\[0\] must be \[2, 4"),
        ((logits, distances, centerness, targets, STRIDES[:3]), "5 levels but 3 strides"),
        ((logits, distances, centerness, targets.to_list()[:1], STRIDES), "2 images but targets for 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.fcos_loss(*arguments, IMPROVED)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_cpus_chunks_equal_the_reference(channels_last):
    s = Setting(torch.device("cpu"), torch.float32, channels_last, 2, (320, 320), boxes=70)
    heads = heads_of(s, 80)
    targets = s.targets(80)
    targets.labels[:, 65] = IGNORED
    results = []
    for name in ("torch", "reference"):
        with tridet.backend(name):
            losses, found = run(heads, targets)
            results.append(
                [*losses.values(), *found, *ops.fcos_assign(targets, s.level_shapes(STRIDES), STRIDES, IMPROVED)]
            )
    for actual, expected in zip(*results):
        assert_agree(actual, expected)


def test_the_cpu_has_second_derivatives_and_can_retain_its_graph():
    s = Setting(torch.device("cpu"))
    heads = heads_of(s, 3)
    targets = s.targets(3)
    results = []
    for name in ("torch", "reference"):
        with tridet.backend(name):
            loss = ops.fcos_loss(*heads, targets, STRIDES, IMPROVED)["classification"]
        first, again = (torch.autograd.grad(loss, heads[0][0], retain_graph=True)[0] for _ in range(2))
        [slope] = torch.autograd.grad(loss, heads[0][0], create_graph=True)
        results.append([first, again, *torch.autograd.grad(slope.sum(), heads[0][0])])
    for actual, expected in zip(*results):
        assert_agree(actual, expected)
