"""Pairwise IoU and the drop-in losses against torchvision in float64."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from tridet import ops
from tridet.diagnostics.agreement import TOLERANCE, assert_agree

IOU_LOSSES = ["generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"]
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
SEEDS = st.integers(0, 999)
REDUCTIONS = st.sampled_from(["none", "mean", "sum"])


def boxes(*shape):
    corner = torch.rand(*shape, 2) * 20
    return torch.cat([corner, corner + 2 + torch.rand(*shape, 2) * 20], -1)


def differentiated(op, *inputs, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = op(*inputs, **options)
    upstream = torch.cos(torch.arange(result.numel())).mul(8).round().view(result.shape).to(result)
    return [result, *torch.autograd.grad(result, inputs, upstream)]


def check(name, inputs, dtype, device, **options):
    inputs = [tensor.to(dtype) for tensor in inputs]
    results = differentiated(getattr(ops, name), *[tensor.to(device) for tensor in inputs], **options)
    expected = differentiated(getattr(torchvision.ops, name), *[tensor.double() for tensor in inputs], **options)
    for actual, wanted in zip(results, expected):
        assert_agree(actual, wanted, TOLERANCE[actual.dtype])


@pytest.mark.parametrize("name", ["box_iou", "generalized_box_iou"])
@given(seed=SEEDS, dtype=DTYPES, leading=st.sampled_from([(), (2,), (2, 1)]), rows=st.sampled_from([1, 7, 140]))
def test_pairwise_iou(name, backend, device, seed, dtype, leading, rows):
    torch.manual_seed(seed)
    # Edges tie, but boxes never just touch: PyTorch's versions disagree on the gradient there.
    pair = [boxes(*leading, count).floor() + torch.tensor([0, 0, 0.5, 0.5]) for count in (rows, 33)]
    check(name, pair, dtype, device)


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_other_formats(fmt, backend, device):
    check("box_iou", [boxes(5), boxes(6)], torch.float32, device, fmt=fmt)


def test_iou_has_torchvisions_bits_at_any_size(backend, device):
    for rows, columns in ((0, 3), (9, 4), (700, 7), (70, 90)):
        first, second = boxes(rows), boxes(columns)
        assert torch.equal(
            ops.box_iou(first.to(device), second.to(device)).cpu(), torchvision.ops.box_iou(first, second)
        )


@pytest.mark.parametrize("name", IOU_LOSSES)
@given(seed=SEEDS, dtype=DTYPES, shape=st.sampled_from([(), (5,), (2, 150)]), reduction=REDUCTIONS)
def test_iou_losses(name, backend, device, seed, dtype, shape, reduction):
    torch.manual_seed(seed)
    check(name, [boxes(*shape), boxes(*shape)], dtype, device, reduction=reduction)


@given(
    seed=SEEDS,
    dtype=DTYPES,
    shape=st.sampled_from([(), (7,), (30, 91)]),
    alpha=st.sampled_from([-1, 0.25, 1]),
    gamma=st.sampled_from([0, 1.5, 2]),
    reduction=REDUCTIONS,
    soft=st.booleans(),
)
def test_focal_loss(every_backend, device, seed, dtype, shape, alpha, gamma, reduction, soft):
    torch.manual_seed(seed)
    inputs = [torch.randn(shape) * 3, torch.rand(shape) if soft else torch.rand(shape).round()]
    check("sigmoid_focal_loss", inputs, dtype, device, alpha=alpha, gamma=gamma, reduction=reduction)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_focal_loss_of_labels_equals_that_of_one_hot_targets(reduction, backend, device):
    logits, labels = torch.randn(2, 500, 91, device=device), torch.randint(-1, 91, (2, 500), device=device)
    one_hot = torch.nn.functional.one_hot(labels + 1, 92)[..., 1:].float()
    results = differentiated(lambda x: ops.sigmoid_focal_loss(x, labels, reduction=reduction), logits)
    expected = differentiated(lambda x: torchvision.ops.sigmoid_focal_loss(x, one_hot, reduction=reduction), logits)
    for actual, wanted in zip(results, expected):
        assert_agree(actual, wanted)
    assert ops.sigmoid_focal_loss(logits[0, :2], labels.new_tensor([91, 0])).isnan().all(1).tolist() == [True, False]


def test_degenerate_boxes(backend, device):
    point, square = torch.tensor([[3.0] * 4], device=device), torch.tensor([[0.0, 0, 10, 10]], device=device)
    for op in (ops.box_iou, ops.generalized_box_iou):
        assert all(not value.any() for value in differentiated(op, point, point))
    for name in IOU_LOSSES:
        for box in ([5, 5, 5, 5], [2, 5, 8, 5], [5, 2, 5, 8]):
            assert all(x.isfinite().all() for x in differentiated(getattr(ops, name), square.new_tensor([box]), square))


def test_a_saturated_logit_has_a_gradient(backend, device):
    logit = torch.tensor([17.0], device=device, requires_grad=True)
    ops.sigmoid_focal_loss(logit, torch.ones_like(logit), gamma=0.5).backward()
    assert logit.grad.item() == pytest.approx(-3.16e-12, rel=5e-3, abs=0)


@pytest.mark.parametrize("name", ["sigmoid_focal_loss", *IOU_LOSSES])
def test_the_mean_of_nothing_is_zero(name, backend, device):
    nothing = torch.zeros(0, 4, device=device)
    assert differentiated(getattr(ops, name), nothing, nothing, reduction="mean")[0] == 0


def test_half_precision_sums_are_float32(backend, device):
    logits = torch.full((3000,), 60.0, dtype=torch.float16, device=device)
    total = ops.sigmoid_focal_loss(logits, torch.zeros_like(logits), reduction="sum")
    assert (total.dtype, total.item()) == (torch.float32, pytest.approx(135_000))


@pytest.mark.parametrize("name", ["box_iou", "sigmoid_focal_loss", "generalized_box_iou_loss"])
def test_second_derivatives(name, backend, device):
    first, second, results = boxes(3).to(device) / 40, boxes(3).to(device) / 42, []
    for home in (ops, torchvision.ops):
        x = first.clone().requires_grad_()
        [gradient] = torch.autograd.grad(getattr(home, name)(x, second).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), x)[0])
    assert_agree(*results, 1e-4)


@pytest.mark.parametrize("name", ["box_iou", "generalized_box_iou", "sigmoid_focal_loss", *IOU_LOSSES])
def test_a_drop_in_can_be_bound_in_torchvisions_place(name, monkeypatch):
    first = boxes(3) / 50
    second = boxes(3) / 50
    expected = getattr(torchvision.ops, name)(first, second)
    monkeypatch.setattr(torchvision.ops, name, getattr(ops, name))
    assert_agree(getattr(torchvision.ops, name)(first, second), expected)


def test_bad_arguments():
    for call, message in [
        (lambda: ops.box_iou(boxes(2)[:, :3], boxes(2)), "boxes1 must be"),
        (lambda: ops.box_iou(boxes(2), boxes(2), "yxyx"), "fmt must be"),
        (lambda: ops.generalized_box_iou_loss(boxes(2), boxes(3)), "do not broadcast"),
        (lambda: ops.complete_box_iou_loss(boxes(2), boxes(2), "max"), "Invalid reduction"),
        (lambda: ops.sigmoid_focal_loss(torch.zeros(2, 3), torch.zeros(2)), "targets must have"),
        (lambda: ops.sigmoid_focal_loss(torch.zeros(2), torch.zeros(2), alpha=2), "alpha must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
