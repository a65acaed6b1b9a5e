"""One kind of call as a forward and a backward graph, behind one node of the autograd graph."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tridet.patch.capture.snapshot import Snapshot
from tridet.runtime import torch_internals
from tridet.runtime.graphs import GraphPool
from tridet.runtime.nested import map_tensors, tensors_in
from tridet.runtime.torch_internals import direct_apply, foreach_copy_, skip_bookkeeping, version_of

_ALIGNMENT = 8  # in values, so that the optimiser's kernels can read each gradient 16 bytes at a time


class Workspace:
    """What the graphs of one function share. It serves one call at a time, from its forward to its backward pass."""

    def __init__(self, device: torch.device) -> None:
        self.pool = GraphPool(device)
        self._slots: dict[Hashable, Tensor] = {}
        self._claim: StorageWeakRef | None = None
        self._stream: torch.cuda.Stream | None = None  # of the last call

    def flat_buffer(self, role: Hashable, size: int, dtype: torch.dtype) -> Tensor:
        """Memory that the same role has in every graph, so that more graphs cost none."""
        if (role, dtype) not in self._slots or len(self._slots[role, dtype]) < size:
            self._slots[role, dtype] = torch.empty(size, dtype=dtype, device=self.pool.device)
        return self._slots[role, dtype].data[:size]

    def buffers(self, role: str, likes: Sequence[Tensor]) -> list[Tensor]:
        """A dense tensor like each of these."""
        flat = [self.flat_buffer((role, index), like.numel(), like.dtype) for index, like in enumerate(likes)]
        return [memory.as_strided(like.shape, _dense_strides(like)) for memory, like in zip(flat, likes)]

    def claim(self) -> Tensor:
        """A token for autograd to save. It frees that just when it would free the call's activations."""
        token = torch.empty(0, device="cpu")
        self._claim = StorageWeakRef(token.untyped_storage())
        return token

    def is_claimed(self) -> bool:
        return self._claim is not None and not self._claim.expired()

    def wait_for_last_call(self) -> None:
        stream = torch.cuda.current_stream(self.pool.device)
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream


class _Packed:
    """Buffers for tensors of one dtype, end to end, so that copying them all takes one allocation and one launch."""

    def __init__(self, likes: Sequence[Tensor], workspace: Workspace, role: Hashable) -> None:
        *offsets, size = accumulate([-(-like.numel() // _ALIGNMENT) * _ALIGNMENT for like in likes], initial=0)
        self._layouts = [tuple(like.shape) for like in likes], list(map(_dense_strides, likes)), offsets
        self._flat = workspace.flat_buffer(role, size, likes[0].dtype)

    def buffers(self) -> Iterator[Tensor]:
        return map(self._flat.as_strided, *self._layouts)

    def copies(self) -> Iterator[Tensor]:
        return map(self._flat.clone().as_strided, *self._layouts)


class Passes:
    """Making this captures `work` and its backward pass, and runs neither."""

    def __init__(self, work: Callable[[Any], Any], inputs: Any, snapshot: Snapshot, workspace: Workspace) -> None:
        self.workspace = workspace
        self._aliases = snapshot.aliases
        self.backward_graph: torch.cuda.CUDAGraph | None = None
        given = tensors_in(inputs)
        trained = snapshot.parameters if torch.is_grad_enabled() else []
        versions = list(map(version_of, snapshot.statistics))
        # Tensors that are made in inference mode, PyTorch's own for the generator included, are read-only outside it.
        mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(mode), _new_leaves(trained):
            self.inputs = workspace.buffers("input", given)
            leaves = [buffer.detach().requires_grad_(x.requires_grad) for buffer, x in zip(self.inputs, given)]
            outputs = self._capture_forward(work, _refilled(inputs, leaves))
            self.differentiable = [index for index, output in enumerate(outputs) if output.requires_grad]
            if self.differentiable:
                self._capture_backward([outputs[index] for index in self.differentiable], leaves, trained)
        self._changed = [x for x, version in zip(snapshot.statistics, versions) if version_of(x) != version]

    def _capture_forward(self, work: Callable[[Any], Any], inputs: Any) -> list[Tensor]:
        def forward() -> Any:
            result = work(inputs)
            self.outputs = self.workspace.buffers("output", tensors_in(result))
            _copy(self.outputs, tensors_in(result))
            return result

        self.forward_graph, result = self.workspace.pool.capture(forward)
        self._nesting = _refilled(result, self.outputs)
        return tensors_in(result)

    def _capture_backward(self, outputs: list[Tensor], inputs: list[Tensor], parameters: Sequence[Tensor]) -> None:
        reached = list(map(_leaves_under, outputs))
        needed = set().union(*reached)
        if not needed <= set(map(id, (*inputs, *parameters))):
            raise RuntimeError("a tensor that needs a gradient is neither an input nor one of the module's")
        self.trained_inputs = [index for index, tensor in enumerate(inputs) if id(tensor) in needed]
        self.parameters = sorted((x for x in parameters if id(x) in needed), key=lambda x: x.itemsize)
        trained_inputs = [inputs[index] for index in self.trained_inputs]
        leaves = [*trained_inputs, *self.parameters]
        # An input's gradient is packed alone, since the parameters' are kept for much longer.
        groups = [[x] for x in trained_inputs] + [list(xs) for _, xs in groupby(self.parameters, lambda x: x.dtype)]
        self._gradients = [_Packed(group, self.workspace, ("gradient", index)) for index, group in enumerate(groups)]
        self.upstream = self.workspace.buffers("upstream", outputs)
        self._unreached: list[set[int]] = []  # for each output, the indices of the leaves that it gives no gradient

        def backward() -> None:
            # The activations are retained, so that the user may go back through one forward pass many times.
            gradients = torch.autograd.grad(outputs, leaves, self.upstream, retain_graph=True, allow_unused=True)
            _copy([buffer for packed in self._gradients for buffer in packed.buffers()], gradients)
            for under in reached:
                pairs = enumerate(zip(leaves, gradients))
                self._unreached.append({index for index, (x, to_x) in pairs if to_x is None or id(x) not in under})

        with torch.autocast(self.workspace.pool.device.type, enabled=False):
            self.backward_graph, _ = self.workspace.pool.capture(backward)

    def __call__(self, inputs: Any) -> Any:
        given = tensors_in(inputs)
        if self.backward_graph is None:
            with torch.no_grad():
                outputs: Sequence[Tensor] = self.forward(given)
        else:
            outputs = _apply(self, given, *[given[index] for index in self.trained_inputs], *self.parameters)
        return _refilled(self._nesting, outputs)

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        self.workspace.wait_for_last_call()
        with skip_bookkeeping():
            for buffer, tensor in zip(self.inputs, given):
                buffer.copy_(tensor)
            self.forward_graph.replay()
            outputs = list(map(Tensor.clone, self.outputs))
        if self._changed:
            torch.autograd.graph.increment_version(self._changed)
        return outputs

    def backward(self, upstream: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """New tensors, which autograd may keep as `.grad`. As in eager mode, what no used output reaches gets None."""
        assert self.backward_graph is not None
        unreached = []
        for index, buffer, leaves in zip(self.differentiable, self.upstream, self._unreached):
            if (gradient := upstream[index]) is None:
                buffer.zero_()
            else:
                buffer.copy_(gradient)
                unreached.append(leaves)
        if not unreached:
            return [None] * (len(self.trained_inputs) + len(self.parameters))
        self.backward_graph.replay()
        with skip_bookkeeping():
            gradients: list[Tensor | None] = list(chain.from_iterable(map(_Packed.copies, self._gradients)))
        for index in set.intersection(*unreached):
            gradients[index] = None
        return gradients


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, given: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        outputs = passes.forward(given)
        token: Any = passes.workspace.claim()
        token.passes = passes  # and not `ctx`, through which any loss that the user still holds would keep the graphs
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for index, x in enumerate(outputs) if index not in passes.differentiable])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        [token] = ctx.saved_tensors  # raises PyTorch's own error after a backward pass that did not retain the graph
        if torch.is_grad_enabled():  # the caller passed `create_graph=True`
            return None, None, *_FirstOrderOnly.apply(token.passes, upstream, torch.empty(0, requires_grad=True))
        return None, None, *token.passes.backward(upstream)


class _FirstOrderOnly(torch.autograd.Function):
    """Gradients that raise if they are differentiated."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, upstream: Sequence[Tensor | None], _: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(passes.backward(upstream))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("a replayed CUDA graph has first derivatives only. For more, call tridet.restore(model)")


_apply = direct_apply(Replay)


@contextlib.contextmanager
def _new_leaves(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Within this, each parameter has its own memory and no past in autograd or autocast.

    DDP and the last step's loss keep a parameter's `AccumulateGrad` node alive. The node belongs to the user's stream,
    and CUDA ends a capture that this stream waits for. The parameter's hooks must fire outside the graph, and only
    there. And a copy that autocast made earlier would be read by every replay, and never made again.
    """
    swap = torch_internals.swap_contents
    torch.clear_autocast_cache()
    with contextlib.ExitStack() as undo:
        for parameter in parameters:
            if swap is None:
                raise RuntimeError("this version of PyTorch cannot set a parameter's place in autograd aside")
            leaf = parameter.detach().requires_grad_()
            swap(parameter, leaf)
            undo.callback(swap, parameter, leaf)
        undo.callback(torch.clear_autocast_cache)
        yield


def _leaves_under(output: Tensor) -> set[int]:
    """The ids of the tensors that a backward pass from `output` would give gradients to."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node]
    nodes = set(pending)
    while pending:
        unseen = {node for node, _ in pending.pop().next_functions if node is not None} - nodes
        nodes |= unseen
        pending += unseen
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
    """In few launches. A list takes one for each tensor, unless all its pairs have the same dtype and layouts."""
    groups: dict[Hashable, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources):
        if source is not None:
            if source.is_contiguous() and target.is_contiguous():  # a 1x1 convolution's strides differ in name only
                target, source = target.view(-1), source.detach().view(-1)
            groups[target.dtype, target.stride() == source.stride()].append((target, source.detach()))
    for pairs in groups.values():
        foreach_copy_(*map(list, zip(*pairs)))


def _dense_strides(like: Tensor) -> tuple[int, ...]:
    return torch.empty_like(like, device="meta").stride()


def _refilled(nest: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), nest)
