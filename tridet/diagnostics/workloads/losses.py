"""Pairwise IoU, and the drop-in losses."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tridet import ops
from tridet.diagnostics.workloads.declaration import FLOAT32, Call, Setting, differentiated, workload
from tridet.runtime.backend import backend_for

NO_LAYOUT = (False,)
_differentiated = functools.partial(differentiated, mean=64, std=16)  # large, as from a loss scaler


def _locations(setting: Setting) -> int:
    ((height, width),) = setting.level_shapes([8])
    return height * width


def _boxes(setting: Setting, count: int) -> Tensor:
    return setting.random_boxes(setting.images, count).to(setting.dtype).requires_grad_()


def _box_loss(loss: Callable[..., Tensor], first: Tensor, second: Tensor, reduction: str = "none") -> Tensor:
    """The reference runs in float64: in float32 its gradient's terms cancel, and leave more error than the kernel's."""
    if backend_for(first) == "reference":
        return loss(first.double(), second.double(), reduction).float()
    return loss(first, second, reduction)


@workload(layouts=NO_LAYOUT)
def box_iou(setting: Setting) -> Call:
    first, second = _boxes(setting, _locations(setting)), _boxes(setting, setting.boxes).detach()
    return _differentiated(setting, lambda: ops.box_iou(first, second), first)


@workload(dtypes=FLOAT32, layouts=NO_LAYOUT)
def generalized_box_iou(setting: Setting) -> Call:
    first, second = _boxes(setting, _locations(setting)).detach(), _boxes(setting, setting.boxes)
    return _differentiated(setting, lambda: ops.generalized_box_iou(first, second), second)


@workload(layouts=NO_LAYOUT)
def generalized_box_iou_loss(setting: Setting) -> Call:
    first, second = _boxes(setting, _locations(setting)), _boxes(setting, _locations(setting)).detach()
    return _differentiated(setting, lambda: _box_loss(ops.generalized_box_iou_loss, first, second, "sum"), first)


@workload(dtypes=FLOAT32, layouts=NO_LAYOUT)
def complete_box_iou_loss(setting: Setting) -> Call:
    first, second = _boxes(setting, _locations(setting)), _boxes(setting, _locations(setting))
    return _differentiated(setting, lambda: _box_loss(ops.complete_box_iou_loss, first, second), first, second)


@workload(layouts=NO_LAYOUT)
def focal_loss_of_labels(setting: Setting) -> Call:
    logits = setting.randn(setting.images, _locations(setting), 80, mean=-3)
    labels = torch.randint(-1, 80, logits.shape[:2], generator=setting.generator).to(setting.device)
    return _differentiated(setting, lambda: ops.sigmoid_focal_loss(logits, labels, reduction="sum"), logits)


@workload(dtypes=FLOAT32, layouts=NO_LAYOUT)
def focal_loss_of_soft_targets(setting: Setting) -> Call:
    shape = (setting.images, _locations(setting), 91)
    logits, targets = setting.randn(*shape), setting.randn(*shape).detach().sigmoid().requires_grad_()
    return _differentiated(setting, lambda: ops.sigmoid_focal_loss(logits, targets, gamma=1.5), logits, targets)
