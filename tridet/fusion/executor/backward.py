"""The backward pass. It walks the steps itself, since an autograd node for each would cost more than its launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tridet.fusion.executor.plan import Plan, PlannedStep
from tridet.fusion.executor.steps import Step
from tridet.runtime.torch_internals import in_dispatch_mode
from tridet_kernels.layers.canvas import Layout, Maps, dense_maps, layout_of
from tridet_kernels.layers.canvas_epilogue import canvas_epilogue_backward, pack, unpack
from tridet_kernels.layers.epilogue import epilogue_backward, relu_backward
from tridet_kernels.layers.group_norm import Parameters
from tridet_kernels.layers.group_norm_backward import group_norm_backward
from tridet_kernels.layers.pointwise import pointwise_backward
from tridet_kernels.layers.residuals import resize_backward
from tridet_kernels.layers.vector_gradients import sum_rows

_convolution_backward = torch.ops.aten.convolution_backward.default
_max_pool_backward = torch.ops.aten.max_pool2d_with_indices_backward.default
Gradients = Sequence[Tensor | None]
# What a step may save: its result; max pooling's input and indices; GroupNorm's inputs; its statistics and parameters.
Role = Literal["value", "pooling", "norm_inputs", "norm_state"]


class Trace(NamedTuple):
    """What the forward pass leaves besides its saved tensors, which are one flat list for autograd."""

    plan: Plan
    layout: Layout | None
    places: dict[tuple[Role, int], slice]  # in that list, by role and value; the folded weights and terms come first
    residual_shapes: dict[int, torch.Size]  # by the value of each step that resizes its residual


def network_backward(
    upstream: Sequence[Tensor], saved: Maps, *, trace: Trace, outputs: Sequence[int], **_: object
) -> tuple[Gradients | None, Gradients, Gradients]:
    """The gradients of the maps, of the weights and of the vectors."""
    plan = trace.plan
    backward = _BackwardPass(trace, saved)
    pending = backward.pending
    levels = len(upstream) // len(outputs)
    for position, output in enumerate(outputs):
        pending[output].append(dense_maps(upstream[position * levels : (position + 1) * levels]))
    to_folded = [backward.run_step(index) for index in reversed(range(len(plan.steps)))]
    to_weights = plan.folding.backward(to_folded[::-1], backward.terms)
    to_vectors = backward.vector_gradients()
    if trace.layout:
        return unpack(plan.cache, _total(pending[0]), trace.layout) if pending[0] else None, to_weights, to_vectors
    return [_total(parts)[0] if parts else None for parts in pending], to_weights, to_vectors


class _BackwardPass:
    def __init__(self, trace: Trace, saved: Maps) -> None:
        self.plan, self.layout, self.places, self.residual_shapes = trace
        self.saved = saved
        self.folded, self.terms = saved[:2]
        self.pending: list[list[Maps]] = [[] for _ in self.plan.needs_gradient]  # by value: its readers' gradients
        self.relu_done: set[int] = set()  # the values whose gradients have already gone back through their ReLU
        self.partial_sums: list[tuple[Step, Tensor]] = []  # of the gradients of each step's vectors
        self.in_dispatch_mode = in_dispatch_mode()

    def load(self, role: Role, value: int) -> Maps:
        return self.saved[self.places[role, value]]

    def run_step(self, index: int) -> Tensor | None:
        """Hand gradients on to the values that the step reads, and return that of its folded weight."""
        planned, needs_gradient = self.plan.steps[index], self.plan.needs_gradient
        step, value = planned.step, planned.value
        parts = self.pending.pop()
        if not needs_gradient[value]:
            return None
        gradients, partials = self.group_norm(planned, parts) if step.group_norm else self.epilogue(planned, parts)
        if partials is not None:
            self.partial_sums.append((step, partials))
        if step.max_pool:
            unpooled, indices = self.load("pooling", value)
            gradients = [_max_pool_backward(gradients[0], unpooled, *step.max_pool, indices)]
        if step.residual is not None and needs_gradient[step.residual]:
            to_residual = gradients
            if step.resize_residual:
                to_residual = [resize_backward(planned.cache, gradients[0], self.residual_shapes[value])]
            self.pending[step.residual].append(to_residual)
        wants_source, wants_weight = needs_gradient[step.source], self.plan.trains_weight[index]
        if wants_source and planned.is_pointwise and not self.in_dispatch_mode:
            self.pointwise(planned, gradients[0])
            wants_source = False
        if not (wants_source or wants_weight):
            return None
        return self.convolution(planned, gradients, wants_source, wants_weight)

    def group_norm(self, planned: PlannedStep, parts: list[Maps]) -> tuple[Maps, Tensor | None]:
        """The gradient of the convolution's result, from the `parts` of the value's; and the vectors' partial sums."""
        upstream = _total(parts)
        if self.layout and planned.is_output:
            upstream = pack(planned.cache, upstream, self.layout)
        inputs = self.load("norm_inputs", planned.value)
        statistics, *vectors = self.load("norm_state", planned.value)
        parameters = Parameters._make(map(_aligned, vectors))
        layout = self.layout or layout_of(inputs)
        return group_norm_backward(planned.cache, upstream, inputs, parameters, statistics, layout)

    def epilogue(self, planned: PlannedStep, parts: list[Maps]) -> tuple[Maps, Tensor | None]:
        """Like `group_norm`, for a step that has none."""
        step, value = planned.step, planned.value
        relu_outputs = self.load("value", value) if step.relu and value not in self.relu_done else []
        if self.layout:
            to_canvas = not planned.is_output
            return canvas_epilogue_backward(planned.cache, _total(parts), relu_outputs, self.layout, to_canvas)
        gradient, partials = epilogue_backward(
            planned.cache,
            parts[0][0],
            second_upstream=_total(parts[1:])[0] if len(parts) > 1 else None,
            output=relu_outputs[0] if relu_outputs else None,
            with_bias=step.bias is not None and self.plan.trains_vector[step.bias],
        )
        return [gradient], partials

    def pointwise(self, planned: PlannedStep, gradient: Tensor) -> None:
        """The source's gradient, in one kernel that also adds those from its other readers."""
        source = planned.step.source
        [x] = self.load("value", source)
        others = _total(self.pending[source])[0] if self.pending[source] else None
        start, through_relu = planned.weight.start, planned.ends_source_relu
        total = pointwise_backward(planned.cache, gradient, self.folded, start, x, others, through_relu)
        self.pending[source] = [[total]]
        if through_relu:
            self.relu_done.add(source)

    def convolution(
        self, planned: PlannedStep, upstream: Maps, wants_source: bool, wants_weight: bool
    ) -> Tensor | None:
        step = planned.step
        weight = self.folded.as_strided(*planned.weight)
        stride, padding, dilation, groups = planned.geometry
        settings = None, stride, padding, dilation, False, (0,), groups, (wants_source, wants_weight, False)
        to_source = []
        to_weight = None
        for gradient, x in zip(upstream, self.load("value", step.source)):
            x = x.relu() if step.relu_first else x
            to_x, share, _ = _convolution_backward(gradient, x, weight, *settings)
            if wants_source:
                to_x = relu_backward(to_x, x, 0) if step.relu_first else to_x
                to_source.append(to_x.contiguous(memory_format=torch.channels_last))
            if to_weight is not None:
                to_weight.add_(share)
            elif wants_weight:
                to_weight = share.contiguous(memory_format=torch.channels_last)
        if wants_source:
            self.pending[step.source].append(to_source)
        return to_weight

    def vector_gradients(self) -> Gradients:
        gradients: list[Tensor | None] = [None] * len(self.plan.trains_vector)
        if self.partial_sums:
            steps, partials = zip(*self.partial_sums)
            for step, total in zip(steps, sum_rows(self.plan.cache, partials)):
                if norm := step.group_norm:
                    total, gradients[norm.weight], gradients[norm.bias] = total.view(3, -1).unbind()
                if step.bias is not None:
                    gradients[step.bias] = total
        return gradients


def _total(parts: list[Maps]) -> Maps:
    return parts[0] if len(parts) == 1 else [functools.reduce(torch.add, same) for same in zip(*parts)]


def _aligned(vector: Tensor | None) -> Tensor | None:
    """A slice of a flat parameter is unaligned, but its copy from a saved-tensor hook is not. One binary takes both."""
    return vector.clone() if vector is not None and vector.data_ptr() % 16 else vector
