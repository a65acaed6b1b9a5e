"""Hungarian matching, and the losses of DETR's descendants."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet import ops
from tridet.core.structures import Targets
from tridet.diagnostics.workloads.declaration import FLOAT32, Call, Setting, differentiated, workload
from tridet.ops.sets.set_loss import set_loss_table

NO_LAYOUT = (False,)
CLASSES = 80


def _queries(setting: Setting) -> int:
    return 300 if setting.large else 12


def _boxes(setting: Setting, *shape: int) -> Tensor:
    """Centres and sizes. A sigmoid gives them, which autocast leaves in float32."""
    return (0.1 + 0.6 * torch.rand((*shape, 4), generator=setting.generator)).to(setting.device).requires_grad_()


def _targets(setting: Setting) -> Targets:
    return setting.targets(CLASSES - 1)._replace(boxes=_boxes(setting, setting.images, setting.boxes).detach())


def _logits(setting: Setting, *shape: int, width: int = CLASSES) -> Tensor:
    return setting.randn(*shape, width, mean=-2, std=2)


@workload(layouts=NO_LAYOUT)
def linear_assignment(setting: Setting) -> Call:
    cost = setting.randn(setting.images, _queries(setting), setting.boxes).detach()
    counts = setting.targets(1).counts

    def total_costs() -> list[Tensor]:  # pairs that tie may differ
        box_index = ops.linear_assignment(cost, counts)
        chosen = cost.float().gather(2, box_index.clamp(0, setting.boxes - 1)[..., None])[..., 0]
        return [(chosen * (box_index >= 0)).sum(1), (box_index >= 0).sum(1)]

    return total_costs


@workload(dtypes=FLOAT32, layouts=NO_LAYOUT)
def detr_assign(setting: Setting) -> Call:
    shape = (1, setting.images, _queries(setting))
    logits, boxes, targets = _logits(setting, *shape), _boxes(setting, *shape), setting.targets(CLASSES - 1)
    return lambda: ops.set_assign(logits, boxes, targets, ops.SetConfig.detr(), image_sizes=setting.image_sizes())


@workload(layouts=NO_LAYOUT)
def d_fine_loss(setting: Setting) -> Call:
    layers, groups, width = (6, max(1, 100 // setting.boxes), 4 * 33) if setting.large else (1, 1, 4 * 7)
    decoder = (layers, setting.images, 2 * groups * setting.boxes + _queries(setting))
    encoder = (setting.images, _queries(setting))
    logits = [_logits(setting, *decoder), _logits(setting, *encoder)]
    boxes = [_boxes(setting, *decoder), _boxes(setting, *encoder)]
    teacher = _logits(setting, *decoder[1:], width=width)
    bins = ops.SetBins(_logits(setting, *decoder, width=width), _boxes(setting, *decoder[1:]), teacher, logits[0][-1])
    targets, config = _targets(setting), ops.SetConfig.d_fine()

    def losses() -> Tensor:
        return set_loss_table(logits, boxes, targets, config, denoising=(groups, setting.boxes), bins=bins).values

    return differentiated(setting, losses, *logits, *boxes, bins.logits, mean=64, std=16)
