"""Registers launchers as `torch.ops.tridet.*`, so that `torch.compile` traces through them by shape alone."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("tridet", "FRAGMENT")


def register(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define an op with no autograd of its own. `fake` returns empty results of the right shapes and strides."""
    name = schema[: schema.index("(")]
    _library.define(schema)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tridet::{name}", fake, lib=_library)
    return getattr(torch.ops.tridet, name).default


def launcher(module: str, schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a fake to get the op that calls the function of the schema's name in `tridet_kernels.<module>`.

    The module is imported at the first call, so `import tridet` works without Triton.
    """

    @functools.cache
    def find() -> Callable[..., Any]:
        return getattr(importlib.import_module(f"tridet_kernels.{module}"), schema[: schema.index("(")])

    return lambda fake: register(schema, lambda *arguments: find()(*arguments), fake)


def both_backends(
    module: str, schema: str, reference: Callable[..., Any]
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a fake to get `call(on_triton, *arguments)`, which runs the launcher or its reference.

    For references that branch on values, which `torch.compile` must see as ops too.
    """

    def declare(fake: Callable[..., Any]) -> Callable[..., Any]:
        kernel_op, reference_op = launcher(module, schema)(fake), register(f"reference_{schema}", reference, fake)

        def call(on_triton: bool, *arguments: Any) -> Any:
            if on_triton:
                return kernel_op(*arguments)
            first = arguments[0] if isinstance(arguments[0], torch.Tensor) else arguments[0][0]
            traced = torch.compiler.is_compiling() or first.is_meta
            return reference_op(*arguments) if traced else reference(*arguments)

        return call

    return declare
