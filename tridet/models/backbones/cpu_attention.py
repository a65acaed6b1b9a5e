"""Attention in bfloat16 on a CPU, where PyTorch's fused form is no faster than in float32 but matrix products are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_TOKENS = 2048  # above this, the matrices that the backward pass needs would take too much memory


def fastest_attention(patches: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A context in which to run a transformer's blocks on these embedded [B, C, H, W] patches."""
    is_eager_cpu = patches.device.type == "cpu" and not torch.compiler.is_compiling()
    if is_eager_cpu and patches.dtype == torch.bfloat16 and patches.shape[2] * patches.shape[3] <= _MOST_TOKENS:
        return _PlainAttention()
    return contextlib.nullcontext()


class _PlainAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        has_options = len(args) != 3 or any(isinstance(value, Tensor) or value for value in kwargs.values())
        if func is F.scaled_dot_product_attention and not has_options:
            return _attention_by_heads(*args)
        return func(*args, **kwargs)


def _attention_by_heads(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is [B, heads, N, C]. One head of one image is done at a time, so that its matrix stays in the cache."""
    scaled = queries * queries.shape[3] ** -0.5
    heads = zip(*(part.flatten(0, 1) for part in (scaled, keys, values)))
    attended = [(query @ key.T).softmax(dim=1) @ value for query, key, value in heads]
    return torch.stack(attended).unflatten(0, queries.shape[:2])
