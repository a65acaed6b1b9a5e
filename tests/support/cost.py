"""Counts what a piece of code would cost a GPU: launches, host syncs and bytes. These are counts, not timings.

Each aten op that is not a view is one launch that reads its inputs and writes its outputs once. An interpreted
kernel counts the distinct bytes that it touches. On a GPU, any host sync raises instead, and kernels' bytes are unseen.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

NO_KERNEL = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh", "_unsafe_view",
    "scalar_tensor", "set_", "resize_", "_local_scalar_dense", "detach_", "_pin_memory", "is_pinned",
}  # fmt: skip
SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "nms"}
GATHERS = {"index", "index_select", "gather"}
SCATTERS = {"index_put", "index_put_", "_index_put_impl_"}
FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_"}


@dataclass
class Cost:
    syncs: int = 0
    bytes: int = 0
    by_name: Counter = field(default_factory=Counter)

    @property
    def launches(self):
        return self.by_name.total()


def _size(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return sum(
        torch.Size(n if step else min(n, 1) for n, step in zip(t.shape, t.stride())).numel() * t.element_size()
        for t in tensors
    )


def _distinct(addresses):
    """`np.unique` hashes, which takes minutes for a ResNet's weights."""
    return int(np.count_nonzero(np.diff(np.sort(addresses)))) + (addresses.size > 0)


class _CountOps(TorchDispatchMode):
    def __init__(self, cost):
        super().__init__()
        self.cost = cost

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, cost, name = kwargs or {}, self.cost, op.overloadpacket.__name__
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        if op.namespace == "tridet":  # count what it does inside
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if op.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU"):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        if op.is_view or op.namespace in ("prim", "profiler"):
            return result
        by_mask = name in SCATTERS | {"index"} and any(i is not None and i.dtype == torch.bool for i in args[1])
        cost.syncs += name in SYNCS or by_mask
        if name in NO_KERNEL:
            return result
        cost.by_name[name] += 1
        if name in GATHERS:
            cost.bytes += 2 * _size(result) + _size(args[1:])
        elif name in SCATTERS:
            cost.bytes += 2 * _size(args[1:])
        elif name in FILLS:
            cost.bytes += _size(result)
        else:
            cost.bytes += _size(args if name == "copy_" else (args, args[0] if result is None else result))
        return result


def measure(work, allow_syncs=False):
    """Run `work` once and count it."""
    from triton.runtime.interpreter import InterpreterBuilder

    from tridet_kernels.launch import Kernel

    cost, touched = Cost(), {}
    launch, tolist = Kernel.launch, torch.Tensor.tolist

    def counted_launch(kernel, *args, **kwargs):
        with _disable_current_modes():
            launch(kernel, *args, **kwargs)
        cost.by_name[kernel.fn.__name__] += 1
        cost.bytes += sum(_distinct(np.concatenate(seen)) * width for (_, width), seen in touched.items())
        touched.clear()

    def counted_tolist(tensor):
        cost.syncs += 1
        return tolist(tensor)

    def watching(name, mask_position):
        original = getattr(InterpreterBuilder, name)

        def access(builder, pointers, *rest):
            width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            mask = np.broadcast_to(rest[mask_position].data, pointers.data.shape)
            touched.setdefault((name, width), []).append(pointers.data[mask])
            return original(builder, pointers, *rest)

        return patch.object(InterpreterBuilder, name, access)

    with ExitStack() as stack:
        if torch.cuda.is_available() and not allow_syncs:
            work()  # tuning synchronises
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        stack.enter_context(patch.object(Kernel, "launch", counted_launch))
        stack.enter_context(patch.object(torch.Tensor, "tolist", counted_tolist))
        stack.enter_context(watching("create_masked_load", 0))
        stack.enter_context(watching("create_masked_store", 1))
        with _CountOps(cost):
            work()
    return cost
