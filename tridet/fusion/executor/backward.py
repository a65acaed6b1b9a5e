"""The backward pass of `network`.

It walks the steps in reverse by itself, since a node of the autograd graph for each would cost the host more than
their launches do.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.fusion.executor.plan import Plan, PlannedStep
from tridet.runtime.torch_internals import in_dispatch_mode
from tridet_kernels.layers.canvas import Layout, dense_maps, layout_of
from tridet_kernels.layers.canvas_epilogue import canvas_epilogue_backward, pack, unpack
from tridet_kernels.layers.epilogue import epilogue_backward
from tridet_kernels.layers.group_norm import Parameters
from tridet_kernels.layers.group_norm_backward import group_norm_backward
from tridet_kernels.layers.pointwise import pointwise_backward
from tridet_kernels.layers.residuals import resize_backward
from tridet_kernels.layers.vector_gradients import sum_rows

aten = torch.ops.aten
_convolution_backward = aten.convolution_backward.default
CHANNELS_LAST = torch.channels_last
Maps = list[Tensor]


class Trace(NamedTuple):
    """How the backward pass finds its way in the tensors that were kept."""

    plan: Plan
    layout: Layout | None
    values: dict[int, slice]
    between: dict[int, slice]  # by a step's value: what it kept from between its convolution and that value
    residual_shapes: dict[int, torch.Size]  # by a step's value


def network_backward(
    upstream: Sequence[Tensor], kept: Sequence[Any], *, trace: Trace, outputs: Sequence[int], **_: object
) -> tuple[Sequence[Tensor | None] | None, ...]:
    plan, layout = trace.plan, trace.layout
    folded, terms = kept[:2]
    needs_gradient = plan.needs_gradient
    arriving: list[list[Maps]] = [[] for _ in needs_gradient]  # for each value, a gradient from each of its readers
    count = len(upstream) // len(outputs)
    for position, output in enumerate(outputs):
        arriving[output].append(dense_maps(upstream[position * count : (position + 1) * count]))
    to_folded: list[Tensor | None] = [None] * len(plan.steps)
    partial_sums: list[tuple[Any, Tensor]] = []  # by step, for its vectors
    before_relu: set[int] = set()  # the values whose gradients have already gone back through their ReLU
    watched = in_dispatch_mode()

    for index in reversed(range(len(plan.steps))):
        planned = plan.steps[index]
        step = planned.step
        parts = arriving.pop()
        if not needs_gradient[planned.value]:
            continue
        gradients, partials = _after_convolution_backward(planned, parts, kept, trace, planned.value in before_relu)
        if partials is not None:
            partial_sums.append((step, partials))
        if step.residual is not None and needs_gradient[step.residual]:
            to_residual = gradients
            if step.resize_residual:
                to_residual = [resize_backward(planned.cache, gradients[0], trace.residual_shapes[planned.value])]
            arriving[step.residual].append(to_residual)

        view = plan.folding.views[index]
        sources = kept[trace.values[step.source]]
        wants_source = needs_gradient[step.source]
        if wants_source and planned.is_pointwise and not watched:
            from_others = _total(arriving[step.source])[0] if arriving[step.source] else None
            through_relu = planned.ends_source_relu
            total = pointwise_backward(
                planned.cache, gradients[0], (folded, view.start), sources[0], from_others, through_relu
            )
            arriving[step.source] = [[total]]
            wants_source = False
            if through_relu:
                before_relu.add(step.source)
        wanted = wants_source, plan.trains_weight[index], False
        if not (wanted[0] or wanted[1]):
            continue
        weight = folded.as_strided(*view)
        stride, padding, dilation, groups = planned.geometry
        to_source = []
        to_weight = None
        for gradient, x in zip(gradients, sources):
            x = x.relu() if step.relu_first else x
            to_x, share, _ = _convolution_backward(
                gradient, x, weight, None, stride, padding, dilation, False, (0,), groups, wanted
            )
            if wanted[0]:
                to_x = aten.threshold_backward.default(to_x, x, 0) if step.relu_first else to_x
                to_source.append(to_x.contiguous(memory_format=CHANNELS_LAST))
            if wanted[1]:
                to_weight = (
                    share.contiguous(memory_format=CHANNELS_LAST) if to_weight is None else to_weight.add_(share)
                )
        to_folded[index] = to_weight
        if to_source:
            arriving[step.source].append(to_source)

    to_weights = plan.folding.backward(to_folded, terms)
    to_vectors = _vector_gradients(plan, partial_sums)
    if layout:
        return unpack(plan.cache, _total(arriving[0]), layout) if arriving[0] else None, to_weights, to_vectors
    return [_total(parts)[0] if parts else None for parts in arriving], to_weights, to_vectors


def _after_convolution_backward(
    planned: PlannedStep, parts: list[Maps], kept: Sequence[Any], trace: Trace, before_relu: bool
) -> tuple[Maps, Tensor | None]:
    """The gradient of a step's convolution, given the `parts` of its value's. Also its vectors' partial sums."""
    step, value, is_output, cache = planned.step, planned.value, planned.is_output, planned.cache
    layout = trace.layout
    partials: Tensor | None
    if step.group_norm:
        *convolved, statistics = kept[trace.between[value]][:-3]
        parameters = kept[trace.between[value]][-3:]
        gradients, partials = group_norm_backward(
            cache,
            pack(cache, _total(parts), layout) if layout and is_output else _total(parts),
            convolved,
            Parameters._make(map(_aligned, parameters)),
            statistics,
            layout or layout_of(convolved),
        )
    else:
        rectified = list(kept[trace.values[value]]) if step.relu and not before_relu else []
        if layout:
            gradients, partials = canvas_epilogue_backward(cache, _total(parts), rectified, layout, not is_output)
        else:
            gradient, partials = epilogue_backward(
                cache,
                parts[0][0],
                second_upstream=_total(parts[1:])[0] if len(parts) > 1 else None,
                output=rectified[0] if rectified else None,
                with_bias=step.bias is not None and trace.plan.trains_vector[step.bias],
            )
            gradients = [gradient]
    if step.max_pool:
        unpooled, positions = kept[trace.between[value]]
        gradients = [aten.max_pool2d_with_indices_backward.default(gradients[0], unpooled, *step.max_pool, positions)]
    return gradients, partials


def _vector_gradients(plan: Plan, partial_sums: list[tuple[Any, Tensor]]) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None] * len(plan.trains_vector)
    if partial_sums:
        steps, partials = zip(*partial_sums)
        for step, total in zip(steps, sum_rows(plan.cache, partials)):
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
