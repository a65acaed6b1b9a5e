"""NMS, and the steps from each kind of head to its detections."""

from __future__ import annotations

import torch

from tridet import ops
from tridet.core.structures import Proposals
from tridet.detection.dense import fcos_detections
from tridet.detection.roi_head import RoIConfig, box_detections
from tridet.detection.rpn import RPNConfig, rpn_proposals
from tridet.diagnostics.workloads.declaration import FLOAT32, STRIDES, Call, Setting, workload


def _logits(setting: Setting, *shape: int) -> torch.Tensor:
    """Multiples of 1/8. Two scores are then equal or far apart, and rounding cannot reorder them."""
    return setting.randn(*shape, mean=-3, std=1.5).detach().mul(8).round().div(8)


@workload(dtypes=FLOAT32, layouts=(False,))
def nms(setting: Setting) -> Call:
    count = 20_000 if setting.large else 300
    boxes = setting.random_boxes(count).round()
    scores = setting.randn(count).detach()
    groups = torch.randint(3, (count,), generator=setting.generator).to(setting.device)
    counts = torch.tensor([40, 25], device=setting.device)
    return lambda: [
        ops.batched_nms(boxes, scores, groups, 0.2),
        *ops.padded_nms(boxes[:100].view(2, 50, 4), scores[:100].view(2, 50), 0.5, 30, counts=counts),
    ]


@workload()
def fcos_postprocessing(setting: Setting) -> Call:
    logits = [_logits(setting, setting.images, 80, *shape) for shape in setting.level_shapes(STRIDES)]
    distances = [level.detach().mul(4).round().div(4) for level in setting.maps(4, STRIDES, mean=3, std=0.5)]
    heads = logits, distances, [torch.zeros_like(level[:, :1]) for level in logits]
    config = ops.FCOSConfig() if setting.large else ops.FCOSConfig(candidates_per_level=12, max_detections=20)
    return lambda: fcos_detections(*heads, setting.image_sizes(), STRIDES, config, in_strides=True)


@workload(layouts=(True,))
def rpn_postprocessing(setting: Setting) -> Call:
    shapes = setting.level_shapes(STRIDES)
    limit = 2000 if setting.large else 130  # enough for the kernels that find conflicts ahead
    config = RPNConfig(train_pre_nms=limit, train_post_nms=limit)
    anchors = ops.anchor_grid(config.cell_anchors(STRIDES), shapes, [(s, s) for s in STRIDES], setting.device)
    heads = [_logits(setting, setting.images, 3, *shape) for shape in shapes], setting.maps(12, STRIDES, std=0.2)
    return lambda: rpn_proposals(*heads, anchors, setting.image_sizes(), config, training=True)


@workload(layouts=(False,))
def roi_postprocessing(setting: Setting) -> Call:
    rows = 1000 if setting.large else 3 * setting.boxes
    boxes = setting.random_boxes(setting.images, rows)
    counts = torch.tensor([rows, 5], device=setting.device)
    logits = setting.randn(setting.images * rows, 81, std=3)
    deltas = setting.randn(setting.images * rows, 324)
    proposals = Proposals(boxes, boxes[..., 0], counts)
    return lambda: box_detections(logits, deltas, proposals, setting.image_sizes(), RoIConfig(max_detections=20))
