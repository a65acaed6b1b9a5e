"""Putting a pair of launchers, forward and backward, behind one node of the autograd graph."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.ops.layout import with_strides
from tridet.runtime.nested import tensors_in
from tridet.runtime.torch_internals import direct_apply, has_saved_tensor_hooks, in_jit_trace, is_transformed

Input = Tensor | Sequence[Tensor] | None
Options = dict[str, Any]
Results = Any  # a tensor, or a named tuple of `Input`s
Gradients = Sequence[Tensor | Sequence[Tensor | None] | None]  # one for each differentiable input
Lengths = list[int | None]  # of some `Input`s: None for one that is not a list


class BaseOp(ABC):
    """What `Op` and `CompositeOp` share. `Op` describes the arguments; here the launchers are full dotted paths."""

    def __init__(
        self,
        launcher: str,
        reference: Callable[..., Results],
        differentiable: Sequence[str],
        saved: Sequence[str] | None = None,
        backward_launcher: str | None = None,
    ) -> None:
        module, self.name = launcher.rsplit(".", 1)
        self._launcher_path = f"{module}:{self.name}"
        self._backward_launcher_path = ":".join((backward_launcher or f"{launcher}_backward").rsplit(".", 1))
        self.reference = reference
        parameters = inspect.signature(reference).parameters.values()
        self.inputs = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        self.differentiable_count = len(differentiable)
        self.saved = self.inputs if saved is None else list(saved)
        if self.inputs[: self.differentiable_count] != list(differentiable):
            raise ValueError(f"{differentiable} must be the first inputs of {self.name}, which takes {self.inputs}")
        self._apply = direct_apply(type(self.name, (_Node,), {}))  # the subclass gives `grad_fn` the op's name

    @abstractmethod
    def forward(self, inputs: Sequence[Input], options: Options) -> Results:
        """Run the forward launcher, with no autograd."""

    @abstractmethod
    def backward_plan(self, inputs: Sequence[Input], results: Results) -> Any:
        """What `backward` needs besides the saved tensors. It must hold neither the inputs nor the results."""

    @abstractmethod
    def backward(self, plan: Any, upstream: Input, saved: Sequence[Input], options: Options) -> Gradients:
        """Run the backward launcher, with no autograd."""

    def with_autograd(self, *inputs: Input, **options: Any) -> Results:
        """`forward`, behind a node of the autograd graph if any input needs a gradient."""
        if self.differentiable_count and torch.is_grad_enabled():
            tensors, lengths = _flatten(inputs[: self.differentiable_count])
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    call = _Call(self, inputs, options, lengths)
                    self._apply(call, *tensors)
                    return call.results
        return self.forward(inputs, options)

    def refuse_jit_trace(self) -> None:
        if in_jit_trace():
            raise RuntimeError(
                f"torch.jit.trace cannot follow tridet's {self.name}. Call tridet.restore(model) first, "
                "or use torch.export"
            )

    @functools.cached_property
    def launcher(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self._launcher_path)

    @functools.cached_property
    def backward_launcher(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self._backward_launcher_path)


def suits_kernels(inputs: Sequence[Input]) -> bool:
    """There are no kernels for float64, for `torch.func` or for forward-mode differentiation."""
    for value in inputs:
        if value is not None and not isinstance(value, Tensor):
            value = value[0] if value else None
        if value is not None and value.dtype == torch.float64:
            return False
    return not is_transformed()


@dataclass(slots=True)
class _Call:
    """Carries a call into `_Node.forward` and all its results out, of which autograd sees only the first."""

    op: BaseOp
    inputs: Sequence[Input]
    options: Options
    input_lengths: Lengths  # of the differentiable inputs
    results: Results = None


class _State(NamedTuple):
    """What a node keeps for its backward pass, besides the saved tensors."""

    op: BaseOp
    options: Options
    plan: Any
    input_lengths: Lengths
    saved_lengths: Lengths
    output_is_tensor: bool
    # Each saved tensor's strides and offset, if a hook such as `save_on_cpu` may hand it back in another layout.
    saved_layouts: list[tuple[tuple[int, ...], int] | None] | None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        op = call.op
        results = call.results = op.forward(call.inputs, call.options)
        saved = call.inputs
        if op.saved is not op.inputs:
            inputs = dict(zip(op.inputs, call.inputs))
            saved = [inputs[name] if name in inputs else getattr(results, name) for name in op.saved]
        tensors, saved_lengths = _flatten(saved)
        ctx.save_for_backward(*tensors)
        saved_layouts = None
        if has_saved_tensor_hooks():
            saved_layouts = [None if x is None else (x.stride(), x.storage_offset()) for x in tensors]
        output = _first(results)
        output_is_tensor = isinstance(output, Tensor)
        plan = op.backward_plan(call.inputs, results)
        ctx.state = _State(op, call.options, plan, call.input_lengths, saved_lengths, output_is_tensor, saved_layouts)
        return output if output_is_tensor else tuple(output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        state: _State = ctx.state
        if not torch.is_grad_enabled():
            return _kernel_gradients(state, upstream, ctx.saved_tensors)
        # The caller passed `create_graph=True`, and may differentiate the gradients.
        if set(state.op.inputs) <= set(state.op.saved):
            return _reference_gradients(state, upstream, ctx.saved_tensors, ctx.needs_input_grad)
        anchor = torch.empty(0, requires_grad=True)  # makes autograd record the node, whatever the other tensors are
        return _FirstOrderOnly.apply(state, anchor, len(upstream), *upstream, *ctx.saved_tensors)


class _FirstOrderOnly(torch.autograd.Function):
    """Gradients that raise if they are differentiated. `once_differentiable` would often pass them off as constants."""

    @staticmethod
    def forward(ctx: Any, state: _State, _anchor: Tensor, count: int, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        ctx.op_name = state.op.name
        return _kernel_gradients(state, upstream=tensors[:count], saved=tensors[count:])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            f"the kernels of tridet's {ctx.op_name} have first derivatives only. For more, call tridet.restore(model) "
            'or use tridet.backend("reference")'
        )


def _kernel_gradients(state: _State, upstream: Sequence[Tensor], saved: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    if state.saved_layouts:
        saved = [with_strides(x, *layout) if layout else x for x, layout in zip(saved, state.saved_layouts)]
    output_gradient = upstream[0] if state.output_is_tensor else upstream
    gradients = state.op.backward(state.plan, output_gradient, _unflatten(saved, state.saved_lengths), state.options)
    flat: list[Any] = [None]  # for the `_Call`
    for gradient, length in zip(gradients, state.input_lengths):
        if length is None:
            flat.append(gradient)
        else:
            flat += gradient or [None] * length
    return tuple(flat)


def _reference_gradients(
    state: _State, upstream: Sequence[Tensor], saved: Sequence[Tensor | None], needs_gradient: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients as a differentiable graph, from running the reference again."""
    op = state.op
    # Views separate inputs that were computed from each other.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in saved]
    by_name = dict(zip(op.saved, _unflatten(views, state.saved_lengths)))
    inputs = [by_name[name] for name in op.inputs]
    input_tensors, _ = _flatten(inputs)
    wanted = [tensor for tensor, needed in zip(input_tensors, needs_gradient[1:]) if needed]
    outputs = tensors_in(_first(op.reference(*inputs, **state.options)))
    weights = [gradient for output, gradient in zip(outputs, upstream) if output.requires_grad]
    outputs = [output for output in outputs if output.requires_grad]
    gradients = iter(torch.autograd.grad(outputs, wanted, weights, create_graph=True, allow_unused=True))
    return tuple(next(gradients) if needed else None for needed in needs_gradient)


def _first(results: Results) -> Any:
    return results if isinstance(results, Tensor) else results[0]


def _flatten(values: Sequence[Input]) -> tuple[list[Any], Lengths]:
    """The values with each list spread out, since autograd does not look inside lists."""
    flat: list[Any] = []
    lengths: Lengths = []
    for value in values:
        if isinstance(value, (list, tuple)):
            flat += value
            lengths.append(len(value))
        else:
            flat.append(value)
            lengths.append(None)
    return flat, lengths


def _unflatten(flat: Sequence[Any], lengths: Lengths) -> list[Input]:
    values = []
    start = 0
    for length in lengths:
        values.append(flat[start] if length is None else flat[start : start + length])
        start += 1 if length is None else length
    return values
