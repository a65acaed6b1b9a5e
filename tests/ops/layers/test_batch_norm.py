"""`batch_norm_act` against `F.batch_norm` in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from tridet.diagnostics.agreement import assert_agree
from tridet.ops.layers.batch_norm import batch_norm_act

ACTIVATIONS = {None: torch.clone, "relu": F.relu, "relu6": F.relu6, "silu": F.silu, "hardswish": F.hardswish}
LAYOUTS = (torch.contiguous_format, torch.channels_last)


def pytorch(x, mean, variance, weight, bias, training, momentum, eps, activation, residual, residual_after=False):
    y = F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    if residual is None:
        return ACTIVATIONS[activation](y)
    return ACTIVATIONS[activation](y) + residual if residual_after else ACTIVATIONS[activation](y + residual)


def compare(device, shape, layout, activation, residual=None, training=True, dtype=torch.float32, **options):
    """`residual` is None, "before" or "after". The upstream gradient is a slice, as a concatenation gives."""
    channels = shape[1]

    def draw(*size):
        return torch.randn(size, device=device).to(dtype).contiguous(memory_format=layout)

    tensors = {
        "x": draw(*shape) * 2 + options.get("mean", 1),
        "mean": torch.randn(channels, device=device),
        "variance": torch.rand(channels, device=device) + 0.5,
        "weight": torch.randn(channels, device=device) * 3,
        "bias": torch.randn(channels, device=device),
        "residual": draw(*shape) if residual else None,
    } | dict.fromkeys(options.get("absent", ()))
    learned = [
        name for name in options.get("learned", ("x", "weight", "bias", "residual")) if tensors[name] is not None
    ]
    upstream = draw(shape[0], channels + 16, *shape[2:])[:, 8:-8]
    runs = []
    for function, convert in ((batch_norm_act, torch.clone), (pytorch, torch.Tensor.double)):
        own = {name: None if x is None else convert(x).requires_grad_(name in learned) for name, x in tensors.items()}
        *inputs, added = own.values()
        y = function(*inputs, training, 0.03, 1e-3, activation, added, residual_after=residual == "after")
        gradients = torch.autograd.grad(y, [own[name] for name in learned], upstream.to(y.dtype))
        running = {name: own[name] for name in ("mean", "variance") if own[name] is not None}
        runs.append({"output": y, **running, **dict(zip(learned, gradients))})
    found, expected = runs
    assert found["output"].dtype == dtype
    assert found["output"].is_contiguous(memory_format=layout)
    for name, value in found.items():
        tolerance = options.get("tolerance", 1e-4 if value.dtype == torch.float32 else None)
        assert_agree(value, expected[name].to(value.dtype), tolerance, lambda sizes: sizes.mean(), name)
    return found, expected


@pytest.mark.parametrize("residual", [None, "before", "after"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_equals_pytorchs_calls(activation, residual, backend, device):
    draws = random.Random(f"{activation} {residual}")
    for training, layout in zip((True, False), draws.sample(LAYOUTS, 2)):
        shape = draws.randint(2, 3), draws.randint(2, 3), draws.randint(2, 8), draws.randint(2, 8)
        compare(device, shape, layout, activation, residual, training)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((2, 72, 5, 7), torch.channels_last),  # two blocks of channels, and three chunks
        ((300, 2, 4, 4), torch.contiguous_format),  # a tile holds many planes
        ((90, 2, 7, 7), torch.contiguous_format),
        ((2, 2, 57, 47), torch.contiguous_format),  # a plane holds more than a tile
        ((2, 1, 56, 47), torch.contiguous_format),
        ((5, 3, 1, 1), torch.contiguous_format),
    ],
)
@pytest.mark.parametrize("programs", [1, 1056])
def test_tiles_and_chunks_cover_the_map_once(shape, layout, programs, kernels, device, monkeypatch):
    from tridet_kernels.layers import batch_norm, channel_tiles

    monkeypatch.setattr(channel_tiles, "PROGRAMS", programs)
    monkeypatch.setattr(batch_norm, "tiling", channel_tiles.tiling.__wrapped__)
    compare(device, shape, layout, "silu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once(dtype, backend, device):
    compare(device, (2, 8, 5, 4), torch.channels_last, "relu", "before", dtype=dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_mean_leaves_the_variance_accurate(layout, backend, device):
    """float32 holds the mean to 5e-4, which bounds the output's accuracy. A sum of squares would lose all of it."""
    found, expected = compare(device, (2, 2, 40, 40), layout, "silu", mean=1e4, tolerance=5e-3, learned=["x"])
    assert_agree(found["variance"], expected["variance"].float(), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"absent": ["weight", "bias", "mean", "variance"]},
        {"learned": ["bias"]},
        {"learned": ["residual"]},
        {"learned": ["x"]},
        {"learned": ["x"], "training": False},
    ],
)
def test_absent_and_frozen_inputs(options, backend, device):
    compare(device, (2, 3, 4, 3), torch.channels_last, "relu", "before", **options)


def test_a_nan_stays_in_its_channel(backend, device):
    x = torch.randn(2, 3, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    x[0, 1, 2, 2] = torch.nan
    y = batch_norm_act(x, None, None, training=True, activation="relu6")
    assert y.isnan().all((0, 2, 3)).tolist() == y.isnan().any((0, 2, 3)).tolist() == [False, True, False]


def test_an_empty_batch_is_counted_and_changes_nothing(backend, device):
    plain, ours = (torch.nn.BatchNorm2d(3, device=device) for _ in range(2))
    x = torch.empty(0, 3, 4, 4, device=device)
    plain(x)
    vectors = ours.running_mean, ours.running_var, ours.weight, ours.bias
    batch_norm_act(x, *vectors, True, num_batches_tracked=ours.num_batches_tracked).sum().backward()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert not ours.weight.grad.any()


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_the_backward_pass_keeps_only_the_input(activation, kernels, device):
    x = torch.randn(2, 2, 3, 3, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        batch_norm_act(x, None, None, None, None, True, 0.1, 1e-5, activation, x * 2, residual_after=True)
    assert [tensor.data_ptr() for tensor in saved if tensor.dim() == 4] == [x.data_ptr()]


@pytest.mark.slow
def test_a_compiled_call_updates_the_running_statistics(kernels, device):
    x = torch.randn(2, 3, 4, 4, device=device, requires_grad=True)
    residual = torch.randn_like(x, requires_grad=True)
    runs = []
    for function in (torch.compile(batch_norm_act, fullgraph=True, backend="aot_eager"), pytorch):
        running = torch.zeros(3, device=device), torch.ones(3, device=device)
        y = function(x, *running, None, None, True, 0.1, 1e-5, "silu", residual, residual_after=True)
        runs.append([y, *running, *torch.autograd.grad(y.square().sum(), [x, residual])])
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(1, 3, 1, 1)}, ValueError, "Expected more than 1 value per channel when training"),
        ({"x": torch.ones(2, 3, 4)}, ValueError, r"x must be \[B, C, H, W\]"),
        ({"weight": torch.ones(4)}, RuntimeError, r"weight must be \[3\]"),
        ({"residual": torch.ones(1, 3, 2, 2)}, RuntimeError, "residual must be"),
        ({"activation": "gelu"}, ValueError, "activation must be one of"),
        ({"eps": 0}, ValueError, "eps must be positive"),
        ({"momentum": None}, ValueError, "needs num_batches_tracked"),
        ({"running_var": None}, ValueError, "both be None"),
        ({"running_var": None, "training": False}, RuntimeError, "must be defined in evaluation"),
        ({"running_var": torch.ones(3, requires_grad=True)}, RuntimeError, "not differentiable"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": torch.ones(2, 3, 2, 2), "running_mean": torch.zeros(3), "running_var": torch.ones(3)}
    with pytest.raises(error, match=message):
        batch_norm_act(**arguments | {"training": True} | change)
