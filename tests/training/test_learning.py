"""Every kind of detector learns a few small images by heart. This needs neither pycocotools nor pydantic."""

import pytest
import torch
from torchvision.ops import box_iou

import tridet
from tests.support import toy
from tridet.data import load_dataset, make_shapes
from tridet.inference.step import Adjustments
from tridet.training import train

FEW = {"train_post_nms": 32, "test_post_nms": 32}
VGG16 = {"frozen_stages": 4, "rpn": {**FEW, "anchor_sizes": [[16, 24, 32]]}}
VGG16["roi"] = {"width": 256, "output_size": 3, "dropout": 0}
QUICK = {
    "toy fcos": toy.settings() | {"steps": 60, "lr": 3e-3},
    "toy faster_rcnn": toy.settings("faster_rcnn_tiny") | {"steps": 100, "lr": 5e-3},
}
SLOW = {
    "fcos": {"model": "fcos_tiny", "steps": 60, "lr": 1e-3},
    "fcos paper": toy.settings() | {"preset": "paper", "steps": 150, "lr": 3e-3},
    "faster_rcnn": {"model": "faster_rcnn_tiny", "model_options": {"rpn": FEW}, "steps": 120, "lr": 1e-3},
    "vgg16": {"model": "faster_rcnn_vgg16", "model_options": VGG16, "steps": 100, "lr": 3e-4},
    "alternating": toy.settings("faster_rcnn_tiny") | {"recipe": "alternating", "steps": 200, "lr": 5e-3},
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_it_learns(name, settings, tmp_path):
    data = make_shapes(tmp_path / "shapes", train=2, val=1, size=(64, 64))
    settings |= {"flip": False, "scale_jitter": 0.0, "color_jitter": 0.0}
    settings |= {"data": str(data), "min_size": 64, "model_options": {}} | (QUICK | SLOW)[name]
    model = Adjustments(nms_threshold=0.3).applied_to(train(**settings).model)  # the shapes never overlap
    split = load_dataset(data).split("train")
    precisions = []
    for index in range(len(split)):
        boxes, labels = map(torch.from_numpy, split.objects(index))
        [found] = tridet.detect(model, split.file(index))
        right = (box_iou(boxes, found["boxes"]) > 0.5) & (labels[:, None] == found["labels"])
        assert right.any(dim=1).all()
        ranks = sorted(right.int().argmax(dim=1).tolist())  # of each object's best detection
        precisions += [(hits + 1) / (rank + 1) for hits, rank in enumerate(ranks)]
    average_precision = sum(precisions) / len(precisions)
    # VGG16's map has 4 by 4 cells here, and RoIPool cannot tell apart boxes that cover the same ones.
    assert average_precision > 0.8 if name == "vgg16" else average_precision == 1
