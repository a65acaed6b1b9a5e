import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tridet
from tridet import FlatTargets, Targets, ops
from tridet.core.structures import BACKGROUND, IGNORED
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import Setting
from tridet.ops import ATSS, DenseConfig, DynamicK, TaskAligned

STRIDES = (8, 16, 32)
CONFIGS = {
    "yolo": DenseConfig.yolo(),
    "one_to_one": DenseConfig.yolo(one_to_one=True),
    "ppyoloe": DenseConfig.ppyoloe(),
    "tood": DenseConfig.tood(),
    "gfl": DenseConfig.gfl(),
    "wide_atss": DenseConfig(ATSS(top_k=20, quality="centerness")),
    "rtmdet": DenseConfig.rtmdet(),
    "simota": DenseConfig.simota(),
}
FAMILIES = ["yolo", "gfl", "rtmdet"]


def heads_of(s):
    return s.maps(5, STRIDES, mean=-2), s.maps(4, STRIDES, mean=2, std=0.7)


def one_image(boxes, labels, device):
    return Targets.from_list([{"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)}]).to(device)


def one_row(probabilities, boxes, device):
    """A head with a row of locations at x = 4, 12, 20, ... and y = 4, whose predicted boxes are `boxes`."""
    x = 4 + 8 * torch.arange(len(boxes))
    points = torch.stack([x, torch.full_like(x, 4)], 1).repeat(1, 2)
    distances = (torch.tensor(boxes) - points) * torch.tensor([-1, -1, 1, 1]) / 8
    return [torch.tensor(probabilities).logit().view(1, 1, 1, -1).to(device)], [distances.T[None, :, None].to(device)]


def assert_same(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert_agree(found, wanted, 1e-4)  # a sixth power multiplies float32's rounding


@pytest.mark.parametrize("seed", [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2)]])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_crowd_of_whole_pixel_boxes_equals_the_reference(name, seed, backend, device, monkeypatch):
    monkeypatch.setattr("tridet.cpu.dense.dense_assign.PAIRS_AT_ONCE", 1000)
    size = [(72, 100), (168, 136), (24, 200)][seed]
    s = Setting(device, torch.float32, seed == 1, 2, size, 8, torch.Generator().manual_seed(seed))
    heads = heads_of(s)
    boxes, labels, counts = s.targets(5)
    boxes = (boxes / 4).round() * 4
    boxes[0, 5] = boxes[0, 1]  # these two tie in every conflict
    labels[0, 5] = labels[0, 1]
    boxes[1, 0] = boxes.new_tensor([-30, -20, 18, 22])
    boxes[1, 1] = boxes.new_tensor([33, 9, 35, 12])
    labels[1, 2] = IGNORED
    arguments = (*heads, Targets(boxes, labels, counts), STRIDES, CONFIGS[name])
    with tridet.backend("reference"):
        expected = ops.dense_assign(*arguments)
    assert (expected.box_index >= 0).sum() >= 6
    assert not (expected.box_index[0] == 5).any()
    assert_same(ops.dense_assign(*arguments), expected)


def test_equal_scores_go_to_the_first_locations(every_backend, device):
    box = [0, 0, 48, 8]
    heads = one_row([0.5] * 6, [box] * 6, device)
    for assigner, expected in [
        (TaskAligned(top_k=2), [0, 0, -1, -1, -1, -1]),
        (TaskAligned(top_k=4, one_to_one=True), [0, -1, -1, -1, -1, -1]),
        (DynamicK(top_k=1), [-1, -1, 0, -1, -1, -1]),
        (
            ATSS(top_k=3, anchor_side=16),
            [-1, 0, 0, 0, -1, -1],
        ),  # their anchors' IoUs are equal, and so all reach the mean
    ]:
        found = ops.dense_assign(*heads, one_image([box], [0], device), [8], DenseConfig(assigner))
        assert found.box_index[0].tolist() == expected, assigner


@pytest.mark.parametrize(("rivals", "winner"), [("claimants", 1), ("inside", 2), ("all", 3)])
def test_who_may_win_a_conflict(rivals, winner, every_backend, device):
    """Boxes 0 and 1 claim the first location. The other two overlap its prediction more, but claim the second."""
    boxes = [[0, 0, 6, 8], [0, 0, 8, 8], [0, 0, 20, 8], [5, 0, 32, 8]]
    heads = one_row([0.01, 0.9], [[0, 0, 32, 8], [0, 0, 32, 8]], device)
    config = DenseConfig(TaskAligned(top_k=1, overlap="iou", rivals=rivals, grow_below=0))
    found = ops.dense_assign(*heads, one_image(boxes, [0] * 4, device), [8], config)
    assert found.box_index[0].tolist() == [winner, 3]


def test_a_region_ignores_what_no_box_wins(every_backend, device):
    heads = one_row([0.5, 0.9, 0.5, 0.5, 0.5], [[0, 0, 24, 8]] * 5, device)
    targets = one_image([[4, 0, 30, 8], [0, 0, 24, 8]], [IGNORED, 0], device)
    found = ops.dense_assign(*heads, targets, [8], DenseConfig.yolo(one_to_one=True))
    assert found.box_index[0].tolist() == [BACKGROUND, 1, IGNORED, IGNORED, BACKGROUND]
    assert found.labels[0].tolist() == [BACKGROUND, 0, IGNORED, IGNORED, BACKGROUND]
    assert found.quality[0].tolist() == pytest.approx([0, 1, 0, 0, 0])


@pytest.mark.parametrize("name", FAMILIES)
def test_padding_and_bad_boxes_change_nothing(name, backend, device):
    s = Setting(device, images=1)
    heads = heads_of(s)
    targets = s.targets(5)
    bad = [[0, 0, torch.nan, 40], [0, 0, torch.inf, 40], [40, 40, 0, 0], [20, 20, 20, 20], [0, 0, 64, 64]]
    spoilt = Targets(
        torch.cat([targets.boxes, targets.boxes.new_tensor([bad])], 1),
        torch.cat([targets.labels, targets.labels.new_tensor([[0, 0, 0, 0, 2**40]])], 1),
        targets.counts + 1000,
    )
    found, expected = (ops.dense_assign(*heads, own, STRIDES, CONFIGS[name]) for own in (spoilt, targets))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_flat_heads_and_flat_targets_in_any_order(every_backend, device):
    s = Setting(device, images=3, boxes=2)
    heads = heads_of(s)
    boxes, labels, _ = s.targets(5)
    padded = Targets(boxes, labels, labels.new_tensor([2, 0, 2]))
    expected = ops.dense_assign(*heads, padded, STRIDES, CONFIGS["yolo"])
    order = [4, 2, 0, 3, 5, 1]
    flat = FlatTargets(boxes.flatten(0, 1)[order], labels.flatten()[order], labels.new_tensor([2, -1, 0, 3, 2, 0]))
    logits, distances = (torch.cat([level.flatten(2) for level in head], 2) for head in heads)
    shapes = s.level_shapes(STRIDES)
    found = ops.dense_assign(logits.mT.contiguous().mT, distances, flat, STRIDES, CONFIGS["yolo"], level_shapes=shapes)
    assert_same(found, expected)


@pytest.mark.parametrize("bins", [1, 3, 16])
def test_expected_distances(bins, backend, device):
    maps = Setting(device, torch.bfloat16, channels_last=True).maps(4 * bins, STRIDES, std=3)
    flat = maps[0].flatten(2).contiguous()
    for level, found in zip([*maps, flat], [*ops.expected_distances(maps), ops.expected_distances(flat)]):
        sides = level.detach().float().split(bins, 1)
        means = [sum(k * p for k, p in enumerate(side.softmax(1).unbind(1))) for side in sides]
        assert_agree(found, level.float() if bins == 1 else torch.stack(means, 1))
        assert (found.dtype, found.requires_grad) == (torch.float32, False)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = [value.numel() for value in tree_leaves(result) if isinstance(value, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_cpu_stores_no_matrix_of_5000_boxes_by_locations(name, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    s = Setting(torch.device("cpu"), images=1, image_size=(320, 320), boxes=5000)
    heads = heads_of(s)
    with LargestTensor() as largest:
        found = ops.dense_assign(*heads, s.targets(5), STRIDES, CONFIGS[name])
    assert found.box_index.max() > 4000
    assert largest.elements <= 5000 * 2100 / 10


def test_bad_settings():
    for call, error, message in [
        (lambda: TaskAligned(top_k=33), ValueError, "top_k must be finite and at most 32"),
        (lambda: TaskAligned(top_k=2.5), TypeError, "top_k must be an integer"),
        (lambda: TaskAligned(alpha="1"), TypeError, "alpha must be a number"),
        (lambda: TaskAligned(one_to_one="no"), TypeError, "one_to_one must be True or False"),
        (lambda: TaskAligned(beta=0), ValueError, "beta must be finite and above 0"),
        (lambda: DynamicK(radius=float("nan")), ValueError, "radius must be"),
        (lambda: ATSS(quality="giou"), ValueError, "quality must be one of"),
        (lambda: DenseConfig.yolo(class_loss="l2"), ValueError, "class_loss must be one of"),
        (lambda: DenseConfig("atss"), TypeError, "assigner must be one of ATSS, TaskAligned, DynamicK"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_bad_arguments(device):
    s = Setting(device)
    logits, distances = heads_of(s)
    targets = s.targets(5)
    flat = {"class_logits": logits[0].flatten(2), "distances": distances[0].flatten(2), "strides": [8]}
    good = {
        "class_logits": logits,
        "distances": distances,
        "targets": targets,
        "strides": STRIDES,
        "config": CONFIGS["yolo"],
    }
    for changes, error, message in [
        ({"distances": logits}, ValueError, "4 channels, or 4 times"),
        ({"distances": distances[:2]}, ValueError, "distances has 2 levels"),
        ({"distances": flat["distances"]}, TypeError, "both be lists"),
        ({"strides": STRIDES[:2]}, ValueError, "3 levels but 2 strides"),
        ({"config": ops.FCOSConfig()}, TypeError, "must be a DenseConfig"),
        (flat, ValueError, "level_shapes must be given"),
        (flat | {"level_shapes": [(8, 8)]}, ValueError, "64 locations, but class_logits 96"),
        ({"objectness": s.maps(1, STRIDES)}, ValueError, "uses objectness"),
        ({"targets": FlatTargets(targets.boxes[0], targets.labels[0], targets.boxes[0, :, 0])}, TypeError, "integers"),
    ]:
        with pytest.raises(error, match=message):
            ops.dense_assign(**good | changes)
