"""The one way to declare an op: its backend, its autograd and its registration with PyTorch all follow from it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tridet.ops.tracing import TracedFunction
from tridet.runtime.backend import backend_for
from tridet.runtime.nested import tensors_in
from tridet.runtime.torch_internals import (
    direct_apply,
    has_saved_tensor_hooks,
    in_dispatch_mode,
    in_jit_trace,
    in_tracing_mode,
    is_exporting,
    is_transformed,
    skip_bookkeeping,
)


class Op:
    """Joins a reference to its kernels. Call it as the reference: inputs by position, and options by keyword.

    An input is a tensor, a list of tensors or None, and the first one picks the backend. An option is a number,
    a string, a dtype, None, or plain or named tuples of those. The caller checks the arguments, and makes the inputs
    as dense as the kernels need them.

    Args:
        launcher: Such as `"boxes.iou_loss.iou_loss"`: a function of `tridet_kernels`, imported at its first use.
            `launcher(out, *inputs, **options)` fills `out`. With `differentiable`, the function whose name adds
            `_backward` is called as `(gradients, upstream, *saved, **options)`. It fills `gradients`, a named tuple
            with a field for each of those inputs, which is None if it needs no gradient.
        reference: The op in plain PyTorch.
        results: Takes the op's arguments and allocates `out`: a tensor, or a named tuple of tensors, lists of tensors
            and None. None of them may be a view of another. An op that calls PyTorch's own kernels has None here: its
            launchers take no `out` and no `gradients`, but return them; the backward one gets the results' `trace`
            as a further option; and tracers see the reference.
        differentiable: The names of the first inputs, which get gradients. Only the first result has one.
        saved: The names of the inputs and results that the backward launcher takes; by default, all the inputs.
            If they include all the inputs, higher derivatives work too, through the reference.
        cpu: A faster form of the reference, for wherever the kernels do not run.
        reads_values: The reference or `cpu` branches on values, so tracers must not enter it. It has no gradient.
    """

    def __init__(
        self,
        launcher: str,
        reference: Callable[..., Any],
        results: Callable[..., Any] | None,
        *,
        differentiable: Sequence[str] = (),
        saved: Sequence[str] | None = None,
        cpu: Callable[..., Any] | None = None,
        reads_values: bool = False,
    ) -> None:
        self.module, _, self.name = launcher.rpartition(".")
        if not self.module.startswith("tridet."):
            self.module = f"tridet_kernels.{self.module}"
        self.reference = reference
        self.results: Any = results
        self.cpu = cpu or reference
        parameters = inspect.signature(reference).parameters.values()
        self.inputs = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        self.differentiable = len(differentiable)
        self.saved = self.inputs if saved is None else list(saved)
        if self.inputs[: self.differentiable] != list(differentiable):
            raise ValueError(f"{differentiable} must be the first inputs of {self.name}, which takes {self.inputs}")
        self._gradients: Any = namedtuple("Gradients", differentiable)  # type: ignore[misc]
        self._apply = direct_apply(type(self.name, (_Node,), {}))
        self._traced_cpu: TracedFunction | None = None
        if results is not None:
            self._register(results, reads_values)

    def _register(self, results: Callable[..., Any], reads_values: bool) -> None:
        self._traced = TracedFunction(self.name, self._differentiate, results, opaque=False)
        self._traced_forward = TracedFunction(f"{self.name}_forward", self._launch, results, opaque=True)
        self._traced_backward = TracedFunction(
            f"{self.name}_backward", self._launch_backward, self._empty_gradients, opaque=True
        )
        if reads_values:
            self._traced_cpu = TracedFunction(f"{self.name}_cpu", self._fill, results, opaque=True)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        first = inputs[0] if isinstance(inputs[0], Tensor) else inputs[0][0]
        backend, compiling = backend_for(first), torch.compiler.is_compiling()
        if not compiling and in_jit_trace():
            raise RuntimeError(
                f"torch.jit.trace cannot follow tridet's {self.name}. Call tridet.restore(model) first, "
                "or use torch.export"
            )
        if self.results is None and (compiling or in_tracing_mode()):
            backend = "reference"
        if backend == "triton" and not _has_float64(inputs) and not is_transformed():
            return self._traced(*inputs, **options) if compiling else self._differentiate(*inputs, **options)
        if backend == "reference" and compiling and is_exporting():  # a graph that needs no tridet
            return self.reference(*inputs, **options)
        if self._traced_cpu is not None and (compiling or first.is_meta):
            return self._traced_cpu(*inputs, **options)
        return (self.reference if backend == "reference" or is_transformed() else self.cpu)(*inputs, **options)

    def _differentiate(self, *inputs: Any, **options: Any) -> Any:
        """The kernels, behind a node of the autograd graph if any input needs one."""
        if self.differentiable and torch.is_grad_enabled():
            leading, sizes = _flatten(inputs[: self.differentiable])
            for tensor in leading:
                if tensor is not None and tensor.requires_grad:
                    out: list[Any] = []
                    self._apply((self, inputs, options, sizes, out), *leading)
                    return out[0]
        return self.forward(inputs, options)

    def forward(self, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
        """The forward kernels alone. PyTorch's dispatcher is involved only if something is watching it."""
        if self.results is None:
            with _plain_dispatch():
                return self._launcher(*inputs, **options)
        return (self._traced_forward if in_dispatch_mode() else self._launch)(*inputs, **options)

    def backward(self, layouts: Sequence[Any], upstream: Any, saved: Sequence[Any], options: dict[str, Any]) -> Any:
        """The backward kernels alone. `layouts` describes the gradients to allocate: see `_layout_if_wanted`."""
        if self.results is None:
            with _plain_dispatch():
                return self._backward_launcher(upstream, *saved, **options)
        launch = self._traced_backward if in_dispatch_mode() else self._launch_backward
        return launch(layouts, upstream, *saved, **options)

    @functools.cached_property
    def _launcher(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(self.module), self.name)

    @functools.cached_property
    def _backward_launcher(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(self.module), f"{self.name}_backward")

    def _launch(self, *inputs: Any, **options: Any) -> Any:
        out = self.results(*inputs, **options)
        self._launcher(out, *inputs, **options)
        return out

    def _launch_backward(self, layouts: Sequence[Any], upstream: Any, *saved: Any, **options: Any) -> Any:
        gradients = self._empty_gradients(layouts, upstream)
        self._backward_launcher(gradients, upstream, *saved, **options)
        return gradients

    def _empty_gradients(self, layouts: Sequence[Any], upstream: Any, *_: object, **__: object) -> Any:
        like = upstream if isinstance(upstream, Tensor) else upstream[0]
        return self._gradients._make([layout and _empty(like, layout) for layout in layouts])

    def _fill(self, *inputs: Any, **options: Any) -> Any:
        out = self.results(*inputs, **options)
        for target, value in zip(tensors_in(out), tensors_in(self.cpu(*inputs, **options)), strict=True):
            target.copy_(value)
        return out


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor | None) -> Any:
        op, inputs, options, sizes, out = call
        results = op.forward(inputs, options)
        out.append(results)  # only the first result is an output of this node
        saved = inputs
        if op.saved is not op.inputs:
            named = dict(zip(op.inputs, inputs))
            saved = [named[name] if name in named else getattr(results, name) for name in op.saved]
        tensors, lengths = _flatten(saved)
        ctx.save_for_backward(*tensors)
        ctx.placements = list(map(_placement, tensors)) if has_saved_tensor_hooks() else None
        layouts = None
        if op.results is None:
            options = {**options, "trace": results.trace}
        else:
            layouts = list(map(_layout_if_wanted, inputs[: op.differentiable]))
        first = _first(results)
        single = isinstance(first, Tensor)
        ctx.state = op, options, lengths, layouts, sizes, single
        return first if single else tuple(first)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return _first_derivatives(ctx, upstream, ctx.saved_tensors)
        op = ctx.state[0]
        if set(op.inputs) <= set(op.saved):
            return _differentiable_derivatives(ctx, upstream)
        return _LastDerivatives.apply(
            ctx, torch.empty(0, requires_grad=True), len(upstream), *upstream, *ctx.saved_tensors
        )


class _LastDerivatives(torch.autograd.Function):
    """Gradients that raise if they are differentiated. `once_differentiable` would often pass them off as constants."""

    @staticmethod
    def forward(ctx: Any, node: Any, _requires_grad: Tensor, count: int, *tensors: Any) -> tuple[Tensor | None, ...]:
        ctx.op_name = node.state[0].name
        return _first_derivatives(node, upstream=tensors[:count], saved=tensors[count:])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            f"the kernels of tridet's {ctx.op_name} have first derivatives only. For more, call tridet.restore(model) "
            'or use tridet.backend("reference")'
        )


def _first_derivatives(ctx: Any, upstream: Sequence[Tensor], saved: Sequence[Any]) -> tuple[Tensor | None, ...]:
    op, options, lengths, layouts, sizes, single = ctx.state
    if ctx.placements:
        saved = list(map(_placed, saved, ctx.placements))
    saved = _regroup(saved, lengths)
    flat: list[Tensor | None] = [None]
    for gradient, size in zip(op.backward(layouts, upstream[0] if single else upstream, saved, options), sizes):
        flat += [gradient] if size is None else gradient or [None] * size
    return tuple(flat)


def _differentiable_derivatives(ctx: Any, upstream: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """For a backward pass under `create_graph=True`."""
    op, options, lengths, *_ = ctx.state
    # Views separate inputs that were computed from each other.
    views = [tensor if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors]
    named = dict(zip(op.saved, _regroup(views, lengths)))
    inputs = [named[name] for name in op.inputs]
    wanted = [tensor for tensor, needed in zip(_flatten(inputs)[0], ctx.needs_input_grad[1:]) if needed]
    values = _first(op.reference(*inputs, **options))
    pairs = [pair for pair in zip(tensors_in(values), upstream) if pair[0].requires_grad]
    outputs, weights = zip(*pairs)
    found = iter(torch.autograd.grad(outputs, wanted, weights, create_graph=True, allow_unused=True))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _placement(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.stride(), tensor.storage_offset())


def _placed(tensor: Any, placement: Any) -> Any:
    """A saved tensor as the kernels left it. A hook, such as `save_on_cpu`, may hand back another layout."""
    if _placement(tensor) == placement:
        return tensor
    return tensor.new_empty_strided(tensor.shape, placement[0]).copy_(tensor)


def _plain_dispatch() -> Any:
    """A launcher's calls to PyTorch need neither autocast nor autograd, which cost microseconds each.

    A dispatch mode would then see `conv2d` where it expects `convolution`, so under one they stay.
    """
    return contextlib.nullcontext() if in_dispatch_mode() else skip_bookkeeping()


def _has_float64(inputs: Sequence[Any]) -> bool:
    for value in inputs:
        tensor = value if value is None or isinstance(value, Tensor) else value[0] if value else None
        if tensor is not None and tensor.dtype == torch.float64:
            return True
    return False


def _first(results: Any) -> Any:
    return results if isinstance(results, Tensor) else results[0]


def _flatten(values: Sequence[Any]) -> tuple[list[Any], list[int | None]]:
    """The values with each list spread out, and each one's length: None for a value that was not a list."""
    flat: list[Any] = []
    lengths: list[int | None] = []
    for value in values:
        is_list = isinstance(value, (list, tuple))
        flat += value if is_list else (value,)
        lengths.append(len(value) if is_list else None)
    return flat, lengths


def _regroup(flat: Sequence[Any], lengths: Sequence[int | None]) -> list[Any]:
    """Undo `_flatten`."""
    values = []
    start = 0
    for length in lengths:
        values.append(flat[start] if length is None else flat[start : start + length])
        start += 1 if length is None else length
    return values


def _layout_if_wanted(value: Any) -> Any:
    """Shape, strides and dtype, of a tensor or of each in a list; None if it needs no gradient."""
    if isinstance(value, Tensor):
        return (value.shape, value.stride(), value.dtype) if value.requires_grad else None
    if value and any(tensor.requires_grad for tensor in value):
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in value]
    return None


def _empty(like: Tensor, layout: Any) -> Any:
    if isinstance(layout[-1], torch.dtype):
        return like.new_empty_strided(layout[0], layout[1], dtype=layout[2])
    return [like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layout]
