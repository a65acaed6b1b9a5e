"""What runs between the convolutions.

The kernels fold a norm into the weights, and the reference applies it afterwards. So that they can be compared closely,
the convolutions here round nothing: each filter copies one input, times a power of two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tridet import ops
from tridet.diagnostics.workloads.declaration import FLOAT32, STRIDES, Call, Setting, workload
from tridet.fusion.executor.network import FrozenNorm, GroupNorm, Network, Step
from tridet.ops.layers.pad_targets import pad_targets

CHANNELS_LAST = (True,)
CHANNELS = 256
POINTWISE = Step(source=0, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=CHANNELS)
SPATIAL = POINTWISE._replace(padding=(1, 1))


def _copying_weight(setting: Setting, step: Step, filters: int = CHANNELS, inputs: int = 1) -> Tensor:
    side = 2 * step.padding[0] + 1
    chosen = torch.randint(inputs * side * side, (filters,), generator=setting.generator)
    weight = torch.nn.functional.one_hot(chosen, inputs * side * side).view(filters, inputs, side, side)
    return weight.to(setting.device, torch.float32).requires_grad_()


def _vector(setting: Setting, mean: float = 0.0, size: int = CHANNELS) -> Tensor:
    """Parameters stay float32 under autocast."""
    return setting.randn(size, mean=mean, std=0.25).detach().float().requires_grad_()


def _frozen_norm(setting: Setting, size: int = CHANNELS) -> list[Tensor]:
    """With an eps of 1, its scales are powers of two."""
    gamma, root = 2.0 ** torch.randint(1, 3, (2, size), generator=setting.generator).to(setting.device)
    return [gamma, _vector(setting, size=size).detach(), _vector(setting, size=size).detach(), root * root - 1]


def _differentiated(setting: Setting, run: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Call:
    upstream: list[Tensor] = []  # from the first call, so that both backends get the same bits

    def call() -> list[Tensor]:
        autocast = torch.autocast(setting.device.type, setting.dtype, enabled=setting.dtype != torch.float32)
        with autocast, torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            results = run()
            if not upstream:  # small where rounding could decide a ReLU, and small enough for sums to fit float16
                upstream.extend(result.detach().tanh() / 16 for result in results)
            gradients = torch.autograd.grad(results, inputs, upstream) if inputs else []
        return [*results, *[gradient.to(setting.dtype) for gradient in gradients]]  # as precise as the maps

    return call


@workload(layouts=CHANNELS_LAST)
def residual_block(setting: Setting) -> Call:
    """A norm, a residual and a ReLU, whose result has two consumers."""
    [x] = setting.maps(CHANNELS, [8])
    steps = (POINTWISE._replace(frozen_norm=FrozenNorm(0, 1.0), residual=0, relu=True), POINTWISE._replace(source=1))
    weights = [_copying_weight(setting, step).detach() for step in steps]
    network = Network(steps, (1, 2), weights, [], _frozen_norm(setting))
    return _differentiated(setting, lambda: network([x]), [x])


@workload(layouts=CHANNELS_LAST)
def top_down_path(setting: Setting) -> Call:
    maps = setting.maps(CHANNELS, (8, 16))
    step = POINTWISE._replace(bias=0, residual=1, resize_residual=True)
    bias = _vector(setting)
    network = Network((step,), (2,), [_copying_weight(setting, step).detach()], [bias], [])
    return _differentiated(setting, lambda: network(maps), [*maps, bias])


@workload(layouts=CHANNELS_LAST)
def bottleneck_block(setting: Setting) -> Call:
    """1x1 convolutions over all channels: a block whose input comes from a ReLU, and then a lateral connection."""
    maps = [*setting.maps(128, [8]), *setting.maps(64, [16])]
    dense = POINTWISE._replace(groups=1, relu=True)
    steps = (
        dense._replace(frozen_norm=FrozenNorm(0, 1.0)),
        dense._replace(source=2, frozen_norm=FrozenNorm(4, 1.0)),
        dense._replace(source=3, frozen_norm=FrozenNorm(8, 1.0), residual=2),
        dense._replace(source=4, bias=0, residual=1, resize_residual=True, relu=False),
    )
    widths = [(128, 128), (1024, 128), (128, 1024), (64, 128)]
    weights = [_copying_weight(setting, dense, filters, inputs).detach() for filters, inputs in widths]
    constants = [vector for filters, _ in widths[:3] for vector in _frozen_norm(setting, filters)]
    network = Network(steps, (5,), weights, [_vector(setting, size=64).detach()], constants)
    return _differentiated(setting, lambda: network(maps), maps)


@workload(layouts=CHANNELS_LAST)
def frozen_stem(setting: Setting) -> Call:
    images = setting.maps(3, [1 if setting.large else 4])[0].detach()
    pooling = (3, 3), (2, 2), (1, 1), (1, 1), False
    step = Step(0, (2, 2), (3, 3), (1, 1), groups=1, frozen_norm=FrozenNorm(0, 1.0), relu=True, max_pool=pooling)
    network = Network((step,), (1,), [_copying_weight(setting, step, 64, 3).detach()], [], _frozen_norm(setting, 64))
    return _differentiated(setting, lambda: network([images]), [])


def _head(setting: Setting, steps: tuple[Step, ...], vectors: list[Tensor]) -> Call:
    levels = setting.maps(CHANNELS, STRIDES, mean=1)
    weights = [_copying_weight(setting, step).detach() for step in steps]
    network = Network(steps, (len(steps),), weights, vectors, [])
    return _differentiated(setting, lambda: network.on_levels(levels)[0], [*levels, *vectors])


@workload(layouts=CHANNELS_LAST)
def relu_tower(setting: Setting) -> Call:
    return _head(setting, (SPATIAL._replace(bias=0, relu=True), SPATIAL._replace(source=1)), [_vector(setting)])


@workload(layouts=CHANNELS_LAST)
def group_norm_tower(setting: Setting) -> Call:
    step = SPATIAL._replace(bias=0, group_norm=GroupNorm(weight=1, bias=2, groups=32, eps=1e-5), relu=True)
    return _head(setting, (step,), [_vector(setting, mean) for mean in (0, 1, 0)])


@workload(layouts=CHANNELS_LAST)
def folded_weights(setting: Setting) -> Call:
    """Weights of both layouts, with and without a norm."""
    filters = CHANNELS if setting.large else 24
    x = setting.randn(1, 64, 3, 3, mean=2, std=0.25).detach()
    dense = SPATIAL._replace(groups=1)
    steps = (dense._replace(frozen_norm=FrozenNorm(0, 1.0)), dense._replace(frozen_norm=FrozenNorm(4, 1.0)), dense)
    weights = [_copying_weight(setting, dense, filters, inputs=64) for _ in steps]
    weights[1] = weights[1].detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    constants = [*_frozen_norm(setting, filters), *_frozen_norm(setting, filters)]
    network = Network(steps, (1, 2, 3), weights, [], constants)
    return _differentiated(setting, lambda: network([x]), weights)


@workload(dtypes=FLOAT32, layouts=(False,))
def padded_targets(setting: Setting) -> Call:
    targets = setting.targets(80).to_list()
    targets[1]["labels"][-1] = 80
    sizes = [setting.image_size] * setting.images
    return lambda: pad_targets(targets, sizes, [(800, 1199), (777, 1333)], setting.device, range(80))


@workload(layouts=CHANNELS_LAST)
def normalize_images(setting: Setting) -> Call:
    height, width = setting.image_size
    pixels = torch.randint(256, (setting.images, height, width, 3), generator=setting.generator, dtype=torch.uint8)
    pixels = pixels.to(setting.device).permute(0, 3, 1, 2)
    sizes = torch.tensor([[height, width - 5], [height - 9, width]], device=setting.device)
    listed = [pixels[0, :, :, :-5] / 255, pixels[1, :, :-9] / 255]
    options = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (height + 7, width + 3), setting.dtype
    # Halving and keeping a size put the samples exactly, so rounding moves none of them.
    resized = [(height // 2, width - 5), (height - 9, width // 2)]
    return lambda: [
        ops.normalize_images(pixels, sizes, *options),
        ops.normalize_images(listed, None, *options, resize_to=resized),
    ]
