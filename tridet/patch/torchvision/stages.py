"""Running a detector's network, from the padded batch on, in stages that CUDA graphs can replay.

A stage ends where the host must read the device. With many processes the backbone's body is a stage of its own, so
that the later layers' gradients travel during its backward pass: DDP sees none of a graph's before the graph ends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from tridet.core.structures import Batch
from tridet.fusion.swap import can_bypass, holds_custom
from tridet.patch.capture import Replayer
from tridet.patch.reporting import Replays

Maps = dict[str, Tensor]
Result = TypeVar("Result")
GRAPHS = "_tridet_graphs"  # the attribute in which a detector with `capture=True` keeps its `Graphs`


class Graphs:
    """A replayer for each stage. A copy or a pickle is a new, empty one."""

    def __init__(self) -> None:
        self.replayers: dict[str, Replayer] = defaultdict(Replayer, network=Replayer())
        self.levels: dict[torch.Size, list[Tensor]] = {}  # by the batch's shape, its maps on the meta device

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphs, ()

    def status(self, path: str) -> dict[str, Replays]:
        return {path if stage == "network" else f"{path}.{stage}": r.status() for stage, r in self.replayers.items()}


def graphs_of(model: nn.Module) -> Graphs | None:
    return getattr(model, GRAPHS, None)


def set_capture(model: nn.Module, capture: bool) -> None:
    if earlier := vars(model).pop(GRAPHS, None):
        for replayer in earlier.replayers.values():
            replayer.drop()
    if capture:
        setattr(model, GRAPHS, Graphs())


class Staged:
    """A base of the accelerated detectors."""

    def _apply(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """Behind `to`, `cpu` and the like. The GPU's memory is freed at once, and not at the next call."""
        result = super()._apply(*arguments, **keywords)  # type: ignore[misc]
        if graphs := graphs_of(self):
            for replayer in graphs.replayers.values():
                replayer.drop_if_moved()
        return result


def note_unstaged(model: nn.Module, is_left_alone: bool) -> None:
    """Count this call if it will never reach a replayer."""
    if (is_left_alone or torch.compiler.is_compiling()) and (graphs := graphs_of(model)):
        _count_eager(graphs, "the model was left alone" if is_left_alone else "the model was compiled")


@torch.compiler.disable
def _count_eager(graphs: Graphs, reason: str) -> None:
    graphs.replayers["network"].count_eager(reason)


def run_stage(
    model: nn.Module | None, stage: str, work: Callable[[Any], Result], inputs: Any, obstacle: str | None = None
) -> Result:
    """`work(inputs)`, which may read only the model's part at the path `stage`."""
    if model is None or torch.compiler.is_compiling() or (graphs := graphs_of(model)) is None:
        return work(inputs)
    holder = model.get_submodule(stage.partition(".")[0])
    return graphs.replayers[stage].run(holder, work, inputs, obstacle=obstacle)


def run_network(
    model: Any,
    batch: Batch,
    heads: Callable[[Batch, Maps], Result],
    consumers: Sequence[nn.Module] = (),
    key: Callable[[list[Tensor]], Hashable] | None = None,
) -> Result:
    """`heads(batch, maps)` on the backbone's maps.

    Args:
        consumers: The maps are NCHW if one of these is custom.
        key: From tensors of the maps' shapes, whatever else on the host decides what `heads` does.
    """
    backbone = model.backbone
    graphs = None if torch.compiler.is_compiling() else graphs_of(model)

    def from_maps(batch: Batch, maps: Maps | Tensor) -> Result:
        maps = {"0": maps} if isinstance(maps, Tensor) else maps
        if any(map(holds_custom, consumers)):
            maps = type(maps)((name, level.contiguous()) for name, level in maps.items())
        if graphs:
            graphs.levels[batch.images.shape] = [torch.empty(level.shape, device="meta") for level in maps.values()]
        return heads(batch, maps)

    if graphs is None:
        return from_maps(batch, backbone(batch.images))
    replayer, levels = graphs.replayers["network"], graphs.levels.get(batch.images.shape)
    anchors = getattr(model, "rpn", model).anchor_generator.cells()  # they can change in place
    kind = tuple(anchors), key(levels) if key and levels else None
    if _shares_gradients() and can_bypass(backbone, BackboneWithFPN):
        bodies = run_stage(model, "backbone.body", backbone.body, batch.images)
        return replayer.run(model, lambda pair: from_maps(pair[0], backbone.fpn(pair[1])), (batch, bodies), kind)
    return replayer.run(model, lambda batch: from_maps(batch, backbone(batch.images)), batch, kind)


def _shares_gradients() -> bool:
    return torch.is_grad_enabled() and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
