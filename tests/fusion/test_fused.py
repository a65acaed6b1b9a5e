"""Fused layers against the modules that they stand for."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from tests.support import stock
from tridet import fusion
from tridet.diagnostics.agreement import assert_agree
from tridet.fusion import backbone as fused_backbone
from tridet.fusion.heads import Head, Predictor
from tridet.fusion.sequence import Chain


def outputs_and_gradients(call, module, inputs):
    outputs = list(call(inputs))
    total = sum((output * torch.cos(output.detach() * 3)).sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(total, [x for x in (*inputs, *module.parameters()) if x.requires_grad])]


def assert_all_agree(actual, expected):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_agree(*pair, 2e-4, name=str(index))


def fused_copy(module):
    fused = copy.deepcopy(module)
    fusion.fuse(fused)
    return fused


def pyramid_results(backbone, image):
    return outputs_and_gradients(lambda inputs: backbone(inputs[0]).values(), backbone, [image])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_backbone_on_sizes_that_do_not_halve_evenly(layout, backend, device):
    plain = stock.unsettle(stock.backbone(dense=True)).to(device, memory_format=layout)
    fused = fused_copy(plain)
    image = torch.randn(2, 3, 37, 53, device=device, requires_grad=True)
    assert_all_agree(pyramid_results(fused, image), pyramid_results(plain, image))


def test_frozen_parts_get_no_gradient_and_keep_nothing(kernels, device):
    plain = stock.unsettle(stock.backbone()).to(device)
    for frozen in (plain.body.conv1, plain.body.layer1, plain.body.layer2[0].conv2, plain.fpn.layer_blocks[0]):
        frozen.requires_grad_(False)
    fused = fused_copy(plain)
    image = torch.randn(1, 3, 32, 32, device=device)
    assert_all_agree(pyramid_results(fused, image), pyramid_results(plain, image))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        fused(image)
    assert max(x.shape[-1] for x in saved if x.dim() == 4) == 4  # the frozen stem's maps are 8 and 16 wide


CHANGES = {
    "values": lambda body: body.bn1.running_var.data.mul_(3),
    "weight": lambda body: setattr(body.conv1, "weight", nn.Parameter(torch.ones(8, 3, 7, 7))),
    "eps": lambda body: setattr(body.layer1[1].bn2, "eps", 1.0),
    "dilation": lambda body: vars(body.layer1[1].conv2).update(dilation=(2, 2), padding=(2, 2)),
    "module": lambda body: setattr(body.layer1[0], "relu", nn.Tanh()),
    "appended": lambda body: body.layer2.append(nn.Tanh()),
    "hook": lambda body: body.layer1[1].conv2.register_forward_hook(lambda *call: call[2] * 2),
    "forward": lambda body: setattr(body.layer2[0].bn1, "forward", torch.neg),
    "class": lambda body: setattr(body.relu, "__class__", nn.SiLU),
    "unfrozen norm": lambda body: body.bn1.bias.requires_grad_(),
    "returned": lambda body: body.return_layers.update(maxpool="stem"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(change):
    plain = stock.unsettle(stock.backbone()).body.requires_grad_(False)
    fused = fused_copy(plain)
    image = torch.randn(1, 3, 32, 32)
    fused(image)
    fused(image)
    for body in (plain, fused):
        CHANGES[change](body)
    found, expected = fused(image), plain(image)
    assert_all_agree(found.values(), expected.values())
    assert found["1"].requires_grad == expected["1"].requires_grad


@pytest.mark.parametrize(
    ("kind", "name"), [(Bottleneck, "forward"), (FrozenBatchNorm2d, "forward"), (nn.Conv2d, "_conv_forward")]
)
def test_a_method_replaced_on_a_class_is_still_called(kind, name, monkeypatch):
    plain = stock.unsettle(stock.backbone())
    fused = fused_copy(plain)
    image = torch.randn(1, 3, 32, 32)
    fused(image)
    original = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *arguments: original(*arguments) + 1)
    assert_all_agree(fused(image).values(), plain(image).values())


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.to(memory_format=torch.channels_last),
        lambda block: block.conv1.requires_grad_(False),
        lambda block: block.conv2.requires_grad_(True),
    ],
)
def test_a_change_to_a_tensor_reaches_the_kernels(change, kernels, device):
    plain = stock.unsettle(stock.backbone()).body.layer1[1].to(device)
    plain.conv2.requires_grad_(False)
    fused = fused_copy(plain)
    x = torch.randn(1, 16, 4, 4, device=device)
    fused(x)
    results = []
    for block in (fused, plain):
        change(block)
        results.append(outputs_and_gradients(lambda maps, block=block: map(block, maps), block, [x]))
    assert_all_agree(*results)


def test_an_unchanged_tree_is_read_once_and_freed_at_once(monkeypatch):
    fused = fused_copy(stock.backbone())
    fused(torch.randn(1, 3, 32, 32))
    monkeypatch.setattr(fused_backbone, "NetworkBuilder", None)
    fused(torch.randn(2, 3, 40, 24))
    weight = weakref.ref(fused.body.conv1.weight)
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


def test_no_float32_activation_under_autocast(kernels, device):
    fused = fused_copy(stock.backbone()).to(device)
    saved = []
    with torch.autocast(device.type, torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        maps = fused(torch.randn(5, 3, 32, 32, device=device))
    dtypes = {x.dtype for x in (*saved, *maps.values()) if x.is_floating_point() and x.shape[:1] == (5,)}
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize(("channels", "groups"), [(6, 1), (24, 8), (300, 50)])
def test_a_tower_with_a_module_that_must_be_called(channels, groups, backend, device):
    normed = nn.Conv2d(3, channels, 3, padding=1), nn.GroupNorm(groups, channels), nn.ReLU()
    tower = stock.unsettle(nn.Sequential(*normed, nn.Tanh(), nn.Conv2d(channels, 5, 3, 2, 1))).to(device)
    levels = [torch.randn(2, 3, *size, device=device, requires_grad=True) for size in ((7, 6), (3, 2), (2, 2))]
    expected = outputs_and_gradients(lambda maps: map(tower, maps), tower, levels)
    assert_all_agree(outputs_and_gradients(Chain([tower]), tower, levels), expected)


@pytest.mark.usefixtures("kernels")
@settings(max_examples=5)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=2, max_size=5).filter(
        lambda s: len(s) != 4
    )
)
def test_levels_on_one_canvas_do_not_see_each_other(sizes, device):
    torch.manual_seed(0)
    compare_head(sizes, device)


def test_a_large_first_level_is_a_canvas_by_itself(kernels, device, monkeypatch):
    from tridet_kernels.layers import canvas

    monkeypatch.setattr(canvas, "LARGE_LEVEL", 20)
    monkeypatch.setattr(canvas, "_layout", canvas.Layout)  # without its cache
    compare_head([(6, 5), (3, 3), (2, 2), (1, 1)], device)


def compare_head(sizes, device):
    towers = [
        nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()),
        nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU()),
    ]
    predictors = [nn.Conv2d(8, 3, 3, padding=1), nn.Sequential(nn.Conv2d(8, 3, 3, padding=1), nn.ReLU())]
    modules = stock.unsettle(nn.ModuleList([*towers, *predictors])).to(device)
    head = Head(towers, [Predictor(index, [predictor]) for index, predictor in enumerate(predictors)])
    assert head.network.packs_levels
    levels = [torch.randn(2, 2, *size, device=device, requires_grad=True) for size in sizes]

    def plain(maps):
        return [predictor(tower(x)) for tower, predictor in zip(towers, predictors) for x in maps]

    found = outputs_and_gradients(lambda maps: [x for output in head(maps) for x in output], modules, levels)
    assert_all_agree(found, outputs_and_gradients(plain, modules, levels))


def test_group_norm_keeps_the_variance_of_a_large_mean(backend, device):
    tower = nn.Sequential(nn.Conv2d(16, 16, 1, groups=16, bias=False), nn.GroupNorm(2, 16), nn.ReLU()).to(device)
    nn.init.ones_(tower[0].weight)
    level = (1000 + torch.randn(1, 16, 50, 50, device=device)).contiguous(memory_format=torch.channels_last)
    assert_agree(Chain([tower])([level])[0], torch.group_norm(level.double(), 2).relu(), 3e-4)


def test_a_nan_passes_every_relu(backend, device):
    fused = fused_copy(stock.backbone()).to(device)
    assert all(level.isnan().all() for level in fused(torch.full((1, 3, 16, 16), torch.nan, device=device)).values())


def keeping_convolutions():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": keeping_convolutions}],
)
def test_checkpointing(options, backend, device):
    plain = stock.unsettle(stock.backbone()).body.layer1.to(device)
    fused = fused_copy(plain)
    x = torch.randn(1, 8, 6, 6, device=device, requires_grad=True)
    checkpoint.checkpoint(fused, x, **options).square().sum().backward()
    found = [x.grad, *[parameter.grad for parameter in fused.parameters()]]
    assert_all_agree(found, torch.autograd.grad(plain(x).square().sum(), [x, *plain.parameters()]))


def test_tools_that_watch_ops_see_the_convolutions(kernels, device):
    plain = stock.backbone().to(device)
    image = torch.randn(1, 3, 16, 16, device=device)
    counts = []
    for model in (plain, fused_copy(plain)):
        with FlopCounterMode(display=False) as counter:
            model(image)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert model(torch.empty(2, 3, 64, 64, device=device))["0"].shape == (2, stock.CHANNELS, 8, 8)
