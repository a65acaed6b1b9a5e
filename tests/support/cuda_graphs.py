"""A stand-in for CUDA graphs, on the CPU.

A capture records each ATen call and kernel launch with the addresses that it touched, and leaves no trace of having
run. It refuses what CUDA refuses. A replay makes those calls again and runs no other Python. It then poisons the
memory of the pool's other graphs, as a real one may overwrite it.
"""

import contextlib
import functools
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tridet.ops.autograd import BaseOp
from tridet.ops.op import Op
from tridet.runtime import graphs
from tridet.runtime.backend import HAS_TRITON, backend_for

aten = torch.ops.aten
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_POISON = 255  # in every byte: NaN as a float, and -1 as an integer


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _at_address(tensor):
    """The same memory, without keeping it alive."""
    storage = tensor.untyped_storage()
    if tensor.is_meta:
        return tensor
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _reads_device(op, arguments):
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return not _HOST_READS.isdisjoint(op.tags)


class Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self.calls = []
        self.allocated = {}  # storages, by address
        self.borrowed = {}  # weak references to the storages that it found, by address
        self._before = []  # those storages, each with its contents before the capture
        self.is_busy = False  # inside a recorded call
        self.is_valid = True

    def refuse(self, what):
        self.is_valid = False
        raise RuntimeError(f"operation not permitted when stream is capturing: {what}")

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if op is aten.lift_fresh.default:  # a lone number goes to a kernel by value
            if arguments[0].dim():
                self.refuse("an upload from memory that the host will reuse")
            self._before.append((arguments[0].untyped_storage(), None))
        if _reads_device(op, arguments):
            self.refuse(op)
        if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler":
            return op(*arguments, **keywords)
        return self.record(op, *arguments, **keywords)

    def record(self, function, /, *arguments, **keywords):
        """Record one call, whatever it does inside."""
        if self.is_busy:
            return function(*arguments, **keywords)
        self.is_busy = True
        try:
            with _disable_current_modes():
                for storage in [tensor.untyped_storage() for tensor in _tensors((arguments, keywords))]:
                    if self._is_new(storage):
                        self.borrowed[storage.data_ptr()] = StorageWeakRef(storage)
                        self._before.append((storage, storage.clone()))
                fixed = tree_map_only(torch.Tensor, _at_address, (arguments, keywords))
                result = function(*arguments, **keywords)
                for storage in [tensor.untyped_storage() for tensor in _tensors(result)]:
                    if self._is_new(storage):
                        self.allocated[storage.data_ptr()] = storage
                self.calls.append((function, *fixed, list(map(_at_address, _tensors(result)))))
        finally:
            self.is_busy = False
        return result

    def _is_new(self, storage):
        address = storage.data_ptr()
        return address and address not in self.allocated and address not in self.borrowed

    def end(self):
        """Undo the capture's effects."""
        self._constants = [storage for storage, contents in self._before if contents is None]
        for storage, contents in self._before:
            if contents is not None:
                storage.copy_(contents)
        self._before = []
        self.poison(spared={})

    def poison(self, spared):
        for address, storage in self.allocated.items():
            if address not in spared:
                storage.fill_(_POISON)

    def replay(self):
        assert self.gpu.capturing is None
        assert not any(storage.expired() for storage in self.borrowed.values()), "the graph reads freed memory"
        self.gpu.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, arguments, keywords, targets in self.calls:
                result = function(*arguments, **keywords)
                for leaf in tree_leaves(result):
                    if isinstance(leaf, torch.ScriptObject):  # a collective's work
                        torch.distributed.Work.unbox(leaf).wait()
                for target, value in zip(targets, _tensors(result), strict=True):
                    if target.data_ptr() != value.data_ptr():
                        target.copy_(value)
        for other in self.pool.graphs:
            if other is not self:
                other.poison(spared=self.borrowed)


class Pool:
    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.memory = []  # a dead graph's stays reserved for as long as the pool has another


class StandIn:
    """The part of `torch.cuda` that graphs need."""

    def __init__(self):
        self.capturing = None
        self.graphs = weakref.WeakSet()  # those that are alive
        self.captures = 0
        self.replays = 0
        self.free_bytes = 2**40

    @contextlib.contextmanager
    def graph(self, graph, pool=None, **_):
        assert self.capturing is None
        graph.pool = pool or Pool()
        assert graph.pool.graphs or not graph.pool.memory, "the pool ended with its last graph"
        graph.pool.graphs.add(graph)
        graph.pool.memory.append(graph.allocated)
        self.graphs.add(graph)
        self.captures += 1
        self.capturing = graph
        try:
            with torch.random.fork_rng(devices=[]), graph:
                yield
        finally:
            self.capturing = None
            graph.end()
            if not graph.is_valid:
                raise RuntimeError("operation failed due to a previous error during capture")

    def memory_reserved(self):
        return sum(storage.nbytes() for graph in self.graphs for storage in graph.allocated.values())

    def launch(self, function, /, *arguments, **keywords):
        run = self.capturing.record if self.capturing else lambda function, *a, **k: function(*a, **k)
        return run(function, *arguments, **keywords)

    def install(self, monkeypatch):
        stream = SimpleNamespace(wait_stream=lambda other: None)
        for name, value in {
            "Stream": type("Stream", (), {"__new__": lambda *_: stream}),
            "current_stream": lambda device=None: stream,
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
            "graph_pool_handle": Pool,
            "CUDAGraph": type("CUDAGraph", (), {"__new__": lambda _: Graph(self)}),
            "graph": self.graph,
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "synchronize": lambda device=None: None,
            "empty_cache": lambda: None,
            "memory_reserved": self.memory_reserved,
            "memory_allocated": lambda: 0,
            "max_memory_allocated": lambda: 0,
            "reset_peak_memory_stats": lambda: None,
            "mem_get_info": lambda: (self.free_bytes, 2**40),
            "get_rng_state": lambda device: torch.get_rng_state(),
            "set_rng_state": lambda state, device: torch.set_rng_state(state),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(graphs, "DEVICE_TYPES", ["cpu"])
        monkeypatch.setattr(graphs, "_invalid_graphs", [])
        for name in ("tolist", "numpy"):  # on a CPU they reach no dispatch mode
            monkeypatch.setattr(torch.Tensor, name, self._refusing(getattr(torch.Tensor, name)))
        monkeypatch.setattr(Op, "__call__", self._as_kernels(Op.__call__))
        if HAS_TRITON:
            from tridet_kernels.runtime.launch import Kernel

            launch = Kernel.launch
            monkeypatch.setattr(Kernel, "launch", lambda *a, **k: self.launch(launch, *a, **k))

    def _refusing(self, method):
        def refusing(tensor, *arguments, **keywords):
            if self.capturing and not self.capturing.is_busy:
                self.capturing.refuse(method.__name__)
            return method(tensor, *arguments, **keywords)

        return refusing

    def _as_kernels(self, call):
        """Interpreting is slow. So off the Triton backend, an op's PyTorch form counts as one launch each way."""
        forms = functools.cache(lambda op: _OneLaunch(op, self.launch))

        def as_kernels(op, *inputs, **options):
            is_inside = self.capturing is not None and self.capturing.is_busy
            if is_inside or torch.compiler.is_compiling() or backend_for(_tensors(inputs)[0]) == "triton":
                return call(op, *inputs, **options)
            return forms(op).with_autograd(*inputs, **options)

        return as_kernels


class _OneLaunch(BaseOp):
    def __init__(self, op, launch):
        super().__init__(f"stand_in.{op.name}", op.reference, op.inputs[: op.differentiable_count])
        self.op, self.launch = op, launch

    def forward(self, inputs, options):
        return self.launch(self._values, inputs, options)

    def backward_plan(self, inputs, results):
        return None

    def backward(self, plan, upstream, saved, options):
        return self.launch(self._gradients, upstream, saved, options)

    def _values(self, inputs, options):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return tree_map_only(torch.Tensor, torch.Tensor.clone, self.op.cpu(*inputs, **options))

    def _gradients(self, upstream, inputs, options):
        count = self.differentiable_count
        with torch.enable_grad():
            leaves = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(), list(inputs[:count]))
            rest = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), list(inputs[count:]))
            results = self.op.cpu(*leaves, *rest, **options)
            outputs = _tensors(results if isinstance(results, torch.Tensor) else results[0])
            gradients = iter(torch.autograd.grad(outputs, _tensors(leaves), _tensors(upstream), materialize_grads=True))
            return tree_map_only(torch.Tensor, lambda _: next(gradients).clone(), leaves)


@pytest.fixture
def cuda_graphs(device, monkeypatch):
    """Counts `replays`. Without a GPU it is the stand-in, which lets CPU tensors be captured."""
    if device.type != "cuda":
        stand_in = StandIn()
        stand_in.install(monkeypatch)
        return stand_in
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    counter = SimpleNamespace(replays=0)
    replay = torch.cuda.CUDAGraph.replay

    def counted(graph):
        counter.replays += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return counter
