"""Whole steps of training (forward, backward, SGD) and of inference, from a list of images on the device.

Every contender starts from the same weights, resizes and pads the images, and ends inference with each image's own
detections. "torchvision" is the stock model, under autocast on a GPU. "compiled" adds channels-last, a compiled
backbone and heads, and a fused optimiser. "compiled with graphs" also replays those parts as CUDA graphs: the rest of
torchvision's model reads from the device, and so cannot be captured. "accelerated and compiled" is
`torch.compile` of the whole accelerated model. "accelerated with graphs" is `accelerate(model, capture=True)`, with a
fused optimiser as its compiled peer has. In float16 every contender trains with a gradient scaler.
"""

import copy
import dataclasses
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
MAX_MASKS = 20  # each costs a pass through a mask or keypoint head
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
COMPILED_TRIDET = "accelerated and compiled"
CAPTURED = "accelerated with graphs"
# By family and whether it trains, the speed-ups that `capture=True` aims at: over the stock model and the best peer.
CAPTURE_TARGETS = {
    ("fcos", True): (5, 2.5),
    ("faster_rcnn", True): (5, 2.5),
    ("faster_rcnn_v2", True): (3, 2),
    ("faster_rcnn_mobilenet", True): (3, 2),
    ("fcos", False): (None, None),
    ("faster_rcnn", False): (None, None),
    ("mask_rcnn", False): (4, None),
    ("keypoint_rcnn", False): (4, None),
}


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
def shared_model(family, size, training, device, masks):
    """What each contender copies. It waits on the CPU, where it counts toward nobody's memory."""
    options = {"num_classes": 2 if family == "keypoint_rcnn" else 91, "min_size": size[0], "max_size": size[1]}
    area_ratio = size[0] * size[1] / (COCO[0] * COCO[1])
    if "rcnn" in family and area_ratio < 1:
        options["box_batch_size_per_image"] = max(8, round(512 * area_ratio))
        options["rpn_post_nms_top_n_test"] = max(8, round(1000 * area_ratio))
    if family in ("mask_rcnn", "keypoint_rcnn"):
        options["box_detections_per_img"] = max(2, round(MAX_MASKS * area_ratio))
    candidates = max(2, round(CANDIDATES * area_ratio))
    if masks:  # enough proposals and candidates that this many detections outlast NMS
        options |= {"box_detections_per_img": masks, "rpn_post_nms_top_n_test": max(masks, round(1000 * area_ratio))}
        candidates = 5 * masks
    model = stock_model(family, **options)
    if not training:
        images, _ = inputs(family, setting(device, 1, size))
        score_as_if_trained(model.to(device), images[0], candidates)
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
    scaler = torch.amp.GradScaler(s.device.type, enabled=s.dtype == torch.float16)

    def step(images, targets):
        losses = forward(images, targets)
        scaler.scale(sum(losses.values())).backward()
        scaler.step(optimizer)
        scaler.update()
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
    options = {"precision": PRECISIONS[s.dtype], "capture": capture}
    if model.training:
        return on_lists(TrainStep(model, make_optimizer(model, fused=True), **options), model.config)
    return on_lists(InferenceStep(model, **options), model.config)


def make_step(model, contender, s):
    graphs = contender.endswith("with graphs")
    if contender.startswith("own model"):
        return own_step(model, s, capture=graphs)
    if contender.startswith("compiled"):
        return compiled_step(model, s, graphs)
    if contender == COMPILED_TRIDET:
        return script_step(torch.compile(tridet.accelerate(model)), s, fused=True)
    if contender == CAPTURED:
        return script_step(tridet.accelerate(model, capture=True), s, fused=True)
    return script_step(tridet.accelerate(model) if contender == "accelerated" else model, s)


def image_sizes(largest, count):
    """`count` sizes that need no resizing, from `largest` toward a square, landscape and portrait in turn."""
    short, longest = largest
    long_sides = [longest - (longest - short) * index // count for index in range(count)]
    return [(long, short) if index % 2 else (short, long) for index, long in enumerate(long_sides)]


def build(family, training, contender, s, changing_sizes=None, masks=None):
    """The call is one step or, with `changing_sizes`, a step at each of that many sizes.

    `masks` is the number of detections, each with its mask, that inference gives for an image.
    """
    model = copy.deepcopy(shared_model(family, s.image_size, training, s.device, masks)).to(s.device)
    step = make_step(model, contender, s)

    def step_at(size):
        images, targets = inputs(family, dataclasses.replace(s, image_size=size))
        return functools.partial(step, images, targets if training else None)

    if not changing_sizes:
        return step_at(s.image_size)
    calls = [step_at(size) for size in image_sizes(s.image_size, changing_sizes)]
    return lambda: [call() for call in calls]


def case(family, training, images, size=COCO, dtype=torch.bfloat16, options=None, **fields):
    variants = ("accelerated", "own model") if family in OWN_FAMILIES else ("accelerated",)
    return Case(
        f"{family} {'training' if training else 'inference'}",
        functools.partial(build, family, training),
        {"images": images, "size": size, "dtype": dtype, **(options or {})},
        **{"variants": variants, "stage": "steps"} | fields,
    )


def on_gpu(family):
    graphs = {"variants": ("own model with graphs",), "gpu": {"compiled with graphs": None}, "graphs": True}
    also_compiled = {"variants": ("accelerated", "own model", COMPILED_TRIDET), "without_target": (COMPILED_TRIDET,)}
    settings = {"gpu": {"torchvision": None}, "stage": "settings"}
    return [
        case(family, True, 2, gpu={"torchvision": 2}, memory_target=0.6, headline=True, seconds=60),
        case(family, True, 16, gpu={"torchvision": 2}, memory_target=0.6, seconds=25),
        case(family, False, 2, gpu={"torchvision": 2}, seconds=20),
        case(family, True, 2, gpu={"compiled": 2}, **also_compiled, stage="compiled", seconds=120),
        case(family, True, 16, gpu={"compiled": 1.5}, stage="compiled", seconds=70),
        case(family, False, 2, gpu={"compiled": 2}, stage="compiled", seconds=30),
        case(family, True, 2, **graphs, stage="graphs", seconds=70),
        case(family, False, 2, **graphs, stage="graphs", seconds=30),
        case(family, True, 2, dtype=torch.float32, **settings, seconds=40),
        case(family, True, 2, dtype=torch.float16, **settings, seconds=40),
        case(family, True, 2, options={"changing_sizes": 8}, **settings, seconds=40),
    ]


def captured(family, training, over_stock, over_peer):
    peers = {"torchvision": over_stock} | ({"compiled with graphs": over_peer} if training else {})
    fields = {"variants": (CAPTURED,), "gpu": peers, "stage": "capture", "seconds": 70 if training else 15}
    row = case(family, training, 2, **fields)
    return dataclasses.replace(row, name=f"{row.name} with capture=True")


def on_cpu(family, training, **fields):
    return case(family, training, 1, (256, 320), torch.float32, **{"cpu": {"torchvision": 1}} | fields)


CASES = [
    *(row for family in OWN_FAMILIES for row in on_gpu(family)),
    *(
        case(family, training, 2, gpu={"torchvision": None}, seconds=10)
        for family in FAMILIES
        if family not in OWN_FAMILIES
        for training in (True, False)
    ),
    *(captured(*step, *targets) for step, targets in CAPTURE_TARGETS.items()),
    case("mask_rcnn", True, 2, options={"boxes": 100}, gpu={"torchvision": None}, stage="settings", seconds=10),
    case("mask_rcnn", False, 2, options={"masks": 100}, gpu={"torchvision": None}, stage="settings", seconds=10),
    *(
        on_cpu(family, training, cpu_headline=training and family in OWN_FAMILIES)
        for family in (*OWN_FAMILIES, "retinanet")
        for training in (True, False)
    ),
    on_cpu("fcos", True, options={"changing_sizes": 4}, cpu={"torchvision": None}, stage="settings", seconds=40),
    on_cpu("mask_rcnn", False, options={"masks": 100}, cpu={"torchvision": None}, stage="settings", seconds=40),
]
