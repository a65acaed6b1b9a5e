"""FCOS assignment and losses, forward and backward, from the head's maps and a list of targets to the gradients."""

import torch
from torchvision.models.detection import FCOS

import tridet
from bench.case import HALF, Case
from bench.cases import autocast
from bench.harness.inputs import COCO, FCOS_STRIDES, backward, flattened, image_list, weightless
from tridet import ops


def build(contender, s, classes):
    logits = s.maps(classes, FCOS_STRIDES, mean=-4)
    distances = s.maps(4, FCOS_STRIDES, mean=3, std=0.5)
    centerness = s.maps(1, FCOS_STRIDES)
    inputs = [*logits, *distances, *centerness]
    targets = s.targets(classes).to_list()
    config = ops.FCOSConfig.torchvision()

    def fused(targets):
        return ops.fcos_loss(logits, distances, centerness, targets, FCOS_STRIDES, config, in_strides=True)

    if contender == "tridet":
        return lambda: backward(fused(targets), inputs)
    if contender == "compiled":  # the same maths in plain PyTorch
        compiled = tridet.backend("reference")(torch.compile(fused, fullgraph=True))
        return lambda: backward(compiled(tridet.Targets.from_list(targets)), inputs)

    model = weightless(FCOS, num_classes=classes)
    batch = image_list(s)
    heads = {"cls_logits": logits, "bbox_regression": distances, "bbox_ctrness": centerness}
    cells = [level[0, 0].numel() for level in logits]

    @autocast(s)
    def stock():
        outputs = {name: flattened(head, head[0].shape[1]) for name, head in heads.items()}
        return model.compute_loss(targets, outputs, model.anchor_generator(batch, logits), cells)

    return lambda: backward(stock(), inputs)


def case(images, boxes, layout=None, **fields):
    parameters = {"images": images, "size": COCO, "classes": 80, "boxes": boxes, **(layout or {})}
    cells = sum(-(-COCO[0] // stride) * -(-COCO[1] // stride) for stride in FCOS_STRIDES)
    width = parameters.get("dtype", torch.float32).itemsize
    return Case("fcos_loss", build, parameters, min_bytes=images * cells * (3 * 80 + 5) * width, **fields)


CASES = [
    case(2, 7, HALF, gpu={"torchvision": 20, "compiled": 2}, headline=True, seconds=25),
    case(16, 7, HALF, gpu={"torchvision": 20, "compiled": 2}, seconds=25),
    case(2, 7, gpu={"torchvision": 20}, cpu={"torchvision": 2}, cpu_headline=True),
    case(2, 100, {"channels_last": True}, gpu={"torchvision": 20}, cpu={"torchvision": 2}),
]
