"""An op whose launchers call PyTorch's own kernels as well as tridet's."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from tridet.ops.autograd import BaseOp, Gradients, Input, Options, Results, suits_kernels
from tridet.runtime.backend import backend_for
from tridet.runtime.torch_internals import in_dispatch_mode, in_tracing_mode, skip_bookkeeping


class CompositeOp(BaseOp):
    """Like `Op`, but not registered with PyTorch: tracers see the reference, and dispatch modes each inner call.

    The first input is a list of tensors. The launchers allocate what they return: `launcher(*inputs, **options)` gives
    a named tuple with a field `trace`, and `backward_launcher(upstream, *saved, trace=trace, **options)` the gradients.
    """

    def __call__(self, *inputs: Any, **options: Any) -> Results:
        backend = backend_for(inputs[0][0])
        if not torch.compiler.is_compiling():
            self.refuse_jit_trace()
            if backend == "triton" and not in_tracing_mode() and suits_kernels(inputs):
                return self.with_autograd(*inputs, **options)
        return self.reference(*inputs, **options)

    def forward(self, inputs: Sequence[Input], options: Options) -> Results:
        with _plain_dispatch():
            return self.launcher(*inputs, **options)

    def backward_plan(self, inputs: Sequence[Input], results: Results) -> object:
        return results.trace

    def backward(self, plan: object, upstream: Input, saved: Sequence[Input], options: Options) -> Gradients:
        with _plain_dispatch():
            return self.backward_launcher(upstream, *saved, trace=plan, **options)


def _plain_dispatch() -> contextlib.AbstractContextManager[object]:
    """Skip autocast and autograd, except under a dispatch mode, which would then see `conv2d` for `convolution`."""
    return contextlib.nullcontext() if in_dispatch_mode() else skip_bookkeeping()
