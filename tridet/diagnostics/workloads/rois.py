"""RoIAlign and RoIPool."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tridet import ops
from tridet.diagnostics.workloads.declaration import Call, Setting, differentiated, workload


def _pooled(setting: Setting, pool: Callable[[Tensor], Tensor], maps: Sequence[Tensor]) -> Call:
    boxes = setting.random_boxes(setting.images, 512 if setting.large else min(setting.boxes, 4))
    return differentiated(setting, lambda: pool(boxes), *maps)


@workload()
def multiscale_roi_align(setting: Setting) -> Call:
    strides = [4, 8, 16, 32] if setting.large else [8, 16, 32, 64]  # leaves the interpreter a few tiles
    maps = setting.maps(256, strides)
    counts = torch.tensor([512, 2], device=setting.device)
    scale = 224 if setting.large else 32
    return _pooled(
        setting,
        lambda boxes: ops.multiscale_roi_align(maps, boxes, 7, strides, counts=counts, canonical_scale=scale),
        maps,
    )


@workload(dtypes=(torch.float32, torch.bfloat16), layouts=(True,))
def roi_align_adaptive(setting: Setting) -> Call:
    maps = setting.maps(64, [8])
    return _pooled(setting, lambda boxes: ops.roi_align(maps[0], list(boxes), 5, 1 / 8, aligned=True), maps)


@workload()
def roi_pool(setting: Setting) -> Call:
    maps = setting.maps(512 if setting.large else 128, [16])
    return _pooled(setting, lambda boxes: ops.roi_pool(maps[0], list(boxes), 7, 1 / 16), maps)
