"""Faster R-CNN's two stages in training, from the heads' outputs to their gradients."""

from functools import partial

from bench.case import Case
from bench.cases import from_harness
from bench.harness import two_stage
from bench.harness.inputs import COCO

STAGES = {
    "RPN matching, sampling, loss and proposals": two_stage.rpn,
    "RoI matching, sampling and loss": two_stage.roi_training,
}
CASES = [
    Case(
        name,
        partial(from_harness, stage),
        {"images": images, "size": COCO, "boxes": boxes},
        gpu={"torchvision": 5},
        cpu={"torchvision": 1} if images == 2 else {},
        cpu_headline=(images, boxes) == (2, 7),
    )
    for name, stage in STAGES.items()
    for images, boxes in ((2, 7), (2, 100), (16, 7))
]
