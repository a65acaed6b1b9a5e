"""All that can be worked out about a network's passes before its maps' sizes are known. It is kept between calls."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet_kernels.layers import stem
from tridet_kernels.layers.fold_weights import Folding
from tridet_kernels.layers.pointwise import CHANNEL_STEP
from tridet_kernels.runtime.launch import LaunchCache

_DTYPE = attrgetter("dtype")
_REQUIRES_GRAD = attrgetter("requires_grad")


class PlannedStep(NamedTuple):
    step: Any
    value: int  # its result
    geometry: tuple[Any, ...]  # stride, padding, dilation and groups
    is_output: bool
    # A frozen norm's shifts are added by the step's epilogue, and so are those of a shortcut, which then needs none.
    shifts: tuple[int, ...]  # where each of the two starts, among the folding's terms
    has_epilogue: bool
    is_pointwise: bool  # for `pointwise`, as the next is for `stem`
    is_stem: bool
    ends_source_relu: bool  # its source comes straight from a ReLU, and the backward pass meets no reader after it
    spent: list[int]  # the values that no later step reads
    cache: LaunchCache


class Plan:
    """For one dtype, one number of levels and of channels, and one choice of the inputs that need gradients.

    Args:
        input_gradients: For each input, whether it needs a gradient; None if no gradients are recorded.
    """

    def __init__(
        self,
        steps: Sequence[Any],
        outputs: Sequence[int],
        weights: Sequence[Tensor],
        vectors: Sequence[Tensor],
        constants: Sequence[Tensor],
        dtype: torch.dtype,
        inputs: int,
        per_level: bool,
        input_gradients: Sequence[bool] | None,
    ) -> None:
        for step, weight in zip(steps, weights):
            _check(step, weight, vectors, constants)
        self.signature = signature(weights, vectors, constants)
        self.inputs = inputs
        self.cache: LaunchCache = {}  # for the launches that belong to no step
        recording = input_gradients is not None
        self.trains_weight = [recording and weight.requires_grad for weight in weights]
        self.trains_vector = [recording and vector.requires_grad for vector in vectors]
        self.folding = Folding(weights, [step.frozen_norm for step in steps], constants, dtype, self.trains_weight)

        # For each value: whether it needs a gradient, and whether the backward pass reads it.
        self.needs_gradient = list(input_gradients or [False] * inputs)
        self.is_kept = [False] * (inputs + len(steps))
        for value, (step, trains_weight) in enumerate(zip(steps, self.trains_weight), inputs):
            needed = trains_weight or any(self.needs_gradient[read] for read in _reads(step))
            needed = needed or any(self.trains_vector[index] for index in _vectors(step))
            self.needs_gradient.append(needed)
            self.is_kept[step.source] |= needed
            self.is_kept[value] = needed and step.relu and step.group_norm is None

        last_reader = {read: index for index, step in enumerate(steps) for read in _reads(step)}
        first_reader = {read: index for index, step in reversed(list(enumerate(steps))) for read in _reads(step)}
        rectified = {value for value, step in enumerate(steps, inputs) if step.relu and step.group_norm is None}
        shortcuts = _shortcuts(steps, outputs, inputs)
        own_products = _has_tensor_cores(weights[0].device, dtype)
        self.steps = []
        for index, (step, weight) in enumerate(zip(steps, weights)):
            value = inputs + index
            geometry = (*map(_shortened, (step.stride, step.padding, step.dilation)), step.groups)
            shifted = [index] if step.frozen_norm else []
            shifted += [step.residual - inputs] if step.residual in shortcuts else []
            does_work = bool(shifted) or step.bias is not None or step.residual is not None or step.relu
            self.steps.append(
                PlannedStep(
                    step,
                    value,
                    geometry,
                    is_output=value in outputs,
                    shifts=tuple(self.folding.shift_starts[own] for own in shifted),
                    has_epilogue=does_work and value not in shortcuts,
                    is_pointwise=own_products and not per_level and _is_pointwise(step, weight, geometry),
                    is_stem=own_products and weight.shape == stem.WEIGHT_SHAPE and geometry == stem.GEOMETRY,
                    ends_source_relu=step.source in rectified and first_reader[step.source] == index,
                    spent=[read for read in _reads(step) if last_reader[read] == index and read not in outputs],
                    cache={},
                )
            )


def signature(weights: Sequence[Tensor], vectors: Sequence[Tensor], constants: Sequence[Tensor]) -> list[Any]:
    """All that a plan, and the kernels compiled for it, assume of these tensors. Their values may change."""
    tensors = [*weights, *vectors, *constants]
    return [
        list(map(Tensor.data_ptr, tensors)),
        list(map(Tensor.numel, tensors)),
        list(map(_DTYPE, tensors)),
        list(map(_REQUIRES_GRAD, tensors)),
        list(map(Tensor.stride, weights)),
    ]


def _has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether tridet's own products suit the GPU: NVIDIA's from Ampere on. A CPU only runs them for the tests."""
    recent = device.type != "cuda" or (not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0))
    return recent and dtype in (torch.float16, torch.bfloat16)


def _is_pointwise(step: Any, weight: Tensor, geometry: tuple[Any, ...]) -> bool:
    filters, inputs, *window = weight.shape
    whole_steps = filters % CHANNEL_STEP.value == inputs % CHANNEL_STEP.value == 0
    plain = not (step.relu_first or step.max_pool or step.group_norm)
    return whole_steps and plain and window == [1, 1] and geometry == ((1,), (0,), (1,), 1)


def _shortened(pair: tuple[int, ...]) -> tuple[int, ...]:
    """One number stands for two equal ones, and PyTorch takes microseconds to parse each."""
    return pair[:1] if pair[0] == pair[-1] else pair


def _reads(step: Any) -> set[int]:
    return {step.source, step.residual} - {None}


def _vectors(step: Any) -> list[int]:
    bias = [] if step.bias is None else [step.bias]
    return bias + ([step.group_norm.weight, step.group_norm.bias] if step.group_norm else [])


def _shortcuts(steps: Sequence[Any], outputs: Sequence[int], inputs: int) -> set[int]:
    """The values that come straight from a frozen norm, and are only added to another frozen norm's."""
    normed = {value for value, step in enumerate(steps, inputs) if step.frozen_norm and not step.relu}
    added_elsewhere = {step.residual for step in steps if not step.frozen_norm}
    adding = {value for value, step in enumerate(steps, inputs) if step.residual is not None}
    return normed - {step.source for step in steps} - added_elsewhere - adding - set(outputs)


def _check(step: Any, weight: Tensor, vectors: Sequence[Tensor], constants: Sequence[Tensor]) -> None:
    per_filter = [vectors[index] for index in _vectors(step)]
    if step.frozen_norm:
        per_filter += constants[step.frozen_norm.first : step.frozen_norm.first + 4]
    filters = weight.shape[0]
    for vector in per_filter:
        if vector.shape != (filters,) or vector.device != weight.device or not vector.is_contiguous():
            raise ValueError(
                f"a convolution of {filters} filters on {weight.device} needs a bias and a norm of as many contiguous "
                f"values there, got {list(vector.shape)} on {vector.device}"
            )
    if step.group_norm and filters % step.group_norm.groups:
        raise ValueError(f"{filters} channels do not divide into {step.group_norm.groups} groups")
