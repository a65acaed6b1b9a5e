"""Pasting masks and decoding keypoints."""

from __future__ import annotations

from tridet.diagnostics.workloads.declaration import Call, Setting, workload
from tridet.ops.instances.keypoints import heatmaps_to_keypoints
from tridet.ops.instances.paste_masks import paste_masks


@workload(layouts=(False,))
def paste_batch_of_masks(setting: Setting) -> Call:
    masks = [setting.randn(setting.boxes, 1, 28, 28).detach().sigmoid() for _ in range(setting.images)]
    boxes = list(setting.random_boxes(setting.images, setting.boxes))
    return lambda: paste_masks(masks, boxes, [setting.image_size] * setting.images)


@workload(layouts=(False,))
def decode_keypoints(setting: Setting) -> Call:
    count = setting.boxes if setting.large else 2
    heatmaps = setting.randn(count, 17 if setting.large else 2, 56, 56)
    boxes = setting.random_boxes(count) / 2
    return lambda: heatmaps_to_keypoints(heatmaps, boxes)
