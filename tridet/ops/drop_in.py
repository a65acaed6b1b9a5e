"""What every drop-in for `torchvision.ops` does with input that only PyTorch's own machinery can serve."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx import Proxy

from tridet.runtime.torch_internals import in_jit_trace

Function = TypeVar("Function", bound=Callable[..., Any])


def drop_in(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function stands for torchvision's `original`, which is held here in case the user rebinds it.

    Quantized tensors and `torch.jit.trace` go to the original. `torch.fx` records the call as one node.
    """

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not torch.compiler.is_compiling():
                for value in (*arguments, *keywords.values()) if keywords else arguments[:2]:
                    if isinstance(value, torch.Tensor):
                        if value.is_quantized or in_jit_trace():
                            return original(*arguments, **keywords)
                    elif isinstance(value, Proxy):
                        return value.tracer.create_proxy("call_function", call, arguments, keywords)
            return function(*arguments, **keywords)

        return cast(Function, call)

    return declare
