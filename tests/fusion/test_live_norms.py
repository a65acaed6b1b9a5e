"""Modules with live batch norm, and MobileNet's, against the stock ones."""

import copy
import functools

import pytest
import torch
from torch import nn
from torchvision.models import mobilenetv2, mobilenetv3
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

import tridet
from tests.fusion.test_fused import assert_all_agree, fused_copy, outputs_and_gradients
from tridet import fusion
from tridet.fusion import normed
from tridet.fusion.coverage import coverage, fused_weights
from tridet.runtime.replay import replayed


def inverted(norm, activation, squeezes, outputs=8):
    config = mobilenetv3.InvertedResidualConfig(8, 3, 16, outputs, squeezes, activation, 1, 1, 1.0)
    return mobilenetv3.InvertedResidual(config, norm)


def resnet(norm):
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), norm(8))
    layers = nn.ModuleDict(
        {
            "conv": nn.Conv2d(8, 4, 3, padding=1, bias=False),
            "norm": norm(4),
            "relu": nn.ReLU(inplace=True),
            "stage": nn.Sequential(Bottleneck(4, 2, downsample=shortcut, norm_layer=norm)),
        }
    )
    return IntermediateLayerGetter(layers, {"stage": "0"})


MODULES = {  # each with the number of its norms
    "resnet": (resnet, 5),
    "basic block": (lambda norm: BasicBlock(8, 8, norm_layer=norm), 2),
    "convolution": (lambda norm: Conv2dNormActivation(8, 4, norm_layer=norm, activation_layer=nn.SiLU), 1),
    "mobilenet v2": (lambda norm: mobilenetv2.InvertedResidual(8, 8, 1, 2, norm), 3),
    "mobilenet v3": (lambda norm: inverted(norm, "HS", True), 3),
    "mobilenet v3 with relu": (
        lambda norm: nn.Sequential(inverted(norm, "RE", False), inverted(norm, "RE", False, 16)),
        6,
    ),
}


@pytest.fixture
def op_calls(monkeypatch):
    calls = []
    op = normed.batch_norm_act
    monkeypatch.setattr(normed, "batch_norm_act", lambda *given, **named: calls.append(1) or op(*given, **named))
    return calls


def build(name, norm=nn.BatchNorm2d, device="cpu"):
    """The stock module with uneven norms, and its fused copy."""
    plain = MODULES[name][0](norm)
    for vector in plain.state_dict().values():
        if vector.dim() == 1:
            vector.uniform_(0.5, 1.5)
    return plain.to(device), fused_copy(plain)


def run(module, x):
    return next(iter(y.values())) if isinstance(y := module(x), dict) else y


def assert_same_step(fused, plain, device="cpu"):
    x = torch.randn(2, 8, 4, 3, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    results = [
        [*outputs_and_gradients(lambda maps, module=module: [run(module, maps[0])], module, [x]), *module.buffers()]
        for module in (fused, plain)
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)  # some gradients are zero but for rounding


@pytest.mark.parametrize("name", MODULES)
def test_under_graphs_every_norm_runs_on_the_op(name, op_calls):
    plain, fused = build(name)
    with tridet.backend("reference"), replayed():
        for _ in range(2):
            assert_same_step(fused, plain)
        assert coverage(fused, fused_weights(fused)).fused >= MODULES[name][1]
    assert len(op_calls) == 2 * MODULES[name][1]


@pytest.mark.parametrize("name", MODULES)
def test_without_graphs_only_large_maps_do(name, op_calls, monkeypatch):
    plain, fused = build(name)
    with tridet.backend("reference"):
        assert_same_step(fused, plain)
        assert not op_calls
        monkeypatch.setattr(normed, "LARGE_MAP", 1)
        assert_same_step(fused, plain)
    lone_norms = name in ("resnet", "mobilenet v3 with relu")  # with neither an activation nor a residual
    assert len(op_calls) == MODULES[name][1] - lone_norms


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"momentum": 0.5, "eps": 0.1}]
)
def test_a_norms_options_act_as_in_pytorch(options, kernels, device, op_calls):
    plain, fused = build("convolution", functools.partial(nn.BatchNorm2d, **options), device)
    with replayed():
        for training in (True, True, False):
            assert_same_step(fused.train(training), plain.train(training), device)
    assert len(op_calls) == 3


def test_statistics_stay_once_tracking_is_switched_off():
    plain, fused = build("convolution")
    plain[1].track_running_stats = fused[1].track_running_stats = False
    with tridet.backend("reference"), replayed():
        assert_same_step(fused, plain)


@pytest.mark.parametrize("name", ["mobilenet v3", "mobilenet v3 with relu"])
def test_mobilenet_with_frozen_norms(name, backend, device, op_calls):
    plain, fused = build(name, FrozenBatchNorm2d, device)
    assert_same_step(fused, plain, device)
    assert len(op_calls) == (0 if "relu" in name else 3)  # with ReLU, the norms fold into the weights


def test_in_evaluation_norms_fold_and_never_go_stale(backend, device):
    plain, fused = build("resnet", device=device)
    x = torch.randn(2, 8, 4, 3, device=device)
    for _ in range(2):
        with torch.no_grad():
            assert_all_agree([run(fused.eval(), x)], [run(plain.eval(), x)])
            assert [len(network.steps) for network in fused.networks()] == [5]
        for module in (fused, plain):
            module.norm.running_var.data.mul_(3)
    assert_same_step(fused, plain, device)  # with gradients for the norms, which a fold cannot give


CHANGES = {
    "hook": lambda norm: norm.register_forward_hook(lambda *call: call[2] * 2),
    "pre-hook": lambda norm: norm.register_forward_pre_hook(lambda _, inputs: inputs[0] ** 2),
    "forward": lambda norm: setattr(norm, "forward", functools.partial(lambda own, x: -own(x), norm.forward)),
    "sync": lambda norm: vars(norm).update(process_group=None) or setattr(norm, "__class__", nn.SyncBatchNorm),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["resnet", "convolution", "mobilenet v3"])
def test_a_changed_norm_is_called(name, change, op_calls):
    plain, fused = build(name)
    with tridet.backend("reference"), replayed():
        assert_same_step(fused, plain)
        for module in (fused, plain):
            CHANGES[change]([part for part in module.modules() if isinstance(part, nn.BatchNorm2d)][-1])
        op_calls.clear()
        assert_same_step(fused, plain)
    assert len(op_calls) < MODULES[name][1]


@pytest.mark.parametrize("residual_after", [False, True])
@pytest.mark.parametrize(("activation", "uses_op"), [(nn.SiLU(), True), (nn.Identity(), True), (nn.GELU(), False)])
def test_conv_norm_act_serves_any_modules(activation, uses_op, residual_after, op_calls):
    conv, norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
    x = torch.randn(2, 3, 4, 4)
    y = copy.deepcopy(norm)(conv(x))
    expected = x + activation(y) if residual_after else activation(y + x)
    with tridet.backend("reference"), replayed():
        assert_all_agree([fusion.conv_norm_act(x, conv, norm, activation, x, residual_after)], [expected])
    assert len(op_calls) == uses_op
