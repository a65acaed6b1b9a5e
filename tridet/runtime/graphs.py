"""Running work on a batch as one graph per shape: compiled, or replayed by CUDA."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

Inputs = TypeVar("Inputs")  # tensors, in any nesting of tuples, lists and dicts
Result = TypeVar("Result")
EAGER_CALLS = 2  # per shape: kernels compile and tune, and caches fill, none of which a graph can record
_COMPILED_SHAPES = 256  # PyTorch gives up after 8, and a loader's batches can have more shapes than that


class Compiled(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = torch.compile(function, fullgraph=True, dynamic=False)

    def forward(self, *arguments: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=_COMPILED_SHAPES):
            return self.function(*arguments)


class CudaGraphs(Generic[Inputs, Result]):
    """One piece of work, captured once per shape of batch. Every call does it exactly once, whichever way it runs.

    The work is passed at each call and never kept: an owner's method would make a cycle, which would keep the graphs
    until the collector next runs. They share one memory pool, which is safe as each result is copied out at once.

    Args:
        room: Capture a shape only while the GPU's free memory is this many times the most that an eager call has left
            this process holding. A graph keeps its memory for good, and eager calls still need their own.
    """

    def __init__(self, device: torch.device, room: float = 0.0) -> None:
        if device.type != "cuda":
            raise ValueError(f"capture needs a CUDA GPU, and the model is on {device}")
        self.device = device
        self.room = room
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Inputs, Result]] = {}
        self._calls = Counter[Hashable]()
        self._most_held = 0
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, work: Callable[[Inputs], Result], batch: Inputs) -> Result:
        shape = tuple((tensor.shape, tensor.dtype) for tensor in _tensors(batch))
        self._calls[shape] += 1
        with torch.cuda.device(self.device):
            if shape not in self.graphs and self._calls[shape] > EAGER_CALLS and self._has_room():
                self.graphs[shape] = self._capture(work, batch)
            if shape not in self.graphs:
                result = self._run_eagerly(
                    work, map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), batch)
                )
                self._most_held = max(self._most_held, torch.cuda.memory_reserved())
            else:
                graph, inputs, result = self.graphs[shape]
                for slot, tensor in zip(_tensors(inputs), _tensors(batch)):
                    slot.copy_(tensor, non_blocking=True)
                graph.replay()
            return map_tensors(Tensor.clone, result)

    def _has_room(self) -> bool:
        free, _ = torch.cuda.mem_get_info()
        return free >= self.room * self._most_held

    def _run_eagerly(self, work: Callable[[Inputs], Result], batch: Inputs) -> Result:
        """Run on the stream that will be captured: autograd and the libraries keep state per stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = work(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture(self, work: Callable[[Inputs], Result], batch: Inputs) -> tuple[torch.cuda.CUDAGraph, Inputs, Result]:
        inputs = map_tensors(lambda tensor: tensor.to(self.device, copy=True), batch)
        graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile, which the default mode takes for an error.
        capture = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        with collector_paused(), capture:
            return graph, inputs, work(inputs)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """If the collector destroyed anyone's old graph during a capture, the capture would be invalid."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def map_tensors(function: Callable[[Tensor], object], nest: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to each tensor."""
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, dict):
        return {key: map_tensors(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple | list):
        values = [map_tensors(function, value) for value in nest]
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(values)
    return nest


def _tensors(nest: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, nest)
    return tensors
