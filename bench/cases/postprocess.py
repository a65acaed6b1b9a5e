"""From a head's outputs to detections, masks and keypoints. A few scores in a thousand pass the threshold."""

from functools import partial

import torch
from torchvision.models.detection import roi_heads

from bench.case import HALF, Case
from bench.cases import from_harness
from bench.harness import postprocess
from bench.harness.inputs import COCO
from tridet import ops


def unpadded(stage, s, **options):
    """torchvision's call ends with each image's own detections, so tridet's does too."""
    ours, theirs = stage(s, **options)
    return lambda: ours().to_list(), theirs


def build_masks(contender, s, count):
    masks = list(torch.rand(s.images, count, 1, 28, 28, device=s.device))
    boxes = list(s.random_boxes(s.images, count))
    sizes = [s.image_size] * s.images
    if contender == "tridet":
        return partial(ops.paste_masks, masks, boxes, sizes)
    return lambda: list(map(roi_heads.paste_masks_in_image, masks, boxes, sizes))


def build_keypoints(contender, s, count):
    decode = ops.heatmaps_to_keypoints if contender == "tridet" else roi_heads.heatmaps_to_keypoints
    return partial(decode, torch.randn(count, 17, 56, 56, device=s.device), s.random_boxes(count))


build_fcos = partial(from_harness, partial(unpadded, postprocess.fcos))
build_retinanet = partial(from_harness, partial(unpadded, postprocess.retinanet))
build_faster_rcnn = partial(from_harness, partial(unpadded, postprocess.roi_head, level=-8))
TWO = {"images": 2, "size": COCO, "classes": 80}
SIXTEEN = TWO | {"images": 16}
INSTANCE_PEERS = {"gpu": {"torchvision": 10}, "cpu": {"torchvision": 1}}

CASES = [
    Case("fcos post-processing", build_fcos, TWO | HALF, gpu={"torchvision": 10}, headline=True),
    Case("fcos post-processing", build_fcos, TWO, gpu={"torchvision": 10}, cpu={"torchvision": 2}, cpu_headline=True),
    Case("fcos post-processing", build_fcos, SIXTEEN | HALF, gpu={"torchvision": 10}),
    Case("retinanet post-processing", build_retinanet, TWO, gpu={"torchvision": 10}, cpu={"torchvision": 1}),
    Case("faster_rcnn post-processing", build_faster_rcnn, TWO, gpu={"torchvision": 5}, cpu={"torchvision": 1}),
    Case("faster_rcnn post-processing", build_faster_rcnn, SIXTEEN | HALF, gpu={"torchvision": 5}),
    *(
        Case("paste_masks", build_masks, {"images": 2, "size": COCO, "count": count}, **INSTANCE_PEERS)
        for count in (5, 100)
    ),
    *(
        Case("heatmaps_to_keypoints", build_keypoints, {"size": COCO, "count": count}, **INSTANCE_PEERS)
        for count in (5, 100)
    ),
]
