"""A workload is one representative call of an op. Checking, tuning and the compile tests all run the same ones."""

from __future__ import annotations

import importlib
import itertools
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tridet.core.structures import Targets
from tridet.diagnostics.agreement import TermSize, assert_agree, median_size
from tridet.runtime.backend import backend

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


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
    layouts: tuple[bool, ...]
    term_size: TermSize = median_size  # see `assert_agree`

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
            assert_agree(actual, expected, term_size=self.term_size, name=f"result {index}")


_workloads: dict[str, Workload] = {}


def workload(
    dtypes: tuple[torch.dtype, ...] = DTYPES,
    layouts: tuple[bool, ...] = (False, True),
    term_size: TermSize = median_size,
) -> Callable[[Callable[[Setting], Call]], Workload]:
    """Register a function that makes inputs and returns the call: forward and backward, giving every result."""

    def register(build: Callable[[Setting], Call]) -> Workload:
        _workloads[build.__name__] = Workload(build.__name__, build, dtypes, layouts, term_size)
        return _workloads[build.__name__]

    return register


def all_workloads() -> list[Workload]:
    package = importlib.import_module("tridet.diagnostics.workloads")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return sorted(_workloads.values(), key=lambda entry: entry.name)


def with_gradients(losses: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Scalar losses, then the gradients of their sum, scaled as a loss scaler would to stay clear of underflow."""
    return [*losses, *torch.autograd.grad(torch.stack(list(losses)).sum() * 64, inputs)]
