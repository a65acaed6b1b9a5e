"""The convolutions that are tridet's own kernels, which they are only in the half types.

Every value here is a small integer, so nothing is rounded, and the results must equal PyTorch's in float32 exactly.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d

from tests.support.compiling import recording
from tridet import fusion
from tridet.fusion.executor.network import Network
from tridet.fusion.executor.steps import Step

pytestmark = pytest.mark.usefixtures("kernels")
HALF = torch.float16  # holds the integers up to 2,048


def integers(*shape, share=1.0):
    return torch.randint(-1, 2, shape) * (torch.rand(shape) < share).float()


def with_integers(module):
    """A filter has about three weights that are not zero."""
    for part in module.modules():
        if isinstance(part, nn.Conv2d):
            part.weight.data = integers(*part.weight.shape, share=4 / part.weight[0].numel())
        if isinstance(part, FrozenBatchNorm2d):
            part.eps = 0.0
        if getattr(part, "bias", None) is not None:
            part.bias.data = integers(len(part.bias))
    return module


def results(module, run, inputs, upstream_share=0.1):
    outputs = list(run(module, inputs))
    torch.manual_seed(1)
    upstream = [integers(*output.shape, share=upstream_share).to(output) for output in outputs]
    wanted = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    return [*outputs, *(torch.autograd.grad(outputs, wanted, upstream) if wanted else ())]


def assert_fused_is_exact(plain, run, inputs, device, launches):
    fused = copy.deepcopy(plain).to(device, HALF)
    fusion.fuse(fused)
    halves = [x.detach().to(device, HALF).requires_grad_(x.requires_grad) for x in inputs]
    with recording() as launched:
        results(fused, run, halves)
    assert {launch.name for launch in launched} >= launches
    for actual, expected in zip(results(fused, run, halves), results(plain, run, inputs), strict=True):
        torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def call(module, inputs):
    return [module(*inputs)]


def stage(stride):
    shortcut = nn.Sequential(nn.Conv2d(256, 256, 1, stride, bias=False), FrozenBatchNorm2d(256))
    downsamples = (None, shortcut, None)
    blocks = [Bottleneck(256, 64, stride if own else 1, own, norm_layer=FrozenBatchNorm2d) for own in downsamples]
    return with_integers(nn.Sequential(*blocks))


def stem():
    convolution = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    return with_integers(nn.Sequential(convolution, FrozenBatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)))


@pytest.mark.parametrize("stride", [1, 2])
def test_bottleneck_blocks(stride, device):
    x = integers(2, 256, 5, 7).requires_grad_()
    assert_fused_is_exact(stage(stride), call, [x], device, {"pointwise_kernel", "pointwise_backward_kernel"})


def test_a_pyramid_whose_levels_do_not_halve_evenly(device):
    def run(pyramid, levels):
        return pyramid(dict(enumerate(levels))).values()

    pyramid = with_integers(FeaturePyramidNetwork([64, 192], 64))
    levels = [integers(2, 64, 9, 11).requires_grad_(), integers(2, 192, 5, 6).requires_grad_()]
    assert_fused_is_exact(pyramid, run, levels, device, {"pointwise_kernel", "resize_backward_kernel"})


@pytest.mark.parametrize("size", [(1, 1), (6, 9), (3, 263)])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_stem(size, frozen, device):
    launches = {"stem_kernel", "max_pool_kernel"} if frozen else {"stem_kernel"}
    assert_fused_is_exact(stem().requires_grad_(not frozen), call, [integers(2, 3, *size)], device, launches)


@pytest.mark.parametrize(("make", "shape"), [(stem, (1, 3, 5, 40)), (lambda: stage(1)[:1], (1, 256, 1, 9))])
def test_a_nan_reaches_what_it_reaches_in_pytorch(make, shape, device):
    x = integers(*shape)
    x[0, 1, 0, 4] = torch.nan
    plain = make().requires_grad_(False)
    assert 0 < plain(x).isnan().float().mean() < 1
    assert_fused_is_exact(plain, call, [x], device, set())


def test_a_map_with_the_wrong_channels_is_refused(device):
    for plain, channels in ((stem(), 4), (stage(1)[0], 128)):
        fusion.fuse(plain.to(device, HALF))
        with pytest.raises(RuntimeError, match="channels"):
            plain(torch.zeros(1, channels, 4, 4, dtype=HALF, device=device))


class ConvolutionCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.name().startswith("aten::convolution")
        return op(*args, **kwargs or {})


def test_a_dispatch_mode_sees_every_convolution_and_leaves_no_trace(device):
    fused = stage(1)[:1].to(device, HALF)
    fusion.fuse(fused)
    x = integers(1, 256, 3, 3).to(device, HALF).requires_grad_()
    with ConvolutionCounter() as counter:
        watched = results(fused, call, [x])
    assert counter.count == 2 * 3  # forward and backward
    torch.testing.assert_close(results(fused, call, [x]), watched, rtol=0, atol=0)


@example(size=(1, 14), source=(1, 62))  # rounding moves a first reader one pixel right
@example(size=(1, 4295), source=(1, 3294))  # and here one pixel left
@given(size=st.tuples(st.integers(1, 6), st.integers(1, 700)), source=st.tuples(st.integers(1, 4), st.integers(1, 90)))
def test_a_resized_residual_s_gradient_counts_its_readers(size, source, device):
    residual = torch.zeros(1, 2, *source, device=device, requires_grad=True)
    x = torch.zeros(1, 2, *size, device=device)
    step = Step(0, (1, 1), (0, 0), (1, 1), groups=1, residual=1, resize_residual=True)
    [output] = Network((step,), (2,), [x.new_zeros(2, 2, 1, 1)])([x, residual])
    upstream = integers(*x.shape).to(device) + 2
    # PyTorch's own backward pass finds the readers by another rounding than its forward pass.
    cells = torch.arange(residual.numel(), dtype=torch.float32).view_as(residual)
    read = F.interpolate(cells, size, mode="nearest").long().flatten().to(device)
    expected = torch.zeros(residual.numel(), device=device).index_add_(0, read, upstream.flatten())
    assert torch.equal(torch.autograd.grad(output, residual, upstream)[0].flatten(), expected)


@pytest.mark.parametrize(("channels", "expanded", "launches"), [(24, 72, set()), (64, 128, {"pointwise_kernel"})])
def test_an_inverted_residual_adds_its_input_with_no_relu(channels, expanded, launches, device):
    config = InvertedResidualConfig(channels, 3, expanded, channels, False, "RE", 1, 1, 1.0)
    block = with_integers(InvertedResidual(config, FrozenBatchNorm2d))
    assert_fused_is_exact(block, call, [integers(1, channels, 3, 4).requires_grad_()], device, launches)
