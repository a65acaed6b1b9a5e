"""All that can be worked out about a network's passes before its maps' sizes are known. It is kept between calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from tridet.fusion.executor.steps import Pair, Step, Variant
from tridet_kernels.layers import stem
from tridet_kernels.layers.fold_weights import Folding, View
from tridet_kernels.layers.pointwise import CHANNEL_STEP
from tridet_kernels.runtime.launch import LaunchCache

Geometry = tuple[Pair, Pair, Pair, int]  # `conv2d`'s stride, padding, dilation and groups


@dataclass(slots=True)  # its fields are read for every launch, and faster than a named tuple's
class PlannedStep:
    step: Step
    value: int  # its result
    weight: View  # in the folded weights
    geometry: Geometry
    is_output: bool
    # Where the shifts that its epilogue adds start, in the norms' terms: its own frozen norm's, and its shortcut's.
    shifts: tuple[int, ...]
    has_epilogue: bool
    is_pointwise: bool  # the `pointwise` kernel can do its convolution
    is_stem: bool  # the `stem` kernel can
    ends_source_relu: bool  # its source comes straight from a ReLU, and the backward pass meets no reader after it
    last_reads: list[int]  # the values that no later step reads
    cache: LaunchCache


class Plan:
    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[int],
        weights: Sequence[Tensor],
        vectors: Sequence[Tensor],
        constants: Sequence[Tensor],
        variant: Variant,
    ) -> None:
        norms = [step.frozen_norm.tensors(constants) if step.frozen_norm else [] for step in steps]
        for step, weight, norm in zip(steps, weights, norms):
            _check(step, weight, [*norm, *[vectors[index] for index in _vectors(step)]])
        self.signature = signature(weights, vectors, constants)
        self.cache: LaunchCache = {}  # for the launches that belong to no step
        recording = variant.input_gradients is not None
        self.trains_weight = [recording and weight.requires_grad for weight in weights]
        self.trains_vector = [recording and vector.requires_grad for vector in vectors]
        eps = [step.frozen_norm.eps if step.frozen_norm else 0 for step in steps]
        self.folding = Folding(weights, norms, eps, variant.dtype, self.trains_weight)

        inputs = 1 if variant.per_level else variant.maps
        by_value = dict(enumerate(steps, inputs))
        relu_outputs = {value for value, step in by_value.items() if step.relu and step.group_norm is None}
        self.needs_gradient = list(variant.input_gradients or [False] * inputs)  # for each value
        self.saved_values: set[int] = set()  # those that the backward pass reads
        for (value, step), trains_weight in zip(by_value.items(), self.trains_weight):
            trains = trains_weight or any(self.trains_vector[index] for index in _vectors(step))
            self.needs_gradient.append(trains or any(self.needs_gradient[read] for read in _reads(step)))
            if self.needs_gradient[value]:
                self.saved_values |= {step.source, value} if value in relu_outputs else {step.source}

        last_reader = {read: value for value, step in by_value.items() for read in _reads(step)}
        first_reader = {read: value for value, step in reversed(by_value.items()) for read in _reads(step)}
        shortcuts = _shortcuts(by_value) - set(outputs)
        tensor_cores = _has_tensor_cores(weights[0].device, variant.dtype)
        self.steps: list[PlannedStep] = []
        for (value, step), view in zip(by_value.items(), self.folding.views):
            geometry = _shortened(step.stride), _shortened(step.padding), _shortened(step.dilation), step.groups
            shifted = [value] if step.frozen_norm else []
            shifted += [step.residual] if step.residual in shortcuts else []
            does_work = bool(shifted) or step.bias is not None or step.residual is not None or step.relu
            planned = PlannedStep(
                step,
                value,
                view,
                geometry,
                is_output=value in outputs,
                shifts=tuple(self.folding.shift_starts[normed - inputs] for normed in shifted),
                has_epilogue=does_work and value not in shortcuts,
                is_pointwise=tensor_cores and not variant.per_level and _is_pointwise(step, view, geometry),
                is_stem=tensor_cores and view.shape == stem.WEIGHT_SHAPE and geometry == stem.GEOMETRY,
                ends_source_relu=step.source in relu_outputs and first_reader[step.source] == value,
                last_reads=[read for read in _reads(step) if last_reader[read] == value and read not in outputs],
                cache={},
            )
            self.steps.append(planned)


def signature(weights: Sequence[Tensor], vectors: Sequence[Tensor], constants: Sequence[Tensor]) -> list[object]:
    """All that a plan, and the kernels compiled for it, assume of these tensors. Their values may change."""
    tensors = [*weights, *vectors, *constants]
    return [
        list(map(Tensor.data_ptr, tensors)),
        list(map(Tensor.numel, tensors)),
        list(map(attrgetter("dtype"), tensors)),
        list(map(attrgetter("requires_grad"), tensors)),
        list(map(Tensor.stride, weights)),
    ]


def _has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether tridet's matrix products suit the GPU: NVIDIA's from Ampere on. A CPU only runs them for the tests."""
    recent = device.type != "cuda" or (not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0))
    return recent and dtype in (torch.float16, torch.bfloat16)


def _is_pointwise(step: Step, weight: View, geometry: Geometry) -> bool:
    filters, inputs, *window = weight.shape
    whole_steps = filters % CHANNEL_STEP.value == inputs % CHANNEL_STEP.value == 0
    plain = not (step.relu_first or step.max_pool or step.group_norm)
    return whole_steps and plain and window == [1, 1] and geometry == ((1,), (0,), (1,), 1)


def _shortened(pair: Pair) -> Pair:
    """One number stands for two equal ones, and PyTorch takes microseconds to parse each."""
    return pair[:1] if pair[0] == pair[-1] else pair


def _reads(step: Step) -> set[int]:
    return {step.source} if step.residual is None else {step.source, step.residual}


def _vectors(step: Step) -> list[int]:
    bias = [] if step.bias is None else [step.bias]
    return [*bias, step.group_norm.weight, step.group_norm.bias] if step.group_norm else bias


def _shortcuts(by_value: dict[int, Step]) -> set[int]:
    """The values that come straight from a frozen norm, and are only added to another's. They need no epilogue."""
    normed = {value for value, step in by_value.items() if step.frozen_norm and not step.relu and step.residual is None}
    convolved = {step.source for step in by_value.values()}
    added_elsewhere = {step.residual for step in by_value.values() if not step.frozen_norm}
    return normed - convolved - added_elsewhere


def _check(step: Step, weight: Tensor, per_filter: Sequence[Tensor]) -> None:
    filters = weight.shape[0]
    for vector in per_filter:
        if vector.shape != (filters,) or vector.device != weight.device or not vector.is_contiguous():
            raise ValueError(
                f"a convolution of {filters} filters on {weight.device} needs a bias and a norm of as many contiguous "
                f"values there, got {list(vector.shape)} on {vector.device}"
            )
    if step.group_norm and filters % step.group_norm.groups:
        raise ValueError(f"{filters} channels do not divide into {step.group_norm.groups} groups")
