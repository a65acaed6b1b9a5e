"""A network of convolutions: PyTorch's, with one of the kernels here after each; or those here, which do both.

See `tridet.fusion.executor.reference` for the steps. Here a value is a list of channels-last maps: a single one or,
for a head that runs on every level, its canvases.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.fusion.executor.backward import CHANNELS_LAST, Maps, Trace, network_backward
from tridet.fusion.executor.plan import Plan, PlannedStep, signature
from tridet.runtime.torch_internals import in_dispatch_mode
from tridet_kernels.layers.canvas import dense_maps, layout_of
from tridet_kernels.layers.canvas_epilogue import canvas_epilogue, pack, unpack
from tridet_kernels.layers.epilogue import epilogue
from tridet_kernels.layers.fold_weights import View
from tridet_kernels.layers.group_norm import Parameters, group_norm
from tridet_kernels.layers.pointwise import pointwise
from tridet_kernels.layers.stem import POOLING, max_pool, stem

__all__ = ["network", "network_backward"]

_max_pool = torch.ops.aten.max_pool2d_with_indices.default


class Outputs(NamedTuple):
    maps: Maps
    kept: list[Any]
    trace: Trace


def network(
    maps: Maps,
    weights: Maps,
    vectors: Maps,
    constants: Maps,
    *,
    steps: Sequence[Any],
    outputs: Sequence[int],
    per_level: bool,
    dtype: torch.dtype,
    input_gradients: tuple[bool, ...] | None,
    plans: dict[Any, Plan],
) -> Outputs:
    maps = dense_maps(maps)
    layout = layout_of(maps) if per_level else None
    # The levels are packed before any convolution can refuse their channels.
    key = dtype, per_level, len(maps), maps[0].shape[1], input_gradients
    plan = plans.get(key)
    if plan is None or plan.signature != signature(weights, vectors, constants):
        inputs = 1 if per_level else len(maps)
        plan = plans[key] = Plan(steps, outputs, weights, vectors, constants, dtype, inputs, per_level, input_gradients)
    folded, terms = plan.folding.forward()
    values = [[level] for level in maps] if layout is None else [pack(plan.cache, maps, layout)]
    # A dispatch mode, such as selective checkpointing, must see every convolution, and may keep its result.
    watched = bool(in_dispatch_mode())
    kept: list[Any] = [folded, terms]
    trace = Trace(plan, layout, {}, {}, {})

    def keep(places: dict[int, slice], value: int, tensors: Sequence[Any]) -> None:
        start = len(kept)
        kept.extend(tensors)
        places[value] = slice(start, len(kept))

    def convolve(planned: PlannedStep, view: View, x: Tensor) -> Tensor:
        x = x.relu() if planned.step.relu_first else x
        weight = folded.as_strided(*view)
        if planned.is_stem and not watched and x.shape[1] == view.shape[1]:
            return stem(planned.cache, x, weight)
        return torch.conv2d(x, weight, None, *planned.geometry).contiguous(memory_format=CHANNELS_LAST)

    def run(planned: PlannedStep, view: View) -> Maps:
        step, value, cache = planned.step, planned.value, planned.cache
        sources = values[step.source]
        bias = terms if planned.shifts else None if step.bias is None else vectors[step.bias]
        starts = planned.shifts or (0,)
        residual = None if step.residual is None else values[step.residual][0]
        if residual is not None and step.resize_residual:
            trace.residual_shapes[value] = residual.shape
        after = bias, starts, residual, step.resize_residual, step.relu
        # PyTorch's convolution has the error for a map with the wrong channels.
        if planned.is_pointwise and planned.has_epilogue and not watched and sources[0].shape[1] == view.shape[1]:
            return [pointwise(cache, sources[0], (folded, view.start), view.shape[0], *after)]

        result = [convolve(planned, view, x) for x in sources]
        if step.max_pool:  # a maximum commutes with bias and ReLU, and leaves them a fraction of the pixels
            if step.max_pool == POOLING and step.relu and not plan.needs_gradient[value]:
                return [max_pool(cache, result[0], bias, starts)]
            pooled, positions = _max_pool(result[0], *step.max_pool)
            if plan.needs_gradient[value]:
                keep(trace.between, value, (result[0], positions))
            result = dense_maps([pooled])
        if norm := step.group_norm:
            parameters = Parameters(bias, vectors[norm.weight], vectors[norm.bias])
            normalised, statistics = group_norm(
                cache, result, parameters, layout or layout_of(result), norm.groups, norm.eps
            )
            if plan.needs_gradient[value]:
                keep(trace.between, value, (*result, statistics, *parameters))
            return unpack(cache, normalised, layout) if layout and planned.is_output else normalised
        if not (layout or planned.has_epilogue):
            return result
        targets = list(map(torch.empty_like, result)) if watched else result
        if layout:
            bias = terms[starts[0] :] if planned.shifts else bias
            return canvas_epilogue(cache, result, targets, bias, layout, step.relu, to_canvas=not planned.is_output)
        epilogue(cache, result[0], targets[0], *after)
        return targets

    for value, own in enumerate(values):
        if plan.is_kept[value]:
            keep(trace.values, value, own)
    for planned, view in zip(plan.steps, plan.folding.views):
        values.append(run(planned, view))
        if plan.is_kept[planned.value]:
            keep(trace.values, planned.value, values[-1])
        for read in planned.spent:
            values[read] = []
    return Outputs([level for output in outputs for level in values[output]], kept, trace)
