"""The forward pass on the kernels: PyTorch's convolution and then an epilogue kernel, or one kernel that does both.

Here a value is a list of channels-last maps: a single one or, for a head that runs on every level, its canvases.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.fusion.executor.backward import Role, Trace
from tridet.fusion.executor.plan import Plan, PlannedStep, signature
from tridet.fusion.executor.steps import Step, Variant
from tridet.runtime.torch_internals import in_dispatch_mode
from tridet_kernels.layers.canvas import Maps, dense_maps, layout_of
from tridet_kernels.layers.canvas_epilogue import canvas_epilogue, pack, unpack
from tridet_kernels.layers.epilogue import Epilogue, epilogue
from tridet_kernels.layers.group_norm import Parameters, group_norm
from tridet_kernels.layers.pointwise import pointwise
from tridet_kernels.layers.stem import POOLING, max_pool, stem


class Outputs(NamedTuple):
    maps: Maps
    saved: list[Tensor | None]
    trace: Trace


def network(
    maps: Maps,
    weights: Sequence[Tensor],
    vectors: Sequence[Tensor],
    constants: Sequence[Tensor],
    *,
    steps: Sequence[Step],
    outputs: Sequence[int],
    variant: Variant,
    plans: dict[Variant, Plan],
) -> Outputs:
    plan = plans.get(variant)
    if plan is None or plan.signature != signature(weights, vectors, constants):
        plan = plans[variant] = Plan(steps, outputs, weights, vectors, constants, variant)
    return _ForwardPass(plan, dense_maps(maps), vectors, variant.per_level).run(outputs)


class _ForwardPass:
    def __init__(self, plan: Plan, maps: Maps, vectors: Sequence[Tensor], per_level: bool) -> None:
        self.plan = plan
        self.vectors = vectors
        self.layout = layout_of(maps) if per_level else None
        self.folded, self.terms = plan.folding.forward()
        self.values: list[Maps] = [pack(plan.cache, maps, self.layout)] if self.layout else [[level] for level in maps]
        # A dispatch mode, such as selective checkpointing, must see every convolution, and may keep its result.
        self.in_dispatch_mode = in_dispatch_mode()
        self.saved: list[Tensor | None] = [self.folded, self.terms]
        self.trace = Trace(plan, self.layout, places={}, residual_shapes={})

    def run(self, outputs: Sequence[int]) -> Outputs:
        values, saved_values = self.values, self.plan.saved_values
        for value in saved_values.intersection(range(len(values))):
            self.save("value", value, values[value])
        for planned in self.plan.steps:
            values.append(self.run_step(planned))
            if planned.value in saved_values:
                self.save("value", planned.value, values[-1])
            for value in planned.last_reads:
                values[value] = []
        return Outputs([level for output in outputs for level in values[output]], self.saved, self.trace)

    def save(self, role: Role, value: int, tensors: Sequence[Tensor | None]) -> None:
        start = len(self.saved)
        self.saved += tensors
        self.trace.places[role, value] = slice(start, len(self.saved))

    def run_step(self, planned: PlannedStep) -> Maps:
        step, value, cache, layout = planned.step, planned.value, planned.cache, self.layout
        sources = self.values[step.source]
        after = self.epilogue_of(planned)
        if planned.is_pointwise and planned.has_epilogue and self.may_use_kernel(planned, sources[0]):
            return [pointwise(cache, sources[0], self.folded, planned.weight.start, planned.weight.shape[0], after)]

        maps: Maps = [self.convolve(planned, x) for x in sources]
        needs_gradient = self.plan.needs_gradient[value]
        if step.max_pool:  # a maximum commutes with bias and ReLU, and leaves them a fraction of the pixels
            if step.max_pool == POOLING and step.relu and not needs_gradient:
                return [max_pool(cache, maps[0], after)]
            pooled, indices = torch.ops.aten.max_pool2d_with_indices.default(maps[0], *step.max_pool)
            if needs_gradient:
                self.save("pooling", value, (maps[0], indices))
            maps = dense_maps([pooled])
        if norm := step.group_norm:
            parameters = Parameters(after.biases, self.vectors[norm.weight], self.vectors[norm.bias])
            normed, statistics = group_norm(cache, maps, parameters, layout or layout_of(maps), norm.groups, norm.eps)
            if needs_gradient:
                self.save("norm_inputs", value, maps)
                self.save("norm_state", value, (statistics, *parameters))
            return unpack(cache, normed, layout) if layout and planned.is_output else normed
        targets = list(map(torch.empty_like, maps)) if self.in_dispatch_mode else maps
        if layout:
            bias = self.terms[planned.shifts[0] :] if planned.shifts else after.biases
            return canvas_epilogue(cache, maps, targets, bias, layout, step.relu, to_canvas=not planned.is_output)
        if not planned.has_epilogue:
            return maps
        epilogue(cache, maps[0], targets[0], after)
        return targets

    def epilogue_of(self, planned: PlannedStep) -> Epilogue:
        step = planned.step
        residual = None if step.residual is None else self.values[step.residual][0]
        if residual is not None and step.resize_residual:
            self.trace.residual_shapes[planned.value] = residual.shape
        if planned.shifts:
            return Epilogue(self.terms, planned.shifts, residual, step.resize_residual, step.relu)
        bias = None if step.bias is None else self.vectors[step.bias]
        return Epilogue(bias, (0,), residual, step.resize_residual, step.relu)

    def may_use_kernel(self, planned: PlannedStep, x: Tensor) -> bool:
        """In place of PyTorch's convolution, which has the error for a map with the wrong channels."""
        return not self.in_dispatch_mode and x.shape[1] == planned.weight.shape[1]

    def convolve(self, planned: PlannedStep, x: Tensor) -> Tensor:
        x = x.relu() if planned.step.relu_first else x
        weight = self.folded.as_strided(*planned.weight)
        if planned.is_stem and self.may_use_kernel(planned, x):
            return stem(planned.cache, x, weight)
        return torch.conv2d(x, weight, None, *planned.geometry).contiguous(memory_format=torch.channels_last)
