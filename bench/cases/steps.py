"""Whole steps of training (forward, backward, SGD) and of inference, from a list of images on the device.

Every contender starts from the same weights, resizes and pads the images, and ends inference with each image's own
detections. "torchvision" is the stock model, under autocast on a GPU. "compiled" adds channels-last, a compiled
backbone and heads, and a fused optimiser. "compiled with graphs" also replays those parts as CUDA graphs: the rest of
torchvision's model reads from the device, and so cannot be captured.
"""

import copy
import functools

import torch

import tridet
from bench.case import Case
from bench.cases import autocast
from bench.detectors import FAMILIES, OWN_FAMILIES, on_lists, score_as_if_trained, stock_model
from bench.harness.inputs import COCO, setting
from tridet.inference import InferenceStep
from tridet.training import TrainStep

CANDIDATES = 500  # scores above the threshold in an image of COCO's size, and in proportion in smaller ones
MASKED_DETECTIONS = 20  # each costs a pass through a mask or keypoint head


def inputs(family, s):
    images = list(torch.rand(s.images, 3, *s.image_size, generator=s.generator).to(s.device))
    targets = s.targets(1).to_list()
    for target in targets:
        boxes = target["boxes"]
        target["labels"] = torch.ones_like(target["labels"])
        if family == "mask_rcnn":
            target["masks"] = torch.ones(len(boxes), *s.image_size, dtype=torch.uint8, device=s.device)
        if family == "keypoint_rcnn":
            centres = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, torch.ones_like(boxes[:, :1])], 1)
            target["keypoints"] = centres[:, None].repeat(1, 17, 1)
    return images, targets


@functools.lru_cache(1)
def shared_model(family, size, training, device):
    """What each contender copies. It waits on the CPU, where it counts toward nobody's memory."""
    options = {"num_classes": 2 if family == "keypoint_rcnn" else 91, "min_size": size[0], "max_size": size[1]}
    share = size[0] * size[1] / (COCO[0] * COCO[1])
    if "rcnn" in family and share < 1:
        options["box_batch_size_per_image"] = max(8, round(512 * share))
        options["rpn_post_nms_top_n_test"] = max(8, round(1000 * share))
    if family in ("mask_rcnn", "keypoint_rcnn"):
        options["box_detections_per_img"] = max(2, round(MASKED_DETECTIONS * share))
    model = stock_model(family, **options)
    if not training:
        images, _ = inputs(family, setting(device, 1, size))
        score_as_if_trained(model.to(device), images[0], candidates=max(2, round(CANDIDATES * share)))
    return model.cpu().train(training)


def make_optimizer(model, fused):
    """At rate 0 all the work is done, and the contenders keep the same weights and so the same proposals."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.SGD(trained, lr=0.0, momentum=0.9, fused=fused, foreach=not fused)


def script_step(model, s, fused=False):
    """What a user's own loop does."""
    forward = autocast(s)(model)
    if not model.training:
        return torch.no_grad()(forward)
    optimizer = make_optimizer(model, fused)

    def step(images, targets):
        losses = forward(images, targets)
        sum(losses.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return losses

    return step


def compiled_step(model, s, graphs):
    model.to(memory_format=torch.channels_last)
    heads = [model.head] if hasattr(model, "head") else [model.rpn.head, model.roi_heads.box_head]
    for part in (model.backbone, *heads):
        part.compile(mode="reduce-overhead" if graphs else None)
    step = script_step(model, s, fused=True)

    def marked_step(*data):
        torch.compiler.cudagraph_mark_step_begin()
        return step(*data)

    return marked_step if graphs else step


def own_step(source, s, capture):
    model = tridet.models.from_torchvision(source).to(s.device, memory_format=torch.channels_last)
    options = {"precision": "fp32" if s.dtype == torch.float32 else "bf16", "capture": capture}
    if model.training:
        return on_lists(TrainStep(model, make_optimizer(model, fused=True), **options), model.config)
    return on_lists(InferenceStep(model, **options), model.config)


def build(family, training, contender, s):
    model = copy.deepcopy(shared_model(family, s.image_size, training, s.device)).to(s.device)
    graphs = contender.endswith("with graphs")
    if contender.startswith("own model"):
        step = own_step(model, s, capture=graphs)
    elif contender.startswith("compiled"):
        step = compiled_step(model, s, graphs)
    else:
        step = script_step(tridet.accelerate(model) if contender == "accelerated" else model, s)
    images, targets = inputs(family, s)
    return functools.partial(step, images, targets if training else None)


def case(family, training, images, size=COCO, dtype=torch.bfloat16, **fields):
    ways = ("accelerated", "own model") if family in OWN_FAMILIES else ("accelerated",)
    return Case(
        f"{family} {'training' if training else 'inference'}",
        functools.partial(build, family, training),
        {"images": images, "size": size, "dtype": dtype},
        **{"ways": ways, "stage": "steps"} | fields,
    )


def on_gpu(family):
    graphs = {"ways": ("own model with graphs",), "gpu": {"compiled with graphs": None}, "graphs": True}
    return [
        case(family, True, 2, gpu={"torchvision": 2}, memory=0.6, headline=True, seconds=60),
        case(family, True, 16, gpu={"torchvision": 2}, memory=0.6, seconds=25),
        case(family, False, 2, gpu={"torchvision": 2}, seconds=20),
        case(family, True, 2, gpu={"compiled": 2}, stage="compiled", seconds=70),
        case(family, True, 16, gpu={"compiled": 1.5}, stage="compiled", seconds=70),
        case(family, False, 2, gpu={"compiled": 2}, stage="compiled", seconds=30),
        case(family, True, 2, **graphs, stage="graphs", seconds=70),
        case(family, False, 2, **graphs, stage="graphs", seconds=30),
    ]


CASES = [
    *(row for family in OWN_FAMILIES for row in on_gpu(family)),
    *(
        case(family, training, 2, gpu={"torchvision": None}, seconds=10)
        for family in FAMILIES
        if family not in OWN_FAMILIES
        for training in (True, False)
    ),
    *(
        case(family, training, 1, (256, 320), torch.float32, cpu={"torchvision": 1})
        for family in (*OWN_FAMILIES, "retinanet")
        for training in (True, False)
    ),
]
