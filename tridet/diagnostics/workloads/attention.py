"""Deformable attention."""

from __future__ import annotations

import torch

from tridet.diagnostics.workloads.declaration import Call, Setting, differentiated, workload
from tridet.ops.attention.deformable_attention import deformable_attention as attend


@workload(layouts=(False,))
def deformable_attention(setting: Setting) -> Call:
    """RT-DETR's decoder. Under autocast only the values are in half precision."""
    heads, queries, points = (8, 500, (4, 4, 4)) if setting.large else (1, setting.boxes, (1, 2, 1))
    shapes = setting.level_shapes((8, 16, 32))
    value = setting.randn(setting.images, sum(height * width for height, width in shapes), heads, 32)
    samples = (setting.images, queries, heads, sum(points))
    locations = (1.2 * torch.rand(*samples, 2, generator=setting.generator) - 0.1).to(setting.device)
    weights = torch.randn(samples, generator=setting.generator).softmax(-1).to(setting.device)
    inputs = value, locations.requires_grad_(), weights.requires_grad_()
    return differentiated(setting, lambda: attend(value, shapes, locations, weights, points), *inputs)
