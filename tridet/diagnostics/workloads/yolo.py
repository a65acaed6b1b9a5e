"""What YOLO's models need beside the dense loss: the losses of masks and keypoints, and NMS on a decoded head."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet import ops
from tridet.core.levels import Level, count_locations
from tridet.diagnostics.workloads.declaration import Call, Setting, with_gradients, workload
from tridet.ops.dense.group_rows import Rows
from tridet.ops.detections.flat_nms import flat_nms
from tridet.ops.instances.keypoint_loss import keypoint_loss
from tridet.ops.instances.mask_loss import mask_loss

STRIDES = (8, 16, 32)
POSITIVES = 10  # for each box


def levels_of(setting: Setting) -> tuple[Level, ...]:
    return ops.DenseConfig(ops.TaskAligned()).levels(setting.level_shapes(STRIDES), STRIDES)


def random_assignment(setting: Setting) -> tuple[Tensor, Rows]:
    """[B, L] box indices, and the boxes."""
    length = count_locations(levels_of(setting))
    order = torch.rand(setting.images, length, generator=setting.generator).argsort(1)
    box_index = torch.where(order < POSITIVES * setting.boxes, order % setting.boxes, -1).to(setting.device)
    boxes = setting.random_boxes(setting.images * setting.boxes)
    starts = torch.arange(setting.images, device=setting.device) * setting.boxes
    return box_index, Rows(boxes, starts.new_zeros(len(boxes)), starts, starts + setting.boxes)


def decoded_head(setting: Setting, classes: int, extras: int, mean_logit: float = -5.0) -> Tensor:
    """[B, 4 + classes + extras, L]."""
    length = count_locations(levels_of(setting))
    near, far = setting.random_boxes(setting.images, length).mT.chunk(2, 1)
    scores = setting.randn(setting.images, classes, length, mean=mean_logit, std=2).sigmoid()
    channels = [(near + far) / 2, far - near, scores, setting.randn(setting.images, extras, length)]
    return torch.cat(channels, 1).detach().to(setting.dtype)


@workload()
def prototype_mask_loss(setting: Setting) -> Call:
    box_index, rows = random_assignment(setting)
    coefficients = setting.randn(setting.images, 32, box_index.shape[1], std=0.3)
    (prototypes,) = setting.maps(32, [4])
    shape = (setting.images, *prototypes.shape[2:])
    masks = torch.randint(setting.boxes + 1, shape, generator=setting.generator).float().to(setting.device)

    def call() -> list[Tensor]:
        loss = mask_loss(coefficients, prototypes, masks, box_index, rows, setting.image_size, indexed=True)
        return with_gradients({"mask": loss}, [coefficients, prototypes])

    return call


@workload(layouts=(False,))
def pose_loss(setting: Setting) -> Call:
    box_index, rows = random_assignment(setting)
    predicted = setting.randn(setting.images, 17 * 3, box_index.shape[1])
    keypoints = torch.rand(len(rows.boxes), 17, 3, generator=setting.generator).to(setting.device)
    keypoints[..., 2] = keypoints[..., 2] > 0.3
    sigmas = torch.linspace(2, 4, 17, device=setting.device)  # wide, since the positives lie anywhere

    def call() -> list[Tensor]:
        losses = keypoint_loss(predicted, keypoints, sigmas, box_index, rows, levels_of(setting), setting.image_size)
        return with_gradients(dict(zip(("position", "visibility"), losses)), [predicted])

    return call


@workload(layouts=(False,))
def decoded_nms(setting: Setting) -> Call:
    classes, candidates, limit = (80, 30_000, 300) if setting.large else (20, 60, 20)
    outputs = decoded_head(setting, classes, extras=3)
    return lambda: flat_nms(
        outputs, classes, 0.2, 0.7, limit, max_candidates=candidates, class_offset=4096, multi_label=True
    )
