"""The processes that torchrun starts, or a single one, behind one interface."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tridet.runtime.graphs import CudaGraphs

Value = TypeVar("Value")
_TIMEOUT = datetime.timedelta(hours=1)  # the others wait while the first scores a large validation split


@dataclass(frozen=True)
class Ranks:
    """Every rank must call the same methods in the same order."""

    group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Do `work` on rank 0 alone. Every rank gets its result or its error, so only rank 0 needs the run's files."""
        if self.group is None:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (ValueError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def mean(self, values: Tensor) -> Tensor:
        if self.group is not None:
            values = values / self.size
            dist.all_reduce(values, group=self.group)
        return values

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.group is not None else ():
            dist.broadcast(tensor, group=self.group, group_src=0)


ALONE = Ranks()


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Join the caller's default process group, or the one that torchrun describes, or none."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ and not dist.is_initialized():
            has_nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has none
            dist.init_process_group("nccl" if has_nccl else "gloo", timeout=_TIMEOUT)
            stack.callback(dist.destroy_process_group)
            stack.callback(CudaGraphs.drop_all)
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        yield Ranks(dist.group.WORLD if several else None)
