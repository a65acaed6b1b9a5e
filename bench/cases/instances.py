"""Pasting masks and decoding keypoints, for a batch's detections."""

from functools import partial

import torch
from torchvision.models.detection import roi_heads

from bench.case import Case
from bench.harness.inputs import COCO
from tridet.ops.instances.keypoints import heatmaps_to_keypoints
from tridet.ops.instances.paste_masks import paste_masks

PEERS = {"gpu": {"torchvision": 10}, "cpu": {"torchvision": 1}}


def build_masks(contender, s, count):
    masks = list(torch.rand(s.images, count, 1, 28, 28, device=s.device))
    boxes = list(s.random_boxes(s.images, count))
    sizes = [s.image_size] * s.images
    if contender == "tridet":
        return partial(paste_masks, masks, boxes, sizes)
    return lambda: list(map(roi_heads.paste_masks_in_image, masks, boxes, sizes))


def build_keypoints(contender, s, count):
    decode = heatmaps_to_keypoints if contender == "tridet" else roi_heads.heatmaps_to_keypoints
    return partial(decode, torch.randn(count, 17, 56, 56, device=s.device), s.random_boxes(count))


CASES = [
    *(Case("paste_masks", build_masks, {"images": 2, "size": COCO, "count": count}, **PEERS) for count in (5, 100)),
    *(Case("heatmaps_to_keypoints", build_keypoints, {"size": COCO, "count": count}, **PEERS) for count in (5, 100)),
]
