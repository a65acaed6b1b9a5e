"""Makes Triton's interpreter compute what a GPU computes, for the length of one launch.

Left alone, it truncates casts to bfloat16, does bfloat16 arithmetic on the raw bits, keeps float arguments in
float64, cannot broadcast a comparison of scalars and, in Triton 3.6, fails on bool arguments and on loop bounds known
only at run time. It also rounds twice in `tl.fma`, and does `tl.reduce_or` element by element in Python.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widen(handle: TensorHandle) -> TensorHandle:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: Any) -> TensorHandle:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def repairs() -> list[tuple[Any, str, Any]]:
    """Each attribute to replace: its owner, its name and its new value."""
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot
    convert, patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor
    reduce_slowly = interpreter.ReduceOps.generic_reduce

    def cast_impl(self: Any, value: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return _narrow(_widen(value).data) if dtype.scalar == tl.bfloat16 else cast(self, _widen(value), dtype)

    def binary_op(self: Any, a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
        if a.dtype.scalar != tl.bfloat16:
            handle = binary(self, a, b, op)
            return TensorHandle(handle.data, tl.int1) if handle.data.dtype == bool else handle
        result = op(_widen(a).data, _widen(b).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result)

    def convert_argument(value: Any) -> Any:
        if isinstance(value, bool):
            return tl.tensor(TensorHandle(np.array([value]), tl.int1), tl.int1)
        if isinstance(value, float):
            return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        return convert(value)

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def fused_multiply_add(self: Any, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
        return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)

    def reduce(self: Any, values: tuple[Any, ...]) -> Any:
        if self.combine_fn is not tl.standard._or_combine:
            return reduce_slowly(self, values)
        words = np.bitwise_or.reduce(values[0].handle.data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(words, values[0].dtype)

    patch_language = interpreter._patch_lang
    patched_for: set[int] = set()

    def patch_language_once(function: Any) -> Any:
        if id(function.__globals__) in patched_for:
            return None
        patched_for.add(id(function.__globals__))
        return patch_language(function)

    builder = interpreter.interpreter_builder
    return [
        # These two only save time: it patches all of `tl` again at every call of a helper, and checks every integer
        # sum for an overflow that it then does not report.
        (interpreter, "_patch_lang", patch_language_once),
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (InterpreterBuilder, "create_fma", fused_multiply_add),
        (interpreter.ReduceOps, "generic_reduce", reduce),
        (InterpreterBuilder, "cast_impl", cast_impl),
        (InterpreterBuilder, "binary_op", binary_op),
        (InterpreterBuilder, "get_bf16", lambda self, value: _narrow([value])),
        (InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)),
        (InterpreterBuilder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax)),
        (InterpreterBuilder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin)),
        (interpreter, "_implicit_cvt", convert_argument),
        (interpreter, "_patch_lang_tensor", patch_lang_tensor),
    ]


@contextmanager
def repaired(repairs: list[tuple[Any, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack, np.errstate(all="ignore"):  # a GPU does not warn about masked-out lanes either
        for owner, name, value in repairs:
            stack.enter_context(patch.object(owner, name, value, create=True))
        yield
