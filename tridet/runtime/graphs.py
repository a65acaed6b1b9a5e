"""Running work on a batch as one graph per shape: compiled, or replayed by CUDA."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tridet.runtime.collector import collector_paused
from tridet.runtime.nested import map_tensors, tensors_in
from tridet.runtime.replay import replayed
from tridet.runtime.torch_internals import abandon_capture, recompile_limit

Inputs = TypeVar("Inputs")  # tensors, in any nesting of tuples, lists and dicts
Result = TypeVar("Result")
Shape = tuple[tuple[torch.Size, torch.dtype], ...]  # of each tensor of a batch
EAGER_CALLS = 2  # per shape: kernels compile and tune, and caches fill, none of which a graph can record
_COMPILED_SHAPES = 256  # PyTorch gives up after 8, and a loader's batches can have more shapes than that
DEVICE_TYPES = ["cuda"]  # those that have graphs
_capture_lock = threading.RLock()  # PyTorch allows one capture at a time in a process
_invalid_graphs: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may still point at these, so they are kept


def why_no_graphs(device: torch.device) -> str | None:
    """What keeps tridet from choosing to capture its work on `device`, if anything does."""
    if device.type not in DEVICE_TYPES:
        return f"the model is on {device}, not on a CUDA GPU"
    if torch.version.hip:
        return "graphs are not used on ROCm"
    return "anomaly detection is on" if torch.is_anomaly_enabled() else None


class GraphPool:
    """The memory that some graphs share, and the stream on which they are captured.

    A replay may overwrite whatever the pool's other graphs have computed. The pool ends with its last graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self._handle = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Record `work` without running it. Its result gets its values from each replay."""
        graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile, which the default mode takes for an error.
        capture = torch.cuda.graph(graph, pool=self._handle, stream=self.stream, capture_error_mode="thread_local")
        # If the collector destroyed anyone's old graph during a capture, the capture would be invalid.
        with _capture_lock, collector_paused(), replayed(), self.on_stream(), contextlib.ExitStack() as ending:
            ending.enter_context(capture)
            try:
                result = work()
            finally:
                self._end(ending, graph)
        return graph, result

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Work on the pool's stream, in order with the current one."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    def _end(self, ending: contextlib.ExitStack, graph: torch.cuda.CUDAGraph) -> None:
        """Of an invalid capture, PyTorch raises before it has told its allocator and its generator of the end."""
        try:
            ending.close()
        except RuntimeError:
            _invalid_graphs.append(graph)
            abandon_capture(self.device, self._handle)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream, capture_error_mode="thread_local"):
                torch.zeros(1, device=self.device)  # only a capture that ends well frees the generator again
            raise


class Compiled(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = torch.compile(function, fullgraph=True, dynamic=False)

    def forward(self, *arguments: Any) -> Any:
        with recompile_limit(_COMPILED_SHAPES):
            return self.function(*arguments)


class _Captured(NamedTuple, Generic[Inputs, Result]):
    graph: torch.cuda.CUDAGraph
    inputs: Inputs  # which each replay reads
    result: Result  # which each replay overwrites


class CudaGraphs(Generic[Inputs, Result]):
    """One piece of work, captured once per shape of batch. Every call does it exactly once, whichever way it runs.

    The work is passed at each call and never kept: an owner's method would make a cycle, which would keep the graphs
    until the collector next runs. They share one memory pool, which is safe as each result is copied out at once.

    Args:
        report: Called with a line that says, for each shape, whether it is captured or stays eager.
    """

    _all: ClassVar[weakref.WeakSet[CudaGraphs[Any, Any]]] = weakref.WeakSet()

    def __init__(self, device: torch.device, report: Callable[[str], object] | None = None) -> None:
        if device.type not in DEVICE_TYPES:
            raise ValueError(f"capture needs a CUDA GPU, and the model is on {device}")
        self.device = device
        self.graphs: dict[Shape, _Captured[Inputs, Result]] = {}
        self._report = report or (lambda line: None)
        self._calls = Counter[Shape]()
        self._peaks: dict[Shape, int] = {}  # the bytes that each shape's last eager call needed
        self._pool = GraphPool(device)
        self._all.add(self)

    @classmethod
    def drop_all(cls) -> None:
        """NCCL waits for ever to end a group while a graph holds one of its collectives."""
        for holder in cls._all:
            if holder.graphs:
                torch.cuda.synchronize(holder.device)
                holder.graphs.clear()
                holder._calls.clear()
                holder._pool = GraphPool(holder.device)

    def run(self, work: Callable[[Inputs], Result], batch: Inputs, room: float = 0.0) -> Result:
        """Capture only if the GPU has `room` times the work's peak memory for the graphs and for eager calls."""
        shape = tuple((tensor.shape, tensor.dtype) for tensor in tensors_in(batch))
        self._calls[shape] += 1
        with torch.cuda.device(self.device):
            if self._calls[shape] > EAGER_CALLS and shape not in self.graphs and self._decide(shape, room):
                self.graphs[shape] = self._capture(work, batch)
            if shape in self.graphs:
                graph, inputs, result = self.graphs[shape]
                for slot, tensor in zip(tensors_in(inputs), tensors_in(batch)):
                    slot.copy_(tensor, non_blocking=True)
                graph.replay()
            else:
                # The first call's peak would include the trials of cuDNN and of the kernels' tuning.
                measuring = room and self._calls[shape] == EAGER_CALLS
                with self._measuring_peak(shape) if measuring else contextlib.nullcontext():
                    result = self._run_eagerly(work, batch)
            return map_tensors(Tensor.clone, result)

    @contextlib.contextmanager
    def _measuring_peak(self, shape: Shape) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        self._peaks[shape] = torch.cuda.max_memory_allocated() - before

    def _decide(self, shape: Shape, room: float) -> bool:
        """Whether to capture this shape. One that has no room at its first chance stays eager."""
        name = "x".join(map(str, shape[0][0]))
        if room:
            if self._calls[shape] > EAGER_CALLS + 1:
                return False
            torch.cuda.empty_cache()  # what evaluation and eager calls left cached is free too
            pool = max((self._peaks.get(captured, 0) for captured in self.graphs), default=0)  # which graphs share
            available = torch.cuda.mem_get_info()[0] + pool
            needed = room * self._peaks.get(shape, 0)
            if available < needed:
                amounts = f"{needed / 2**30:.1f} GiB, and {available / 2**30:.1f} are free"
                self._report(f"Batches of {name} stay eager: a CUDA graph would need room for {amounts}")
                return False
        self._report(f"Batches of {name} are replayed as a CUDA graph")
        return True

    def _run_eagerly(self, work: Callable[[Inputs], Result], batch: Inputs) -> Result:
        """Run on the stream that will be captured: autograd and the libraries keep state per stream."""
        batch = map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), batch)
        with replayed(), self._pool.on_stream():
            return work(batch)

    def _capture(self, work: Callable[[Inputs], Result], batch: Inputs) -> _Captured[Inputs, Result]:
        inputs = map_tensors(lambda tensor: tensor.to(self.device, copy=True), batch)
        graph, result = self._pool.capture(lambda: work(inputs))
        return _Captured(graph, inputs, result)
