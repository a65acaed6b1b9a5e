"""From a head's outputs to detections. As in a trained model, a few scores in a thousand pass the threshold."""

from functools import partial

from bench.case import HALF, Case
from bench.cases import from_harness
from bench.harness import postprocess
from bench.harness.inputs import COCO


def unpadded(stage, s, **options):
    """torchvision's call ends with each image's own detections, so tridet's does too."""
    ours, theirs = stage(s, **options)
    return lambda: ours().to_list(), theirs


build_fcos = partial(from_harness, partial(unpadded, postprocess.fcos))
build_retinanet = partial(from_harness, partial(unpadded, postprocess.retinanet))
build_faster_rcnn = partial(from_harness, partial(unpadded, postprocess.roi_head, level=-8))
TWO = {"images": 2, "size": COCO, "classes": 80}
SIXTEEN = TWO | {"images": 16}

CASES = [
    Case("fcos post-processing", build_fcos, TWO | HALF, gpu={"torchvision": 10}, headline=True),
    Case("fcos post-processing", build_fcos, TWO, gpu={"torchvision": 10}, cpu={"torchvision": 2}, cpu_headline=True),
    Case("fcos post-processing", build_fcos, SIXTEEN | HALF, gpu={"torchvision": 10}),
    Case("retinanet post-processing", build_retinanet, TWO, gpu={"torchvision": 10}, cpu={"torchvision": 1}),
    Case("faster_rcnn post-processing", build_faster_rcnn, TWO, gpu={"torchvision": 5}, cpu={"torchvision": 1}),
    Case("faster_rcnn post-processing", build_faster_rcnn, SIXTEEN | HALF, gpu={"torchvision": 5}),
]
