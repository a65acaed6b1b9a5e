"""The one way to declare an op: its backend, its autograd and its registration with PyTorch all follow from it."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tridet.ops.autograd import BaseOp, Gradients, Input, Options, Results, suits_kernels
from tridet.ops.tracing import TracedFunction
from tridet.runtime.backend import backend_for
from tridet.runtime.nested import tensors_in
from tridet.runtime.torch_internals import in_dispatch_mode, is_exporting, is_transformed

# A gradient's shape, strides and dtype. It is a plain tuple since a named one is slower to make.
Layout = tuple[Sequence[int], Sequence[int], torch.dtype]
# For each differentiable input, the layout of its tensor or tensors; None if it needs no gradient.
GradientLayouts = Sequence[Layout | Sequence[Layout] | None]
_REQUIRES_GRAD = attrgetter("requires_grad")


class Op(BaseOp):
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
            and None. None of them may be a view of another.
        differentiable: The names of the first inputs, which get gradients. Only the first result has one.
        saved: The names of the inputs and results that the backward launcher takes; by default, all the inputs.
            If they include all the inputs, higher derivatives work too, through the reference.
        cpu: A faster form of the reference, for wherever the kernels do not run.
        reads_values: The reference or `cpu` branches on values, so tracers must not enter it. It has no gradient.
    """

    def __init__(
        self,
        launcher: str,
        reference: Callable[..., Results],
        results: Callable[..., Results],
        *,
        differentiable: Sequence[str] = (),
        saved: Sequence[str] | None = None,
        cpu: Callable[..., Results] | None = None,
        reads_values: bool = False,
    ) -> None:
        super().__init__(f"tridet_kernels.{launcher}", reference, differentiable, saved)
        self.results = results
        self.cpu = cpu or reference
        self._gradients: Any = namedtuple("Gradients", differentiable)  # type: ignore[misc]
        # What tracers and dispatch modes see, as ops of `torch.ops.tridet`.
        name = self.name
        self._traced = TracedFunction(name, self.with_autograd, results, opaque=False)
        self._traced_forward = TracedFunction(f"{name}_forward", self._launch, results, opaque=True)
        self._traced_backward = TracedFunction(f"{name}_backward", self._launch_backward, self._allocate, opaque=True)
        self._traced_cpu = TracedFunction(f"{name}_cpu", self._fill, results, opaque=True) if reads_values else None

    def __call__(self, *inputs: Any, **options: Any) -> Results:
        first = inputs[0] if isinstance(inputs[0], Tensor) else inputs[0][0]
        backend = backend_for(first)
        compiling = torch.compiler.is_compiling()
        if not compiling:
            self.refuse_jit_trace()
        if backend == "triton" and suits_kernels(inputs):
            return self._traced(*inputs, **options) if compiling else self.with_autograd(*inputs, **options)
        if backend == "reference" and compiling and is_exporting():  # a graph that needs no tridet
            return self.reference(*inputs, **options)
        if self._traced_cpu is not None and (compiling or first.is_meta):
            return self._traced_cpu(*inputs, **options)
        if backend == "reference" or is_transformed():
            return self.reference(*inputs, **options)
        return self.cpu(*inputs, **options)

    def forward(self, inputs: Sequence[Input], options: Options) -> Results:
        launch = self._traced_forward if in_dispatch_mode() else self._launch  # the dispatcher costs microseconds
        return launch(*inputs, **options)

    def backward_plan(self, inputs: Sequence[Input], results: Results) -> GradientLayouts:
        return list(map(_gradient_layout, inputs[: self.differentiable_count]))

    def backward(self, plan: GradientLayouts, upstream: Input, saved: Sequence[Input], options: Options) -> Gradients:
        launch = self._traced_backward if in_dispatch_mode() else self._launch_backward
        return launch(plan, upstream, *saved, **options)

    def _launch(self, *inputs: Input, **options: Any) -> Results:
        out = self.results(*inputs, **options)
        self.launcher(out, *inputs, **options)
        return out

    def _launch_backward(self, layouts: GradientLayouts, upstream: Input, *saved: Input, **options: Any) -> Gradients:
        gradients = self._allocate(layouts, upstream)
        self.backward_launcher(gradients, upstream, *saved, **options)
        return gradients

    def _allocate(self, layouts: GradientLayouts, upstream: Any, *_: object, **__: object) -> Gradients:
        """Empty gradients, on the device of `upstream`."""
        like = upstream if isinstance(upstream, Tensor) else upstream[0]
        return self._gradients._make([layout and _empty(like, layout) for layout in layouts])

    def _fill(self, *inputs: Input, **options: Any) -> Results:
        """The results of `cpu`, in the very layouts that tracers expect."""
        out = self.results(*inputs, **options)
        for target, value in zip(tensors_in(out), tensors_in(self.cpu(*inputs, **options)), strict=True):
            target.copy_(value)
        return out


class DenseOp(Op):
    """An `Op` whose differentiable inputs are dense lists of maps, and are saved first.

    Their gradients are allocated from the saved maps, which for a head's many levels is quicker than noting layouts.
    """

    def backward_plan(self, inputs: Sequence[Any], results: Results) -> list[Any]:
        return [any(map(_REQUIRES_GRAD, maps)) for maps in inputs[: self.differentiable_count]]

    def backward(self, plan: Sequence[Any], upstream: Input, saved: Sequence[Any], options: Options) -> Gradients:
        if in_dispatch_mode():
            layouts = [list(map(_layout, maps)) if wanted else None for wanted, maps in zip(plan, saved)]
            return self._traced_backward(layouts, upstream, *saved, **options)
        gradients = self._gradients._make(
            [list(map(torch.empty_like, maps)) if wanted else None for wanted, maps in zip(plan, saved)]
        )
        self.backward_launcher(gradients, upstream, *saved, **options)
        return gradients


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


def _gradient_layout(value: Input) -> Layout | list[Layout] | None:
    if isinstance(value, Tensor):
        return _layout(value) if value.requires_grad else None
    if value and any(map(_REQUIRES_GRAD, value)):
        return list(map(_layout, value))
    return None


def _empty(like: Tensor, layout: Any) -> Tensor | list[Tensor]:
    """A tensor for one `Layout`, or a list for several."""
    if isinstance(layout[-1], torch.dtype):
        shape, strides, dtype = layout
        return like.new_empty_strided(shape, strides, dtype=dtype)
    return [like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layout]
