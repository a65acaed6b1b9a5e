"""Fused layers, called in ways that a training step does not."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter

from tests.support import stock
from tests.support.compiling import check_launch_caches
from tridet import fusion
from tridet.diagnostics.agreement import assert_agree
from tridet.fusion.sequence import Chain
from tridet.fusion.swap import has_replaced_methods


def plain_and_fused(module):
    fused = copy.deepcopy(module)
    fusion.fuse(fused)
    return module, fused


def test_a_launch_cache_serves_one_kind_of_arguments(kernels, device, monkeypatch):
    """`launch_at` reuses a binary unseen, so a launch of another kind there would read out of bounds."""
    from tridet_kernels.layers import canvas

    check_launch_caches(monkeypatch)
    monkeypatch.setattr(canvas, "_layout", canvas.Layout)
    monkeypatch.setattr(canvas, "LARGE_LEVEL", 100)
    tower = nn.Sequential(nn.Conv2d(8, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU(), nn.Conv2d(6, 3, 1)).to(device)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(tower.parameters()).detach(), tower.parameters())
    chain = Chain([tower])

    def step(images, channels, sides):
        levels = [torch.randn(images, channels, side, side, device=device, requires_grad=True) for side in sides]
        sum(level.sum() for level in chain(levels)).backward()

    step(1, 8, (4, 2))
    step(3, 8, (16, 1))
    step(2, 8, (4, 2, 1))
    step(2, 8, (4,))
    with torch.autocast(device.type, torch.bfloat16):
        step(1, 8, (4, 2))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        step(1, 8, (4, 2))
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        step(1, 4, (4, 2))


def test_an_in_place_relu_reaches_the_layer_returned_before_it():
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3))
    plain, fused = plain_and_fused(IntermediateLayerGetter(body, {"0": "early", "2": "late"}))
    image = torch.randn(1, 3, 8, 8)
    assert_agree(fused(image)["early"], plain(image)["early"])


@pytest.mark.parametrize("register", ["register_module_full_backward_hook", "register_module_full_backward_pre_hook"])
def test_a_global_backward_hook_sees_every_convolution(register):
    _, fused = plain_and_fused(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3)))
    image = torch.randn(1, 3, 8, 8, requires_grad=True)
    fused(image)
    seen = []
    with getattr(nn.modules.module, register)(lambda module, *_: seen.append(module)):
        fused(image).sum().backward()
    assert set(fused) <= set(seen)


def test_gradients_for_each_sample(backend, device):
    images = torch.randn(2, 1, 3, 32, 32, device=device)

    def gradients(backbone):
        return torch.vmap(torch.func.grad(lambda image: backbone(image)["0"].square().sum()))(images)

    plain, fused = plain_and_fused(stock.backbone().to(device))
    assert_agree(gradients(fused), gradients(plain), 2e-4)


def test_compiled_code_notices_a_method_that_is_replaced_later():
    module = torch.nn.Identity()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + has_replaced_methods(module), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == 0
    module.extra_repr = lambda: "mine"
    assert compiled(torch.zeros(())) == 1
