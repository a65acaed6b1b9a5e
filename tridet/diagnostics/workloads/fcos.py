"""FCOS's assignment and losses."""

from __future__ import annotations

import torch

from tridet import ops
from tridet.core.structures import IGNORED
from tridet.diagnostics.workload import Call, Setting, with_gradients, workload

STRIDES = (8, 16, 32, 64, 128)


@workload(dtypes=(torch.float32,), layouts=(False,))
def fcos_assign(setting: Setting) -> Call:
    targets = setting.targets(80)
    return lambda: ops.fcos_assign(targets, setting.level_shapes(STRIDES), STRIDES, ops.FCOSConfig.paper())


def _loss(setting: Setting, config: ops.FCOSConfig, region: bool = False) -> Call:
    heads = setting.maps(80, STRIDES, mean=-3), setting.maps(4, STRIDES, mean=3, std=0.5), setting.maps(1, STRIDES)
    inputs = [level for head in heads for level in head]
    targets = setting.targets(80)
    if region:
        targets.labels[:, 1] = IGNORED
    return lambda: with_gradients([*ops.fcos_loss(*heads, targets, STRIDES, config, in_strides=True).values()], inputs)


@workload()
def fcos_loss(setting: Setting) -> Call:
    return _loss(setting, ops.FCOSConfig.improved())


@workload(dtypes=(torch.float32,), layouts=(True,))
def fcos_loss_paper(setting: Setting) -> Call:
    return _loss(setting, ops.FCOSConfig.paper(focal_gamma=1.5), region=True)
