"""Replaying work on a batch as a CUDA graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tridet.structures import Batch

Result = TypeVar("Result")
EAGER_CALLS = 2  # per shape: kernels compile and tune, and caches fill, none of which a graph can record


class Graphed(Generic[Result]):
    """`work`, captured once per shape of batch. Every call does the work exactly once, whichever way it runs.

    The graphs share one memory pool, which is safe in any order because each result is copied out at once.
    """

    def __init__(self, work: Callable[[Batch], Result], device: torch.device) -> None:
        if device.type != "cuda":
            raise ValueError(f"capture needs a CUDA GPU, and the model is on {device}")
        self.work, self.device = work, device
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch, Result]] = {}
        self._calls = Counter[Hashable]()
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch) -> Result:
        shape = tuple((tensor.shape, tensor.dtype) for tensor in _tensors(batch))
        self._calls[shape] += 1
        with torch.cuda.device(self.device):
            if self._calls[shape] <= EAGER_CALLS:
                result = self._warm_up(batch.to(self.device, non_blocking=True))
            else:
                if shape not in self.graphs:
                    self.graphs[shape] = self._capture(batch)
                graph, inputs, result = self.graphs[shape]
                for slot, tensor in zip(_tensors(inputs), _tensors(batch)):
                    slot.copy_(tensor, non_blocking=True)
                graph.replay()
            return tree_map_only(Tensor, Tensor.clone, result)

    def _warm_up(self, batch: Batch) -> Result:
        """Run on the stream that will be captured: autograd and the libraries keep state per stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self.work(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, Result]:
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, copy=True), batch)
        graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile, which the default mode takes for an error.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            return graph, inputs, self.work(inputs)


def _tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if leaf is not None]
