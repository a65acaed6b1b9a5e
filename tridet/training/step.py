"""One step of training: eager, compiled or captured. It never reads from the device."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tridet.core.structures import Batch
from tridet.runtime.devices import Precision, autocast, compute_dtype, device_of
from tridet.runtime.graphs import Compiled, CudaGraphs
from tridet.runtime.nested import map_tensors
from tridet.runtime.torch_internals import foreach_copy_


class TrainStep:
    """`step(batch)` runs forward, backward and the optimiser, and returns the losses, still on the device.

    Args:
        model: Called as `model(batch, process_group)`, for a dict of losses. The batch is moved to its device.
        clip_norm: The limit on the gradient's norm; 0 for none.
        accumulate: Split each batch into this many passes, and average their gradients.
        process_group: Average gradients and normalise losses over these ranks.
        compile: Compile the model as one graph per shape.
        capture: Replay the whole step as one CUDA graph per shape. The optimiser must be fused or capturable.
            With a `process_group`, all ranks' batches must have the same shapes at each step, as `TrainLoader`'s do,
            and the gradients are averaged after the backward pass, not during it.
            Delete the step before destroying the group, since NCCL waits for its graphs.
        capture_room: Leave a shape eager unless the GPU has this many times a step's memory free. For one process.
        largest_area: The height times the width of the largest batch to come, for whose step that room is kept.
        report: Called with a line that says, for each shape, whether it is captured or stays eager.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        precision: Precision = "auto",
        clip_norm: float = 0.0,
        accumulate: int = 1,
        process_group: dist.ProcessGroup | None = None,
        compile: bool = False,
        capture: bool = False,
        capture_room: float = 0.0,
        largest_area: int = 0,
        report: Callable[[str], object] | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.clip_norm = clip_norm
        self.accumulate = accumulate
        self.process_group = process_group
        self.capture_room = capture_room
        self.largest_area = largest_area
        self.device = device_of(model)
        self.dtype = compute_dtype(precision, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._forward: Any = Compiled(model) if compile else model
        if process_group is not None and capture:  # DDP's hooks and buckets change on the host from step to step
            if capture_room:  # NCCL needs each collective to be replayed by all ranks or by none
                raise ValueError("capture_room is for one process: each rank would choose its own shapes to capture")
            if self.device.type == "cuda" and "nccl" not in dist.get_backend(process_group):
                raise ValueError("a CUDA graph can hold only NCCL's collectives: leave capture off for this group")
            _broadcast(model, process_group)
        elif process_group is not None:
            self._forward = _data_parallel(self._forward, process_group)
        self._graphs: CudaGraphs[Batch, dict[str, Tensor]] | None = None
        if capture:
            self._graphs = CudaGraphs(self.device, report)
            self._rates = self._prepare_for_capture()
        optimizer.zero_grad()

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        if self._graphs is None:
            return self._update(batch.to(self.device, non_blocking=True))
        for group, rate in zip(self.optimizer.param_groups, self._rates):
            if group["lr"] is not rate:  # it was assigned, and the graphs still read the old tensor
                group["lr"] = rate.fill_(group["lr"])
        growth = max(1, self.largest_area / math.prod(batch.images.shape[2:]))
        losses = self._graphs.run(self._update, batch, room=self.capture_room * growth)
        torch.autograd.graph.increment_version(self._parameters)  # a replay changes them behind PyTorch's back
        return losses

    def _prepare_for_capture(self) -> list[Tensor]:
        """Move each group's rate to the device, and return them."""
        groups = self.optimizer.param_groups
        # Unfused optimisers read the rate on the host unless they are capturable, and the loss scale even then.
        if not all(group.get("fused") or ("capturable" in group and not self.scaler.is_enabled()) for group in groups):
            raise ValueError(
                f"this {type(self.optimizer).__name__} would read from the device, which capture forbids: "
                "make it with fused=True, or use make_optimizer"
            )
        for group in groups:
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=self.device)
            if "capturable" in group:
                group["capturable"] = True
        return [group["lr"] for group in groups]

    def _update(self, batch: Batch) -> dict[str, Tensor]:
        passes = []
        for number, part in enumerate(_parts(batch, self.accumulate), 1):
            local = isinstance(self._forward, DistributedDataParallel) and number < self.accumulate
            with self._forward.no_sync() if local else contextlib.nullcontext():
                with autocast(self.device, self.dtype):
                    losses = self._forward(part, self.process_group)
                values = torch.stack(list(losses.values()))
                if self.accumulate > 1:
                    values = values / self.accumulate
                self.scaler.scale(values.sum()).backward()
            passes.append(values.detach())
        if self.process_group is not None and self._graphs is not None:
            _average_gradients(self._parameters, self.process_group)
        if self.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self.clip_norm, foreach=self.device.type != "mps")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return dict(zip(losses, sum(passes[1:], passes[0])))


def _data_parallel(model: nn.Module, group: dist.ProcessGroup) -> DistributedDataParallel:
    """Buffers are not sent at every step: frozen ones never change, and training does not read batch statistics."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, process_group=group, **options)


def _broadcast(model: nn.Module, group: dist.ProcessGroup) -> None:
    """Start every rank from the first one's weights, as DDP does."""
    for tensor in model.state_dict().values():
        dense = tensor.contiguous()
        dist.broadcast(dense, dist.get_global_rank(group, 0), group)
        tensor.copy_(dense)


def _average_gradients(parameters: list[Tensor], group: dist.ProcessGroup) -> None:
    """In one collective, which a graph can hold. Every rank must have gradients for the same parameters."""
    # As they lie in memory, which is alike on all ranks, so that a channels-last gradient needs no copy of its own.
    gradients = [x.grad.as_strided([x.numel()], [1]) for x in parameters if x.grad is not None]
    joined = torch.cat(gradients).div_(group.size())
    dist.all_reduce(joined, group=group)
    foreach_copy_(gradients, joined.split([len(gradient) for gradient in gradients]))


def _parts(batch: Batch, count: int) -> list[Batch]:
    images = len(batch.images)
    if count < 1 or images % count:
        raise ValueError(f"a batch of {images} images cannot be split into {count} equal passes")
    if count == 1:
        return [batch]
    size = images // count
    return [map_tensors(itemgetter(slice(first, first + size)), batch) for first in range(0, images, size)]
