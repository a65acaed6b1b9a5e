"""The mask and keypoint losses, against their definitions written out one positive at a time."""

import math

import pytest
import torch
import torch.nn.functional as F

from bench.harness.cost import count
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import Setting
from tridet.diagnostics.workloads import yolo
from tridet.ops.dense.group_rows import Rows
from tridet.ops.instances.keypoint_loss import keypoint_loss
from tridet.ops.instances.mask_loss import mask_loss

SIZE = (64, 128)
# The second image is empty, and no image owns the last row. Edges lie on pixels, between them, and beyond the image.
BOXES = [[8, 4, 40, 32], [-9, -5, 140, 70], [50.5, 9.5, 51.5, 30], [70.3, 20.9, 127, 63.2], [1, 1, 9, 9], [0, 0, 9, 9]]
STARTS, ENDS = [0, 3, 3], [3, 3, 5]


def assigned(s):
    """Box 1 has more positives than one matrix product takes, and box 4 none. One index names no box."""
    box_index = torch.full((3, 168), -1)
    box_index[0, [3, 130, 166]] = 0
    box_index[0, 20:58:2] = 1
    box_index[0, 0] = 2
    box_index[2, [7, 167]] = 0
    positives = [(image, at, box_index[image, at].item()) for image, at in (box_index >= 0).nonzero().tolist()]
    box_index[1, 5] = box_index[2, 9] = 2
    rows = Rows(*(torch.tensor(values, device=s.device) for values in (BOXES, [0] * 6, STARTS, ENDS)))
    return box_index.to(s.device), rows, positives


def assert_same(losses, expected, inputs):
    weights = [3.0, 0.5]
    results = []
    for values in (losses, expected):
        total = sum(weight * value for weight, value in zip(weights, values))
        results.append([*values, *torch.autograd.grad(total, inputs)])
    for actual, wanted in zip(*results, strict=True):
        assert_agree(actual, wanted)


def mask_inputs(s, channels=4, indexed=True):
    marks = torch.randint(4, (3, 16, 32), generator=s.generator, dtype=torch.uint8)
    masks = marks if indexed else torch.rand(6, 16, 32, generator=s.generator)
    return s.randn(3, channels, 168, std=0.5), s.randn(3, channels, 16, 32), masks.to(s.device)


@pytest.mark.parametrize(("channels", "indexed", "channels_last"), [(32, True, False), (20, False, True)])
def test_the_mask_loss_is_its_definition(channels, indexed, channels_last, backend, device):
    s = Setting(device, channels_last=channels_last)
    box_index, rows, positives = assigned(s)
    coefficients, prototypes, masks = mask_inputs(s, channels, indexed)
    terms = []
    for image, location, index in positives:
        x1, y1, x2, y2 = (edge / 4 for edge in BOXES[STARTS[image] + index])
        window = slice(max(0, math.ceil(y1)), math.ceil(y2)), slice(max(0, math.ceil(x1)), math.ceil(x2))
        logits = (coefficients[image, :, location, None, None] * prototypes[image]).sum(0)[window]
        truth = (masks[image] == index + 1 if indexed else masks[STARTS[image] + index])[window]
        terms.append((F.softplus(logits) - truth * logits).sum() / ((x2 - x1) * (y2 - y1)))
    loss = mask_loss(coefficients, prototypes, masks, box_index, rows, SIZE, indexed=indexed)
    assert_same([loss], [sum(terms) / len(terms)], [coefficients, prototypes])


def keypoint_inputs(s, values=3, truth_values=3):
    keypoints = torch.rand(6, 9, 3, generator=s.generator)
    keypoints[..., 2] = torch.randint(3, (6, 9), generator=s.generator)
    keypoints[2, :, 2] = 0
    sigmas = torch.linspace(0.5, 2, 9, device=s.device)
    return s.randn(3, 9 * values, 168), keypoints[..., :truth_values].to(s.device), sigmas


@pytest.mark.parametrize(("values", "truth_values"), [(3, 3), (2, 3), (2, 2)])
def test_the_keypoint_loss_is_its_definition(values, truth_values, backend, device):
    s = Setting(device, image_size=SIZE)
    box_index, rows, positives = assigned(s)
    predicted, keypoints, sigmas = keypoint_inputs(s, values, truth_values)
    cells = [(x, y, stride) for stride in yolo.STRIDES for y in range(64 // stride) for x in range(128 // stride)]
    terms = []
    for image, location, index in positives:
        x, y, stride = cells[location]
        x1, y1, x2, y2 = BOXES[STARTS[image] + index]
        truth = keypoints[STARTS[image] + index]
        outputs = predicted[image, :, location].view(9, values)
        visible = truth[:, 2] > 0 if truth_values == 3 else torch.ones_like(sigmas, dtype=torch.bool)
        errors = (2 * outputs[:, :2] + truth.new_tensor([x, y])) * stride - truth[:, :2] * truth.new_tensor([128, 64])
        similarity = (-errors.square().sum(1) / (2 * (x2 - x1) * (y2 - y1) * (2 * sigmas) ** 2)).exp()  # as in COCO
        entropy = F.binary_cross_entropy_with_logits(outputs[:, -1], visible.float()) * (values == 3)
        terms.append(torch.stack([(1 - similarity)[visible].sum() / max(1, visible.sum()), entropy]))
    losses = keypoint_loss(predicted, keypoints, sigmas, box_index, rows, yolo.levels_of(s), SIZE)
    assert_same(losses, sum(terms) / len(terms), [predicted])


def both_losses(s, box_index, rows, masks, keypoints):
    return [
        mask_loss(*masks, box_index, rows, SIZE, indexed=True),
        *keypoint_loss(*keypoints, box_index, rows, yolo.levels_of(s), SIZE),
    ]


def test_without_positives_all_is_zero_but_for_a_nan_among_the_prototypes(backend, device):
    s = Setting(device, image_size=SIZE)
    box_index, rows, _ = assigned(s)
    masks, keypoints = mask_inputs(s), keypoint_inputs(s)
    losses = both_losses(s, box_index.fill_(-1), rows, masks, keypoints)
    for result in (*losses, *torch.autograd.grad(sum(losses), [*masks[:2], keypoints[0]])):
        assert not result.any()
    masks[1].detach()[1, 2, 3, 4] = math.nan
    assert mask_loss(*masks, box_index, rows, SIZE, indexed=True).isnan()


def test_few_launches_no_sync_and_one_graph(kernels, device):
    s = Setting(device, image_size=SIZE)
    box_index, rows, _ = assigned(s)
    masks, keypoints = mask_inputs(s), keypoint_inputs(s)
    arguments = s, box_index, rows, masks, keypoints
    cost = count(lambda: torch.autograd.grad(sum(both_losses(*arguments)), [*masks[:2], keypoints[0]]))
    assert (cost.launches <= 20, cost.syncs) == (True, 0)
    levels = yolo.levels_of(s)
    for call in (
        lambda: mask_loss(*masks, box_index, rows, SIZE, indexed=True),
        lambda: keypoint_loss(*keypoints, box_index, rows, levels, SIZE)[0],
    ):
        assert_agree(torch.compile(call, fullgraph=True, backend="eager")(), call())


def test_shapes_that_do_not_fit_are_named(device):
    s = Setting(device, image_size=SIZE)
    box_index, rows, _ = assigned(s)
    with pytest.raises(ValueError, match=r"masks must be \[6, 16, 32\]"):
        mask_loss(*mask_inputs(s), box_index, rows, SIZE, indexed=False)
    with pytest.raises(ValueError, match="1 to 128 prototypes, got 129"):
        mask_loss(*mask_inputs(s, 129), box_index, rows, SIZE, indexed=True)
    with pytest.raises(ValueError, match="each of 9 keypoints needs 2 or 3 values"):
        keypoint_loss(*keypoint_inputs(s, 4), box_index, rows, yolo.levels_of(s), SIZE)
