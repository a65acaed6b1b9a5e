"""What autograd may do to an op's kernels between their forward and backward passes, and after them."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tridet
from tests.support import stock
from tests.support.compare import assert_same_training, losses_and_gradients
from tridet import fusion


def elsewhere(saved):
    """Contiguous, as from `save_on_cpu(pin_memory=True)`; and at an odd offset, as from one flat buffer."""
    return saved.new_empty(saved.numel() + 1)[1:].view(saved.shape).copy_(saved.detach())


@pytest.mark.parametrize(
    "family", ["fcos", *[pytest.param(name, marks=pytest.mark.slow) for name in ("retinanet", "faster_rcnn")]]
)
def test_saved_tensors_may_come_back_in_another_layout(family, backend, device):
    model = stock.FAMILIES[family]().to(device)
    fast = tridet.accelerate(copy.deepcopy(model))
    inputs = stock.batch(device, 1)
    with torch.autograd.graph.saved_tensors_hooks(elsewhere, lambda saved: saved):
        actual = losses_and_gradients(fast, *inputs)
    assert_same_training(actual, losses_and_gradients(model, *inputs))


def test_threads_can_share_a_fused_network_from_its_first_call(kernels, device):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)).to(device)
    images = [torch.randn(1, 3, side, side, device=device, requires_grad=True) for side in range(4, 8)]

    def step(image):
        output = network(image)
        return output, torch.autograd.grad(output.square().sum(), [image, *network.parameters()])

    expected = list(map(step, images))
    fusion.fuse(network)
    with ThreadPoolExecutor(len(images)) as pool:
        torch.testing.assert_close(list(pool.map(step, images)), expected)


def test_a_gradient_penalty_is_refused_and_not_dropped(kernels, device):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).to(device)
    image = torch.randn(1, 3, 5, 5, device=device, requires_grad=True)
    [expected] = torch.autograd.grad(network(image).sum(), image)
    fusion.fuse(network)
    loss = network(image).sum()
    [gradient] = torch.autograd.grad(loss, image, create_graph=True)
    torch.testing.assert_close(gradient, expected)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(loss + gradient.square().sum(), network[0].weight)
