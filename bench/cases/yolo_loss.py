"""YOLO's assignment and losses, forward and backward, from a flat head and Ultralytics' batch to the gradients."""

import torch

import tridet
from bench.case import Case
from bench.cases import autocast
from bench.harness import yolo

MODELS = ("yolo11n", "yolo26n")
PEER = "Ultralytics" if yolo.HAS_ULTRALYTICS else "plain PyTorch"


def build(contender, s, model, classes=80):
    network = yolo.network(model, classes, s.device, real=yolo.HAS_ULTRALYTICS and contender != "compiled")
    criterion = network.criterion
    preds, inputs = yolo.predictions(s, criterion)
    batch = yolo.labelled_batch(s, classes)
    if contender == "tridet":
        tridet.accelerate(network)
    if contender == "compiled":  # the same maths in plain PyTorch, as one graph
        criterion.padded_loss = torch.compile(criterion.padded_loss, fullgraph=True)
    loss = autocast(s)(lambda: criterion(preds, batch)[0].sum())
    return lambda: torch.autograd.grad(loss(), inputs)


def case(model, boxes, **fields):
    parameters = {"model": model, "images": 16, "size": (640, 640), "boxes": boxes, "dtype": torch.bfloat16}
    return Case("yolo_loss", build, parameters, **fields)


CASES = [
    case("yolo11n", 50, gpu={PEER: 10, "compiled": 2}, seconds=25),
    case("yolo26n", 7, gpu={PEER: 10}),
]
