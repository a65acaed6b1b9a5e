"""Faster R-CNN learns a few small images by heart. The demo's test covers FCOS."""

import pytest

import tridet
from tridet.data import load_dataset, make_shapes
from tridet.training import evaluate_model

FEW = {"train_post_nms": 32, "test_post_nms": 32}
RUNS = {
    "vgg16": {
        "model": "faster_rcnn_vgg16",
        "model_options": {
            "frozen_stages": 4,
            "rpn": {**FEW, "anchor_sizes": [[16, 24, 32]]},
            "roi": {"width": 64, "dropout": 0},
        },
        "steps": 60,
        "lr": 3e-4,
    },
    "alternating": {"model": "faster_rcnn_tiny", "recipe": "alternating", "steps": 40, "lr": 1e-3},
}


@pytest.mark.parametrize("name", RUNS)
def test_it_learns(name, tmp_path):
    pytest.importorskip("pycocotools")
    data = make_shapes(tmp_path / "shapes", train=2, val=1, size=(64, 64))
    common = {"backbone": "random", "min_size": 64, "max_size": 64, "batch_size": 2, "flip": False, "eval_every": 0}
    model = tridet.train(data=data, out=tmp_path / "run", workers=0, **common, **RUNS[name]).model
    evaluation = evaluate_model(model, load_dataset(data).split("train"))
    assert evaluation.proposal_recall["recall50@100"] == 1
    assert evaluation.scores.figures["AP50"] > 0.8
