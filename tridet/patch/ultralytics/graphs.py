"""Replaying a network as CUDA graphs: with its loss, where that is tridet's, and otherwise alone."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tridet.fusion.swap import CACHE, stock_class
from tridet.patch.capture import Replayer
from tridet.patch.derived import Override, apply_override
from tridet.patch.reporting import Replays
from tridet.patch.ultralytics.hook import heads_of, hook_of
from tridet.patch.ultralytics.loss import gains_of
from tridet.patch.ultralytics.release import is_ultralytics
from tridet.patch.ultralytics.targets import Batch, padded_targets

Network = Any
_NETWORKS = ("DetectionModel", "SegmentationModel", "PoseModel", "OBBModel")
_GRID = ("shape", "anchors", "strides")  # what a head keeps of its last call in evaluation
_LEAST_ROWS = 64  # of padded targets. More are padded to a power of two, so that few graphs serve all batches


class _Graphs:
    def __init__(self) -> None:
        self.replayer = Replayer(packages=("ultralytics.",))
        self.grids: dict[Hashable, dict[str, object]] = {}  # graphs read these, so none is ever dropped
        self.lock = threading.Lock()


class Captured(Override):
    survives_copying = False

    def predict(self: Network, x: Tensor, *arguments: Any, **options: Any) -> Any:
        if any(arguments) or any(options.values()) or torch.compiler.is_compiling():  # such as `augment`
            return _stock(self).predict(x, *arguments, **options)
        # Only the layers are watched, since Ultralytics' own criterion changes its attributes at every call.
        return _graphs_of(self).replayer.run(self.model, functools.partial(_predict, self), x)

    def loss(self: Network, batch: Batch, preds: Any = None) -> Any:
        if preds is not None or torch.compiler.is_compiling() or not _has_fused_loss(self):
            return _stock(self).loss(batch, preds)
        heads = list(heads_of(self).values())
        images = batch["img"]
        count = batch["batch_idx"].numel()
        rows = max(_LEAST_ROWS, 1 << (count - 1).bit_length())
        inputs = images, padded_targets(heads[0], batch, len(images), images.device, padding=rows - count)
        # A graph reads the gains' tensors, which its key keeps alive.
        key = tuple([gains_of(head, len(images), images.device) for head in heads])
        return _graphs_of(self).replayer.run(self, functools.partial(_loss, self), inputs, key)


def _stock(network: Network) -> Any:
    """The network with its stock methods."""
    return super(Captured, network)


def _graphs_of(network: Network) -> _Graphs:
    return vars(network)[CACHE]


def _has_fused_loss(network: Network) -> bool:
    """Ultralytics' own losses read the device, and take no padded targets."""
    hooks = map(hook_of, heads_of(network).values())
    is_stock = is_ultralytics(type(getattr(network, "criterion", None)))
    return is_stock and all(hook and hook.has_served and hook.why_left_alone() is None for hook in hooks)


def _loss(network: Network, inputs: tuple[Tensor, Batch]) -> Any:
    images, targets = inputs
    return _stock(network).loss(targets, _predict(network, images))


def _predict(network: Network, images: Tensor) -> Any:
    """A head in evaluation rebuilds its grid whenever the shape changes, which reads the device and ends all graphs.

    So each kind of call has a grid of its own, and the head is left as it was found.
    """
    head = network.model[-1]
    if head.training:
        return _stock(network).predict(images)
    graphs = _graphs_of(network)
    device = images.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    kind = images.shape, images.dtype, images.device, autocast, torch.is_grad_enabled()
    attributes = vars(head)
    with graphs.lock:
        before = {name: attributes[name] for name in _GRID if name in attributes}
        attributes.update(graphs.grids.get(kind, {"shape": None}))
        try:
            outputs = _stock(network).predict(images)
            graphs.grids[kind] = {name: getattr(head, name) for name in _GRID}
        finally:
            for name in _GRID:
                attributes.pop(name, None)
            attributes.update(before)
    return outputs


def why_left_alone(network: Network) -> str | None:
    kind = stock_class(network)
    if kind.__name__ in _NETWORKS and is_ultralytics(kind):
        return None
    return f"it is a {kind.__name__}, whose calls may do more than a graph can replay"


def accelerate(network: Network) -> None:
    if why_left_alone(network) is None and not isinstance(network, Captured):
        apply_override(network, Captured)
        setattr(network, CACHE, _Graphs())


def restore(network: Network) -> None:
    if isinstance(network, Captured):
        del vars(network)[CACHE]
        network.__class__ = stock_class(network)


def drop(network: Network) -> None:
    """Free the graphs' memory."""
    if isinstance(network, Captured):
        _graphs_of(network).replayer.drop()


def status(network: Network) -> Replays | None:
    return _graphs_of(network).replayer.status() if isinstance(network, Captured) else None
