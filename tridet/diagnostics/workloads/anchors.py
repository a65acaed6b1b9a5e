"""Anchors, matching, sampling, and the losses of the detectors that use them."""

from __future__ import annotations

import torch
from torch import Tensor

from tridet import ops
from tridet.core.structures import IGNORED, Proposals
from tridet.detection.roi_head import RoIConfig, sample_proposals
from tridet.diagnostics.workloads.declaration import (
    FLOAT32,
    STRIDES,
    Call,
    Setting,
    differentiated,
    with_gradients,
    workload,
)


def _anchors(setting: Setting) -> Tensor:
    cells = [ops.cell_anchors([4 * stride], (0.5, 1, 2)) for stride in STRIDES]
    return ops.anchor_grid(cells, setting.level_shapes(STRIDES), [(s, s) for s in STRIDES], setting.device)


@workload(dtypes=FLOAT32, layouts=(False,))
def match_and_sample(setting: Setting) -> Call:
    targets = setting.targets(80)
    targets.labels[:, 1] = IGNORED

    def call() -> list[Tensor]:
        anchors = _anchors(setting)
        matches = ops.match_boxes(anchors, targets, 0.7, 0.3, True, image_sizes=setting.image_sizes())
        samples = ops.sample_boxes(anchors, matches, targets, 256, 0.5)
        proposals = Proposals(samples.boxes, samples.boxes[..., 0], samples.counts)
        return [anchors, matches, *samples, *sample_proposals(proposals, targets, RoIConfig(samples=64), first_label=1)]

    return call


@workload(layouts=(False,))
def sampled_losses(setting: Setting) -> Call:
    targets, anchors = setting.targets(80), _anchors(setting)
    samples = ops.sample_boxes(anchors, ops.match_boxes(anchors, targets, 0.5, 0.3, True), targets, 40, 0.5)
    inputs = [setting.randn(samples.matches.numel(), width) for width in (3, 12, 81, 324)]
    return lambda: with_gradients(
        ops.rpn_loss(inputs[0], inputs[1], samples) | ops.roi_loss(inputs[2], inputs[3], samples), inputs
    )


@workload()
def gather_patches(setting: Setting) -> Call:
    maps, per_image = setting.maps(256, STRIDES), 256 if setting.large else 6
    cells = sum(height * width for height, width in setting.level_shapes(STRIDES))
    centres = torch.randint(cells, (setting.images, per_image), generator=setting.generator).to(setting.device)
    return differentiated(setting, lambda: ops.gather_patches(maps, centres, 3), *maps)


def _retinanet(setting: Setting, box_loss: str) -> Call:
    targets, anchors = setting.targets(20), _anchors(setting)
    logits, deltas = setting.maps(3 * 20, STRIDES, mean=-3), setting.maps(3 * 4, STRIDES, std=0.3)
    matches = ops.match_boxes(anchors, targets, 0.5, 0.3, True)
    return lambda: with_gradients(
        ops.retinanet_loss(logits, deltas, anchors, matches, targets, box_loss), logits + deltas
    )


@workload(layouts=(True,))
def retinanet_loss(setting: Setting) -> Call:
    return _retinanet(setting, "l1")


@workload(dtypes=FLOAT32, layouts=(False,))
def retinanet_loss_giou(setting: Setting) -> Call:
    return _retinanet(setting, "giou")
