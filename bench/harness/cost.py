"""Counts what a piece of code would cost a GPU: launches, host syncs and bytes. These are counts, not timings.

Each aten op that is not a view is one launch that reads its inputs and writes its outputs once. An interpreted
kernel counts the distinct bytes that it touches. On a GPU kernels' bytes are unseen, and any host sync raises unless
it is a `tolist`, the way in which tridet reads the device on purpose.
"""

from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA_NMS_COORDINATES = 100_000  # above this, torchvision's `batched_nms` loops on a GPU; on the CPU, above 4,000
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
NO_KERNEL = ALLOCATIONS | {
    "lift_fresh", "_unsafe_view", "scalar_tensor", "set_", "resize_", "_local_scalar_dense", "detach_",
    "_pin_memory", "is_pinned",
}  # fmt: skip
SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "nms"}
GATHERS = {"index", "index_select", "gather"}
SCATTERS = {"index_put", "index_put_", "_index_put_impl_"}
FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero_", "fill_"}


@dataclass
class Cost:
    syncs: int = 0
    bytes: int | None = 0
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
    def __init__(self, cost, zero_allocations):
        super().__init__()
        self.cost = cost
        self.zero_allocations = zero_allocations

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        cost = self.cost
        name = op.overloadpacket.__name__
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
        if name in ALLOCATIONS and self.zero_allocations:
            result.zero_()  # so that an index which no kernel writes is still in bounds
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


def count(work, allow_syncs=False):
    """Run `work` once, and count its launches and syncs. Its `bytes` is None.

    Without a GPU no kernel runs, which is quick at any size, and the kernels' results are zeros.
    """
    cost = Cost()
    _run_counted(work, cost, allow_syncs, run_kernels=torch.cuda.is_available())
    cost.bytes = None
    return cost


def measure(work, allow_syncs=False):
    """Run `work` once, kernels included, and count its launches, syncs and bytes."""
    cost = Cost()
    _run_counted(work, cost, allow_syncs, run_kernels=True)
    return cost


def _run_counted(work, cost, allow_syncs, run_kernels):
    from tridet_kernels.runtime.launch import Kernel

    launch = Kernel.launch
    tolist = torch.Tensor.tolist

    def counted_launch(kernel, /, *args, **kwargs):
        cost.by_name[kernel.fn.__name__] += 1
        if run_kernels:
            with _disable_current_modes(), _counting_interpreted_bytes(cost):
                launch(kernel, *args, **kwargs)

    def counted_tolist(tensor):
        cost.syncs += 1
        with _disable_current_modes(), _sync_debug_mode("default"):
            return tolist(tensor)

    with ExitStack() as stack:
        if torch.cuda.is_available() and not allow_syncs:
            work()  # tuning synchronises
            stack.enter_context(_sync_debug_mode("error"))
        stack.enter_context(patch.object(Kernel, "launch", counted_launch))
        stack.enter_context(
            patch.object(Kernel, "launch_at", lambda kernel, site, *rest: counted_launch(kernel, *rest))
        )
        stack.enter_context(patch.object(torch.Tensor, "tolist", counted_tolist))
        with _CountOps(cost, zero_allocations=not run_kernels):
            work()


@contextmanager
def _sync_debug_mode(mode):
    with ExitStack() as stack:
        if torch.cuda.is_available():
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode(mode)
        yield


@contextmanager
def _counting_interpreted_bytes(cost):
    """Add the distinct bytes that the interpreter loads inside the block, and those that it stores."""
    from triton.runtime.interpreter import InterpreterBuilder

    touched = defaultdict(list)

    def watching(name, mask_position):
        original = getattr(InterpreterBuilder, name)

        def access(builder, pointers, *rest):
            width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            mask = np.broadcast_to(rest[mask_position].data, pointers.data.shape)
            touched[name, width].append(pointers.data[mask])
            return original(builder, pointers, *rest)

        return patch.object(InterpreterBuilder, name, access)

    with watching("create_masked_load", 0), watching("create_masked_store", 1):
        yield
    cost.bytes += sum(_distinct(np.concatenate(seen)) * width for (_, width), seen in touched.items())


def batched_nms_as_on_cuda():
    """A context in which torchvision's `batched_nms` loops over classes only where it would on a GPU.

    Use it for stock models only: an accelerated one notices the replaced function, and falls back.
    """
    from torchvision.ops import boxes as stock

    loop = stock._batched_nms_vanilla

    def choose(boxes, *arguments):
        chosen = loop if boxes.numel() > CUDA_NMS_COORDINATES else stock._batched_nms_coordinate_trick
        return chosen(boxes, *arguments)

    return patch.object(stock, "_batched_nms_vanilla", choose)
