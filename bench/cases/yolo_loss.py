"""YOLO's losses, forward and backward, from a flat head and Ultralytics' batch; its NMS; and its whole steps.

All but the detection loss need Ultralytics.
"""

import functools

import torch

import tridet
from bench.case import Case
from bench.cases import autocast
from bench.harness import yolo, yolo_steps
from tridet.diagnostics.workloads.yolo import decoded_head
from tridet.patch.ultralytics import nms

MODELS = ("yolo11n", "yolo26n")
PEER = "Ultralytics" if yolo.HAS_ULTRALYTICS else "plain PyTorch"


def build(contender, s, model, classes=80):
    network = yolo.network(model, classes, s.device, real=yolo.HAS_ULTRALYTICS and contender != "compiled")
    criterion = network.criterion
    preds, inputs = yolo.predictions(s, criterion)
    batch = yolo.labelled_batch(s, classes, criterion)
    if contender == "tridet":
        tridet.accelerate(network)
    if contender == "compiled":  # the same maths in plain PyTorch, as one graph
        criterion.padded_loss = torch.compile(criterion.padded_loss, fullgraph=True)
    loss = autocast(s)(lambda: criterion(preds, batch)[0].sum())
    return lambda: torch.autograd.grad(loss(), inputs)


def build_nms(contender, s, validation):
    """About a hundred scores of an image pass prediction's threshold, and enough pass validation's to fill its list."""
    stock = yolo.offline_ultralytics().utils.nms.non_max_suppression
    function = functools.partial(nms.batched, stock) if contender == "tridet" else stock
    outputs = decoded_head(s, 80, extras=0, mean_logit=-8.3)
    threshold = 0.001 if validation else 0.25
    return functools.partial(function, outputs, threshold, 0.7, multi_label=validation)


def step_case(model):
    return Case(
        f"{model} training",
        yolo_steps.training_step,
        {"model": model, "images": 16, "size": (640, 640), "boxes": 12, "dtype": torch.float16},
        gpu={yolo_steps.STOCK: 2.5, yolo_steps.COMPILED: 1.3},
        variants=(yolo_steps.CAPTURED, yolo_steps.ACCELERATED),
        without_target=(yolo_steps.ACCELERATED,),
        stage="capture",
        seconds=120,
    )


def nms_case(validation):
    parameters = {"images": 16, "size": (640, 640), "validation": validation}
    return Case("yolo_nms", build_nms, parameters, gpu={PEER: None}, cpu={PEER: None})


def case(model, boxes, **fields):
    parameters = {"model": model, "images": 16, "size": (640, 640), "boxes": boxes, "dtype": torch.bfloat16}
    return Case("yolo_loss", build, parameters, **fields)


CASES = [
    case("yolo11n", 50, gpu={PEER: 10, "compiled": 2}, seconds=25),
    case("yolo26n", 7, gpu={PEER: 10}),
]
if yolo.HAS_ULTRALYTICS:
    CASES += [case(model, 12, gpu={PEER: None}) for model in ("yolo11n-seg", "yolo11n-pose")]
    CASES += [*map(nms_case, (False, True)), *map(step_case, yolo_steps.MODELS)]
