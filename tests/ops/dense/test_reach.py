"""With `full_reach`, a box goes only to locations whose bins can describe it."""

import pytest
import torch

import tridet
from tridet import Targets, ops
from tridet.detection.dense import initial_bin_logits
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import Setting
from tridet.ops import DenseConfig

STRIDES = (8, 16, 32, 64, 128)
BINS = 16
RULES = {
    "task_aligned": DenseConfig.yolo(full_reach=True),
    "atss": DenseConfig.gfl(locations="cell", full_reach=True),
    "dynamic_k": DenseConfig.rtmdet(locations="cell", full_reach=True),
}


def untrained_head(images, size, strides=STRIDES):
    shapes = [(-(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
    bin_logits = initial_bin_logits(BINS, -1)[:, None, None]
    logits = [torch.full((images, 1, *shape), -4.6) for shape in shapes]
    return logits, [bin_logits.repeat(images, 1, *shape) for shape in shapes]


def one_box_each(boxes):
    return Targets.from_list([{"boxes": torch.tensor([box]).float(), "labels": torch.tensor([0])} for box in boxes])


def distances_in_strides(box, maps, strides=STRIDES):
    """[L, 4] from each cell's centre to the box's sides."""
    x1, y1, x2, y2 = box
    levels = []
    for level, stride in zip(maps, strides):
        y, x = ((torch.cartesian_prod(*map(torch.arange, level.shape[2:])) + 0.5) * stride).T
        levels.append(torch.stack([x - x1, y - y1, x2 - x, y2 - y], 1) / stride)
    return torch.cat(levels)


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_every_bar_gets_locations_and_all_of_them_reach_its_sides(name, upright):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(217, 1250, (12,), generator=generator).tolist()
    thicknesses = torch.randint(1, 70, (12,), generator=generator).tolist()
    sizes = [(600, 12)] * 4 + [(1200, 14)] * 4 + list(zip(lengths, thicknesses))
    corners = torch.randint(0, 30, (len(sizes), 2), generator=generator).tolist()
    boxes = [[x, y, x + length, y + thickness] for (x, y), (length, thickness) in zip(corners, sizes)]
    boxes.append([8, 26, 608, 38])  # midway between two rows of stride 32
    if upright:
        boxes = [[y1, x1, y2, x2] for x1, y1, x2, y2 in boxes]
    logits, distances = untrained_head(len(boxes), (1280, 104) if upright else (104, 1280))
    assignment = ops.dense_assign(logits, distances, one_box_each(boxes), STRIDES, RULES[name])
    for box, box_index, quality in zip(boxes, assignment.box_index, assignment.quality):
        needed = distances_in_strides(box, logits)[box_index == 0]
        assert quality.max() > 0, box
        assert -1 <= needed.min() <= needed.max() <= BINS - 2, box


def test_the_losses_lead_to_the_whole_bar_from_locations_outside_it():
    """The distribution loss is least at the two bins around each distance, and there the box loss is 0."""
    box = [8, 26, 608, 38]
    logits, distances = untrained_head(1, (64, 640))
    targets = one_box_each([box])
    config = RULES["task_aligned"]
    assignment = ops.dense_assign(logits, distances, targets, STRIDES, config)
    needed = distances_in_strides(box, logits)
    positive = assignment.box_index[0] == 0
    assert (needed[positive].amin(1) < 0).all()
    shares = (1 - (needed[..., None] - torch.arange(-1, BINS - 1)).abs()).clamp(min=1e-12)
    ideal = shares.log().flatten(1).T[None].requires_grad_()
    flat_logits = torch.cat([level.flatten(2) for level in logits], 2)
    options = {"level_shapes": [level.shape[2:] for level in logits]}
    options["assignment"] = assignment._replace(quality=positive[None].float())
    losses = ops.dense_loss(flat_logits, ideal, targets, STRIDES, config, **options)
    assert losses["bbox_regression"] < 1e-4
    assert torch.autograd.grad(losses["distribution"], ideal)[0].abs().max() < 1e-6
    assert_agree(ops.expected_distances(ideal, config.first_bin)[0].T[positive], needed[positive])


@pytest.mark.parametrize("name", RULES)
def test_a_box_that_no_level_spans_goes_to_the_coarsest(name):
    logits, distances = untrained_head(1, (64, 640), (8, 16))
    assignment = ops.dense_assign(logits, distances, one_box_each([[8, 6, 608, 58]]), (8, 16), RULES[name])
    fine, coarse = (assignment.box_index[0] == 0).split([8 * 80, 4 * 40])
    assert (bool(fine.any()), bool(coarse.any())) == (False, True)


@pytest.mark.parametrize(
    "config",
    [*RULES.values(), pytest.param(DenseConfig.tood(full_reach=True), marks=pytest.mark.slow)],
    ids=[*RULES, "tood"],
)
def test_the_kernels_and_the_cpu_equal_the_reference(config, backend, device):
    """With 4 bins, stride 8 spans 24 px, stride 16 spans 48 and stride 32 spans 96."""
    strides = STRIDES[:3]
    setting = Setting(device, images=1, image_size=(64, 128))
    logits = setting.maps(2, strides, mean=-2)
    distances = setting.maps(4 * 4, strides, std=0.3)
    boxes = [[3, 29, 93, 35], [101, 5, 104, 47], [2, 2, 126, 22], [20, 38, 62, 63], [70, 45, 88, 61]]
    targets = Targets.from_list([{"boxes": torch.tensor(boxes).float(), "labels": torch.tensor([0, 1, 0, 1, 0])}])
    arguments = (logits, distances, targets.to(device), strides, config)

    def results():
        assignment = ops.dense_assign(*arguments)
        losses = ops.dense_loss(*arguments, assignment=assignment)
        gradients = torch.autograd.grad(sum(losses.values()), distances)
        return [*assignment, *losses.values(), *gradients, *ops.expected_distances(distances, config.first_bin)]

    with tridet.backend("reference"):
        expected = results()
    assert len(expected[0].unique()) >= 5
    for actual, wanted in zip(results(), expected, strict=True):
        assert_agree(actual, wanted, 1e-4)


def test_a_head_without_bins_is_refused():
    logits, distances = untrained_head(1, (32, 32))
    plain = [level[:, :4] for level in distances]
    with pytest.raises(ValueError, match="at least 3 a side, got 1"):
        ops.dense_assign(logits, plain, one_box_each([[0, 0, 9, 9]]), STRIDES, RULES["atss"])
