import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tridet
from bench.harness import cost
from bench.harness.inputs import flattened
from tridet import FlatTargets, Targets, ops
from tridet.core.structures import IGNORED
from tridet.diagnostics.agreement import TOLERANCE, assert_agree
from tridet.diagnostics.workload import Setting
from tridet.ops import DenseConfig
from tridet.ops.dense.group_rows import group_rows

STRIDES = (8, 16, 32)
CLASSES = 5
YOLO = DenseConfig.yolo()


def heads_of(s, bins=1, classes=CLASSES):
    return s.maps(classes, STRIDES, mean=-2), s.maps(4 * bins, STRIDES, mean=2, std=0.7)


def differentiated(losses, heads):
    total = sum(weight * loss for weight, loss in zip((64, 96, 160), losses.values()))
    return [*losses.values(), *torch.autograd.grad(total, [level for head in heads for level in head])]


def assigned(heads, targets, config=YOLO):
    with tridet.backend("reference"):
        return ops.dense_assign(*heads, targets, STRIDES, config)


@pytest.mark.parametrize(
    ("config", "bins", "dtype", "channels_last"),
    [
        (YOLO, 16, torch.bfloat16, True),
        (DenseConfig.yolo(l1_loss=True), 1, torch.float16, False),
        (DenseConfig.gfl(), 17, torch.bfloat16, False),
        (DenseConfig.ppyoloe(box_loss="diou"), 2, torch.float16, True),
        (DenseConfig.simota(box_loss="log_iou"), 1, torch.float32, True),
    ],
)
def test_each_dtype_is_near_float64(config, bins, dtype, channels_last, backend, device):
    s = Setting(device, dtype, channels_last)
    heads = heads_of(s, bins)
    targets = s.targets(CLASSES)
    assignment = assigned(heads, targets, config)
    wide = [[level.detach().double().requires_grad_() for level in head] for head in heads]
    with tridet.backend("reference"):
        expected = differentiated(ops.dense_loss(*wide, targets, STRIDES, config, assignment=assignment), wide)
    with torch.autocast(device.type, torch.bfloat16):
        losses = ops.dense_loss(*heads, targets, STRIDES, config, assignment=assignment)
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    for actual, wanted in zip(differentiated(losses, heads), expected, strict=True):
        assert_agree(actual, wanted, TOLERANCE[actual.dtype])


def test_fcos_is_a_special_case(backend, device):
    s = Setting(device)
    heads = heads_of(s)
    targets = s.targets(CLASSES)
    targets.labels[0, 0] = IGNORED
    assignment = ops.fcos_assign(targets, s.level_shapes(STRIDES), STRIDES, ops.FCOSConfig())
    config = DenseConfig(class_loss="focal", class_divisor="positives", box_loss="giou")
    found = ops.dense_loss(*heads, targets, STRIDES, config, assignment=assignment)
    expected = ops.fcos_loss(*heads, None, targets, STRIDES, ops.FCOSConfig(), in_strides=True)
    for actual, wanted in zip(differentiated(found, heads), differentiated(expected, heads), strict=True):
        assert_agree(actual, wanted)


@pytest.mark.parametrize("channels_last", [False, True])
def test_class_weights_and_ignored_locations(channels_last, every_backend, device):
    s = Setting(device, channels_last=channels_last, image_size=(96, 128))
    heads = heads_of(s, classes=30)
    targets = s.targets(30)
    assignment = assigned(heads, targets)
    weights = torch.rand(30, device=device) * 2
    ignored = torch.rand(assignment.labels.shape, device=device) < 0.3
    losses = ops.dense_loss(
        *heads, targets, STRIDES, YOLO, assignment=assignment, class_weights=weights, ignored=ignored
    )
    found = differentiated(losses, heads)

    soft = F.one_hot(assignment.labels.clamp(min=0), 30) * assignment.quality[..., None]
    logits = flattened(heads[0], 30)
    total = F.binary_cross_entropy_with_logits(logits[~ignored], soft[~ignored], weights, reduction="sum")
    expected = total / soft[~ignored].sum().clamp(min=1)
    assert_agree(found[0], expected)
    for actual, wanted in zip(found[2:5], torch.autograd.grad(64 * expected, heads[0])):
        assert_agree(actual, wanted)
    assert (ignored & (assignment.labels >= 0)).any()
    assert not flattened(found[5:], 4)[ignored].any()


@pytest.mark.parametrize("config", [YOLO, DenseConfig.rtmdet(class_loss="bce")], ids=["yolo", "rtmdet"])
def test_no_box_at_all(config, every_backend, device):
    heads = heads_of(Setting(device), bins=4)
    nothing = torch.zeros(0, dtype=torch.int64, device=device)
    targets = FlatTargets(torch.zeros(0, 4, device=device), nothing, nothing)
    found = differentiated(ops.dense_loss(*heads, targets, STRIDES, config), heads)
    assert_agree(found[0], F.softplus(flattened(heads[0], CLASSES)).sum())
    assert not any(value.any() for value in [*found[1:3], *found[6:]])


def test_a_divisor_is_at_least_one(backend, device):
    s = Setting(device)
    heads = heads_of(s)
    targets = s.targets(CLASSES)
    assignment = assigned(heads, targets)
    box_losses = []
    for total in (0.25, 1.0, 4.0):
        scaled = assignment._replace(quality=assignment.quality * total / assignment.quality.sum())
        box_losses.append(ops.dense_loss(*heads, targets, STRIDES, YOLO, assignment=scaled)["bbox_regression"].item())
    assert box_losses == pytest.approx([box_losses[1] / 4, box_losses[1], box_losses[1]], rel=1e-5)


@pytest.mark.parametrize(("head", "name"), [(0, "classification"), (1, "bbox_regression")])
def test_a_nan_far_from_any_box_reaches_the_loss(head, name, every_backend, device):
    heads = heads_of(Setting(device, images=1), bins=4)
    heads[head][0].data[0, 1, -1, -1] = torch.nan
    targets = [{"boxes": torch.tensor([[2.0, 2, 30, 30]], device=device), "labels": torch.tensor([1], device=device)}]
    losses = ops.dense_loss(*heads, targets, STRIDES, YOLO)
    assert [key for key, loss in losses.items() if loss.isnan()] == [name]


@pytest.mark.parametrize("fault", ["box's label", "label", "negative label", "box_index", "padding's index"])
def test_what_has_no_class_or_no_box_makes_the_loss_nan(fault, backend, device):
    s = Setting(device)
    heads = heads_of(s)
    targets = s.targets(CLASSES)
    targets.labels[1, 2] = 99  # padding
    assignment = assigned(heads, targets)
    assert ops.dense_loss(*heads, targets, STRIDES, YOLO, assignment=assignment)["classification"].isfinite()
    location = assignment.labels[1].argmax()
    tensor, column, value = {
        "box's label": (targets.labels, 1, CLASSES),
        "label": (assignment.labels, location, 2**40),
        "negative label": (assignment.labels, location, -3),
        "box_index": (assignment.box_index, location, 2**40),
        "padding's index": (assignment.box_index, location, 2),
    }[fault]
    tensor[1, column] = value
    assert ops.dense_loss(*heads, targets, STRIDES, YOLO, assignment=assignment)["classification"].isnan()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["yolo", "gfl", "rtmdet"])
def test_nothing_depends_on_the_rows_of_no_image(preset, every_backend, device):
    """The kernel that groups flat targets leaves those rows as it found them."""
    s = Setting(device)
    heads = heads_of(s, bins=4)
    config = getattr(DenseConfig, preset)()
    flat = FlatTargets(s.random_boxes(4), *torch.tensor([[0, 1, 2, 3], [2, 1, -1, 1]], device=device))
    rows = group_rows(*flat, like=heads[0][0])
    owned = FlatTargets(*[field[[1, 3]] for field in flat])
    expected = differentiated(ops.dense_loss(*heads, owned, STRIDES, config), heads)
    assert expected[1] > 0
    whole_image = [1, 1, 95, 63]
    for box, label in (([torch.nan, -torch.inf, torch.inf, 1e38], 2**62), (whole_image, 4), (whole_image, IGNORED)):
        rows.boxes[[0, 3]] = rows.boxes.new_tensor(box)
        rows.labels[[0, 3]] = label
        found = differentiated(ops.dense_loss(*heads, rows, STRIDES, config), heads)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("config", [pytest.param(YOLO, marks=pytest.mark.slow), DenseConfig.gfl()], ids=["yolo", "gfl"])
def test_the_mean_over_ranks_is_the_loss_of_the_joint_batch(config, backend, device, monkeypatch):
    s = Setting(device, image_size=(48, 64), boxes=2)
    heads = heads_of(s, bins=4)
    boxes, labels, counts = s.targets(CLASSES)
    counts[1] = 0
    expected = differentiated(ops.dense_loss(*heads, Targets(boxes, labels, counts), STRIDES, config), heads)

    def on_rank(rank):
        own = slice(rank, rank + 1)
        targets = Targets(boxes[own], labels[own], counts[own])
        return ops.dense_loss(*[[x[own] for x in head] for head in heads], targets, STRIDES, config, "group")

    sent = []
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: sent.append(tensor.clone()))
    for rank in range(2):
        on_rank(rank)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: tensor.copy_(sent[0] + sent[1]))
    first, second = (on_rank(rank) for rank in range(2))
    found = differentiated({name: (first[name] + second[name]) / 2 for name in first}, heads)
    for actual, wanted in zip(found, expected, strict=True):
        assert_agree(actual, wanted)


@pytest.mark.slow
def test_one_graph_with_gradients(backend, device):
    torch.compiler.reset()
    s = Setting(device)
    heads = heads_of(s, bins=4)
    targets = s.targets(CLASSES)

    def call(logits, distances):
        return ops.dense_loss(logits, distances, targets, STRIDES, YOLO), ops.expected_distances(distances)

    compiled = torch.compile(call, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    results = [differentiated(losses, heads) + sides for losses, sides in (compiled(*heads), call(*heads))]
    for actual, expected in zip(*results, strict=True):
        assert_agree(actual, expected)


@pytest.mark.parametrize("preset", ["yolo", "gfl", "tood", "rtmdet"])
def test_launches_and_syncs(preset, kernels, device):
    s = Setting(device, images=16, boxes=50)
    heads = heads_of(s, bins=16)
    targets = s.targets(CLASSES)
    config = getattr(DenseConfig, preset)()
    inputs = [*heads[0], *heads[1]]
    counted = cost.count(
        lambda: torch.autograd.grad(sum(ops.dense_loss(*heads, targets, STRIDES, config).values()), inputs)
    )
    assert (counted.launches <= 20, counted.syncs) == (True, 0), counted


def test_bad_arguments(device):
    s = Setting(device)
    heads = heads_of(s, bins=4)
    targets = s.targets(CLASSES)
    assignment = assigned(heads, targets)
    for changes, error, message in [
        ({"config": DenseConfig.yolo(l1_loss=True)}, ValueError, "l1_loss is for distances without bins"),
        ({"class_weights": torch.ones(4, device=device)}, ValueError, r"class_weights must be \[5\]"),
        ({"ignored": assignment.quality}, TypeError, "ignored must be bool"),
        ({"assignment": assignment.labels}, TypeError, "assignment needs"),
        ({"assignment": assignment._replace(labels=assignment.quality)}, TypeError, "labels must be integers"),
        (
            {"assignment": assignment._replace(quality=assignment.quality[:1])},
            ValueError,
            r"quality must be \[2, 126\]",
        ),
    ]:
        with pytest.raises(error, match=message):
            ops.dense_loss(*heads, targets, STRIDES, **{"config": YOLO} | changes)
