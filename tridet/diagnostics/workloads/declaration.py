"""A workload is one representative call of an op."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tridet.core.structures import Targets
from tridet.diagnostics.agreement import assert_agree
from tridet.runtime.backend import backend
from tridet.runtime.nested import tensors_in

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOAT32 = (torch.float32,)
STRIDES = (8, 16, 32, 64, 128)  # of a usual feature pyramid


@dataclass(frozen=True)
class Setting:
    """Where and how large a workload runs, and a seeded source of its inputs."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    images: int = 2
    image_size: tuple[int, int] = (64, 96)
    boxes: int = 3
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0), compare=False)

    def __str__(self) -> str:
        layout = "channels-last" if self.channels_last else "NCHW"
        return f"{str(self.dtype).removeprefix('torch.')} {layout} {self.image_size[0]}x{self.image_size[1]}"

    @property
    def large(self) -> bool:
        """Training-sized, rather than small enough to interpret."""
        return min(self.image_size) >= 400

    def level_shapes(self, strides: Sequence[int]) -> list[tuple[int, int]]:
        return [(-(-self.image_size[0] // stride), -(-self.image_size[1] // stride)) for stride in strides]

    def randn(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        """A leaf that requires grad, in this setting's dtype and, if it has four dimensions, layout."""
        values = torch.randn(shape, generator=self.generator).mul_(std).add_(mean).to(self.device, self.dtype)
        if self.channels_last and len(shape) == 4:
            values = values.contiguous(memory_format=torch.channels_last)
        return values.requires_grad_()

    def maps(self, channels: int, strides: Sequence[int], mean: float = 0.0, std: float = 1.0) -> list[Tensor]:
        return [self.randn(self.images, channels, *shape, mean=mean, std=std) for shape in self.level_shapes(strides)]

    def random_boxes(self, *shape: int) -> Tensor:
        """float32 [*shape, 4] inside the image, with sides spread evenly in the logarithm."""
        extent = torch.tensor(self.image_size[::-1])
        scale, aspect, place = (torch.rand((*shape, n), generator=self.generator) for n in (1, 2, 2))
        sides = 12 * (extent / 12) ** scale * (0.5 + aspect / 2)
        corner = place * (extent - sides)
        return torch.cat([corner, corner + sides], -1).to(self.device)

    def targets(self, classes: int) -> Targets:
        labels = torch.randint(classes, (self.images, self.boxes), generator=self.generator)
        counts = self.boxes - torch.arange(self.images) % 2
        return Targets(self.random_boxes(self.images, self.boxes), labels, counts).to(self.device)

    def image_sizes(self) -> Tensor:
        return torch.tensor([self.image_size] * self.images, device=self.device)


Call = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[Setting], Call]
    dtypes: tuple[torch.dtype, ...]
    layouts: tuple[bool, ...]  # the values of `Setting.channels_last`

    def settings(self, device: torch.device, large: bool = False) -> list[Setting]:
        """Every dtype and layout, small or at COCO's training size."""
        return [
            Setting(device, dtype, layout, 2, (800, 1344), 20) if large else Setting(device, dtype, layout)
            for dtype, layout in itertools.product(self.dtypes, self.layouts)
        ]

    def compare(self, setting: Setting) -> None:
        """Run the kernels and the reference on the same input, and raise AssertionError unless they agree."""
        call, results = self.build(setting), []
        for name in ("triton", "reference"):
            with backend(name), torch.random.fork_rng([setting.device] if setting.device.type == "cuda" else []):
                torch.manual_seed(0)
                results.append([result.detach() for result in call()])
        for index, (actual, expected) in enumerate(zip(*results, strict=True)):
            if actual.dtype != expected.dtype:
                raise AssertionError(f"result {index} is {actual.dtype}, expected {expected.dtype}")
            assert_agree(actual, expected, name=f"result {index}")


def workload(
    dtypes: tuple[torch.dtype, ...] = DTYPES, layouts: tuple[bool, ...] = (False, True)
) -> Callable[[Callable[[Setting], Call]], Workload]:
    """Declare a function that makes inputs and returns the call: forward and backward, giving every result."""
    return lambda build: Workload(build.__name__, build, dtypes, layouts)


def with_gradients(losses: dict[str, Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Scalar losses, then the gradients of their sum, scaled as a loss scaler would to stay clear of underflow."""
    values = list(losses.values())
    return [*values, *torch.autograd.grad(torch.stack(values).sum() * 64, inputs)]


def differentiated(
    setting: Setting, op: Callable[[], object], *inputs: Tensor, mean: float = 0, std: float = 1
) -> Call:
    """A call that gives the op's results, then the gradients of its first, for a random but fixed upstream gradient."""
    upstream = functools.cache(lambda shape: setting.randn(shape.numel(), mean=mean, std=std).detach().view(shape))

    def call() -> list[Tensor]:
        first, *others = tensors_in(op())
        return [first, *others, *torch.autograd.grad(first, inputs, upstream(first.shape).to(first.dtype))]

    return call
