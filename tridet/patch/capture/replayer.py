"""Deciding, at each call, between replaying a graph, capturing one, and running eagerly."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from tridet.patch.capture.passes import Passes, Workspace
from tridet.patch.capture.snapshot import KNOWN_PACKAGES, Snapshot
from tridet.patch.reporting import Replays
from tridet.runtime import torch_internals as internals
from tridet.runtime.backend import backend_for, uses_triton
from tridet.runtime.graphs import EAGER_CALLS, why_no_graphs
from tridet.runtime.nested import tensors_in
from tridet.runtime.replay import replayed

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")

MOST_GRAPHS = 64
MOST_STATES = 4  # of one module, such as training and evaluation
PAYING_REPLAYS = 10  # about what it takes to win back a capture's time
WARMING_UP = "their shape and settings had not yet recurred"
NO_ROOM = "the GPU had no room for graphs beside eager calls"


@dataclass
class _State:
    """The calls that found the module as `snapshot` has it, by their kind."""

    snapshot: Snapshot
    warm_calls: Counter[Hashable] = field(default_factory=Counter)
    passes: dict[Hashable, Passes] = field(default_factory=dict)
    refusals: dict[Hashable, str] = field(default_factory=dict)


class Replayer:
    """Runs one function of a module, as CUDA graphs where that gives the results of eager mode.

    Each call does its work exactly once. A copy or a pickle of a replayer is a new one, with no graphs. If the module
    itself holds the replayer, that attribute's name must begin with `_tridet`.

    Args:
        packages: Prefixes of further packages whose modules can be replayed, such as `("ultralytics.",)`.
    """

    _all: ClassVar[weakref.WeakSet[Replayer]] = weakref.WeakSet()

    def __init__(self, packages: tuple[str, ...] = ()) -> None:
        self._packages = packages
        self._states: list[_State] = []  # the latest first
        self._workspace: Workspace | None = None
        self._need = 0  # the most bytes that a capture has taken, which stands for what an eager call takes
        self._patience = EAGER_CALLS
        self._halted: str | None = None
        self._replayed = 0
        self._replayed_at_drop = 0
        self._eager = Counter[str]()
        self._lock = threading.Lock()
        self._all.add(self)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Replayer, (self._packages,)

    def run(
        self,
        module: nn.Module,
        work: Callable[[Inputs], Result],
        inputs: Inputs,
        key: Hashable = None,
        obstacle: str | None = None,
    ) -> Result:
        """`work(inputs)`, with gradients for the inputs and for the module's parameters.

        Args:
            module: Holds all else that `work` reads. Its own hooks are not looked at, so `work` must not call it.
            work: It must not read the device, upload to it, or change its inputs. A replay runs none of its Python.
            inputs: Tensors and hashable values, in tuples, lists and dicts. The result is nested likewise.
            key: Whatever else on the host decides what `work` does.
            obstacle: The caller's own reason to run this call eagerly.
        """
        if torch.compiler.is_compiling():
            return work(inputs)
        if not self._lock.acquire(blocking=False):
            self._eager["another thread was calling the model"] += 1
            return work(inputs)
        try:
            first = tensors_in(inputs)[0]
            reason = obstacle or self._halted or _why_not_now(module, first)
            if reason:
                return self._run_eagerly(module, work, inputs, reason)
            with torch.cuda.device(first.device):
                return self._run(module, work, inputs, kind=(key, _describe(inputs), _settings(first)))
        finally:
            self._lock.release()

    def count_eager(self, reason: str) -> None:
        """Count a call that did not come to `run`."""
        self._eager[reason] += 1

    def status(self) -> Replays:
        return Replays(self._count_graphs(), self._replayed, dict(self._eager))

    def drop(self) -> None:
        """Free the graphs. A backward pass that is still to come keeps its own."""
        if self._replayed - self._replayed_at_drop < PAYING_REPLAYS * self._count_graphs():
            self._patience *= 2  # so that a model that keeps changing is not captured over and over
        self._replayed_at_drop = self._replayed
        for state in self._states:  # which the call in progress may still refer to
            state.passes.clear()
        self._states, self._workspace, self._need = [], None, 0

    def drop_if_moved(self) -> None:
        """Free the graphs now if the module's tensors have moved, and not at the next call."""
        if any(state.snapshot.has_moved() for state in self._states):
            self.drop()

    def _count_graphs(self) -> int:
        return sum(len(state.passes) for state in self._states)

    def _run(self, module: nn.Module, work: Callable[[Inputs], Result], inputs: Inputs, kind: Hashable) -> Result:
        state = next((state for state in self._states if state.snapshot.is_current(module)), None)
        if state is None and (snapshot := self._snapshot(module)).obstacle:
            state = self._add_state(module, snapshot)  # so that this call is not taken for a warm-up
        reason = self._why_not_replayed(state, work, inputs, kind) if state else WARMING_UP
        if reason is None and state:
            self._replayed += 1
            return state.passes[kind](inputs)
        if reason != WARMING_UP:
            return self._run_eagerly(module, work, inputs, str(reason))
        with replayed():
            result = self._run_eagerly(module, work, inputs, WARMING_UP)
        # Only now, since a module's first call fills in some attributes.
        state = state or self._add_state(module, self._snapshot(module))
        _count_when_done(result, state.warm_calls, (kind, threading.get_ident()))
        return result

    def _snapshot(self, module: nn.Module) -> Snapshot:
        return Snapshot(module, (*KNOWN_PACKAGES, *self._packages))

    def _add_state(self, module: nn.Module, snapshot: Snapshot) -> _State:
        state = _State(snapshot)
        if len(self._states) == MOST_STATES:
            self._states = [earlier for earlier in self._states if earlier.passes]
        parameters = set(map(id, module.parameters()))
        replaced = any(not parameters.issuperset(map(id, earlier.snapshot.parameters)) for earlier in self._states)
        if replaced or len(self._states) >= MOST_STATES:
            self.drop()
        self.drop_if_moved()
        self._states.insert(0, state)
        return state

    def _why_not_replayed(self, state: _State, work: Callable[[Any], Any], inputs: Any, kind: Hashable) -> str | None:
        """Captures this kind of call if its time has come."""
        if reason := state.snapshot.obstacle or state.refusals.get(kind):
            return reason
        if self._workspace and self._workspace.is_claimed():
            return "an earlier call's backward pass could still come"
        if kind in state.passes:
            return None
        if self._count_graphs() >= MOST_GRAPHS:
            return f"{MOST_GRAPHS} other shapes and settings had been captured"
        if state.warm_calls[kind, threading.get_ident()] < self._patience:  # cuDNN and cuBLAS warm up for each thread
            return WARMING_UP
        if internals.is_profiling():  # it would note the parameters, which could then not be swapped back
            return "no graph is captured while the profiler runs"
        if self._workspace and not self._has_room(calls=2):  # the pool may have to grow by a whole call
            return state.refusals.setdefault(kind, NO_ROOM)
        if reason := self._capture(state, work, inputs, kind):
            self._halt(reason)
        return reason

    def _capture(self, state: _State, work: Callable[[Any], Any], inputs: Any, kind: Hashable) -> str | None:
        """Returns why there can be no graphs, if that turns out so."""
        self._workspace = self._workspace or Workspace(tensors_in(inputs)[0].device)
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        try:
            state.passes[kind] = Passes(work, inputs, state.snapshot, self._workspace)
        except torch.OutOfMemoryError:
            return NO_ROOM
        except Exception as error:  # if the work itself is at fault, the eager call raises this again
            return "a capture failed: " + str(error).partition("\n")[0]
        self._need = max(self._need, torch.cuda.memory_reserved() - reserved)
        return None if self._has_room(calls=1) else NO_ROOM

    def _has_room(self, calls: int) -> bool:
        """Whether so many eager calls of every function that has graphs would fit at once."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] >= calls * sum(replayer._need for replayer in self._all)

    def _halt(self, reason: str) -> None:
        self.drop()
        self._halted = reason

    def _run_eagerly(self, module: nn.Module, work: Callable[[Inputs], Result], inputs: Inputs, reason: str) -> Result:
        """If memory runs out while graphs hold some, they are dropped, and the call is undone and made again."""
        self._eager[reason] += 1
        holders = [replayer for replayer in self._all if replayer._workspace]
        device = tensors_in(inputs)[0].device
        if not holders or why_no_graphs(device) or torch.cuda.is_current_stream_capturing():
            return work(inputs)
        norms = [part for part in module.modules() if isinstance(part, internals.BATCH_NORMS) and part.training]
        statistics = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        statistics_before = _copies(statistics)
        generator_before = torch.cuda.get_rng_state(device)
        try:
            return work(inputs)
        except torch.OutOfMemoryError:
            pass  # the error holds the failed call's activations until this block ends
        for replayer in holders:
            replayer._halt(NO_ROOM)
        for buffer, before in zip(statistics, statistics_before):
            buffer.data.copy_(before)
        torch.cuda.set_rng_state(generator_before, device)
        torch.cuda.empty_cache()
        return work(inputs)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """With one launch for each dtype."""
    copies: dict[int, Tensor] = {}
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        copies.update(zip(map(id, alike), internals.foreach_mul(alike, 1)))
    return [copies[id(tensor)] for tensor in tensors]


def _count_when_done(result: object, warm_calls: Counter[Hashable], kind: Hashable) -> None:
    """A call has warmed up only with its backward pass, whose kernels must be compiled and tuned too."""
    pending = [kind]

    def count(_: object = None) -> None:
        if pending:
            warm_calls[pending.pop()] += 1

    differentiable = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
    for tensor in differentiable:
        tensor.register_hook(count)
    if not differentiable:
        count()


def _why_not_now(module: nn.Module, first: Tensor) -> str | None:
    """What stands against a graph in the way that the module is called."""
    if reason := why_no_graphs(first.device):
        return reason
    if first.is_cuda and not uses_triton(first):
        return "tridet's kernels do not run there, and PyTorch's ops in their place read the device"
    if internals.is_replica(module):
        return "DataParallel makes a new copy of the model for each call"
    if not internals.KNOWS_MODULE_DICTS:
        return "this version of PyTorch does not show a module's hooks"
    if internals.in_dispatch_mode() or internals.in_jit_trace() or internals.is_transformed():
        return "a tracer, a dispatch mode or torch.func was at work"
    if internals.has_saved_tensor_hooks() or internals.in_backward():
        return "activations were checkpointed or offloaded"
    return "the caller was capturing a graph" if torch.cuda.is_current_stream_capturing() else None


def _describe(nest: object) -> Hashable:
    """All about the inputs but their tensors' values."""
    if isinstance(nest, Tensor):
        return nest.shape, nest.stride(), nest.dtype, nest.device, nest.requires_grad
    if isinstance(nest, dict):
        return tuple(nest), _describe(list(nest.values()))
    return tuple(map(_describe, nest)) if isinstance(nest, (tuple, list)) else nest


def _settings(first: Tensor) -> Hashable:
    """PyTorch's switches that choose kernels."""
    device = first.device.type
    cudnn: Any = torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        (cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision),
        backend_for(first),
    )
