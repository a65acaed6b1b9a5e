"""The assigners and losses of FCOS and its descendants. The workloads cover every rule and every loss."""

from __future__ import annotations

from typing import Any

import torch

from tridet import ops
from tridet.core.structures import IGNORED, FlatTargets
from tridet.diagnostics.workloads.declaration import FLOAT32, STRIDES, Call, Setting, with_gradients, workload
from tridet.ops.dense.group_rows import group_rows

YOLO_STRIDES = (8, 16, 32)
CLASSES = 80


@workload(dtypes=FLOAT32, layouts=(False,))
def fcos_assign(setting: Setting) -> Call:
    targets = setting.targets(80)
    return lambda: ops.fcos_assign(targets, setting.level_shapes(STRIDES), STRIDES, ops.FCOSConfig.paper())


def _fcos_loss(setting: Setting, config: ops.FCOSConfig, region: bool = False) -> Call:
    heads = setting.maps(80, STRIDES, mean=-3), setting.maps(4, STRIDES, mean=3, std=0.5), setting.maps(1, STRIDES)
    inputs = [level for head in heads for level in head]
    targets = setting.targets(80)
    if region:
        targets.labels[:, 1] = IGNORED
    return lambda: with_gradients(ops.fcos_loss(*heads, targets, STRIDES, config, in_strides=True), inputs)


@workload()
def fcos_loss(setting: Setting) -> Call:
    return _fcos_loss(setting, ops.FCOSConfig.improved())


@workload(dtypes=FLOAT32, layouts=(True,))
def fcos_loss_paper(setting: Setting) -> Call:
    return _fcos_loss(setting, ops.FCOSConfig.paper(focal_gamma=1.5), region=True)


@workload(layouts=(False,))
def dense_loss_yolo(setting: Setting) -> Call:
    """Flat heads and flat targets."""
    shapes = setting.level_shapes(YOLO_STRIDES)
    length = sum(height * width for height, width in shapes)
    heads = [setting.randn(setting.images, CLASSES, length, mean=-3), setting.randn(setting.images, 64, length)]
    boxes, labels, _ = setting.targets(CLASSES)
    image_index = torch.arange(setting.images, device=setting.device).repeat_interleave(setting.boxes)
    targets = FlatTargets(boxes.flatten(0, 1), labels.flatten(), image_index)
    config = ops.DenseConfig.yolo()
    return lambda: with_gradients(
        ops.dense_loss(heads[0], heads[1], targets, YOLO_STRIDES, config, level_shapes=shapes), heads
    )


def _loss(setting: Setting, config: ops.DenseConfig, bins: int = 1, **options: Any) -> Call:
    logits = setting.maps(CLASSES, YOLO_STRIDES, mean=-3)
    distances = setting.maps(4 * bins, YOLO_STRIDES, mean=3)
    targets = setting.targets(CLASSES)
    targets.labels[:, 1] = IGNORED
    inputs = logits + distances
    return lambda: with_gradients(ops.dense_loss(logits, distances, targets, YOLO_STRIDES, config, **options), inputs)


@workload(dtypes=(torch.float16,), layouts=(True,))
def dense_loss_gfl(setting: Setting) -> Call:
    return _loss(setting, ops.DenseConfig.gfl(), bins=17)


@workload(dtypes=FLOAT32, layouts=(True,))
def dense_loss_tood(setting: Setting) -> Call:
    config = ops.DenseConfig.tood(class_loss="varifocal", l1_loss=True)
    return _loss(setting, config, class_weights=torch.linspace(0.5, 2, CLASSES, device=setting.device))


@workload(dtypes=FLOAT32, layouts=(False,))
def dense_loss_rtmdet(setting: Setting) -> Call:
    return _loss(setting, ops.DenseConfig.rtmdet())


@workload(dtypes=(torch.float16,), layouts=(True,))
def dense_assign_simota(setting: Setting) -> Call:
    logits = setting.maps(CLASSES, YOLO_STRIDES, mean=-3)
    distances = setting.maps(4, YOLO_STRIDES, mean=3)
    objectness = setting.maps(1, YOLO_STRIDES)
    targets = setting.targets(CLASSES)
    config = ops.DenseConfig.simota()
    return lambda: ops.dense_assign(logits, distances, targets, YOLO_STRIDES, config, objectness=objectness)


@workload(dtypes=(torch.float16,), layouts=(True,))
def expected_distances(setting: Setting) -> Call:
    distances = setting.maps(64, YOLO_STRIDES)
    return lambda: ops.expected_distances(distances)


@workload(dtypes=FLOAT32, layouts=(False,))
def grouped_rows(setting: Setting) -> Call:
    """More rows than one step takes; as `FlatTargets` has them, and as fractions with all their numbers in floats."""
    boxes = setting.random_boxes(1500)
    labels, image_index = (torch.randint(3, (1500,), generator=setting.generator).to(setting.device) for _ in range(2))
    like = boxes[:3]
    return lambda: [
        *group_rows(boxes, labels, image_index, like),
        *group_rows(boxes / 100, labels.float(), image_index.float(), like, fractions_of=(96, 64)),
    ]
