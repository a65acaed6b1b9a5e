"""Whole detectors for the benchmarks, set up so that every contender does the same work."""

import torch
import torch.nn.functional as F
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import tridet

FAMILIES = {
    "fcos": detection.fcos_resnet50_fpn,
    "faster_rcnn": detection.fasterrcnn_resnet50_fpn,
    "retinanet": detection.retinanet_resnet50_fpn,
    "mask_rcnn": detection.maskrcnn_resnet50_fpn,
    "keypoint_rcnn": detection.keypointrcnn_resnet50_fpn,
    "faster_rcnn_v2": detection.fasterrcnn_resnet50_fpn_v2,
    "faster_rcnn_mobilenet": detection.fasterrcnn_mobilenet_v3_large_fpn,
}
OWN_FAMILIES = ("fcos", "faster_rcnn")  # those that `tridet.models` has too
LOGIT_DEVIATION = 2
SHIFTS = [tenths / 10 for tenths in range(-200, 1)]  # of the class logits


def stock_model(family, **options):
    """As torchvision builds it from pretrained weights: frozen batch norm (except in v2), stem and first stage.

    The weights are random. The norms hold real statistics, so that features neither vanish nor overflow.
    """
    model = FAMILIES[family](weights_backbone=None, **options)
    norms = {name: part for name, part in model.backbone.named_modules() if isinstance(part, torch.nn.BatchNorm2d)}
    with torch.no_grad():
        for name, norm in norms.items():
            norm.momentum = 1
            norm.weight.fill_(0.2 if name.endswith("bn3") else 1)  # training leaves residual branches small too
        model.backbone(torch.rand(2, 3, 96, 96) * 2 - 1)
    for name, norm in norms.items() if "v2" not in family else ():
        frozen = FrozenBatchNorm2d(norm.num_features, norm.eps)
        frozen.load_state_dict(norm.state_dict())
        model.backbone.set_submodule(name, frozen)
    for name, parameter in model.backbone.body.named_parameters():
        parameter.requires_grad_(not name.startswith(("conv1", "bn1", "layer1")))
    return model


@torch.no_grad()
def score_as_if_trained(model, image, candidates):
    """Rescale a stock model's class logits, so that about `candidates` of its scores on `image` pass its threshold.

    An untrained head scores everything alike, so that either nothing reaches NMS or everything does.
    """
    two_stage = hasattr(model, "roi_heads")
    layer = model.roi_heads.box_predictor.cls_score if two_stage else model.head.classification_head.cls_logits
    layer.bias.zero_()
    outputs = []
    with layer.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
        model.eval()([image])
    logits = torch.cat([output.movedim(1, -1).flatten(0, -2) for output in outputs])  # [locations, channels]
    mean = logits.mean(0)
    scale = LOGIT_DEVIATION / (logits - mean).std()
    logits = (logits - mean) * scale
    is_class = torch.ones_like(mean)
    is_class[0] = not two_stage  # or it is the background

    def passes(shift):
        shifted = logits + shift * is_class
        if two_stage:
            return shifted.softmax(1)[:, 1:] > model.roi_heads.score_thresh
        if isinstance(model, detection.FCOS):
            return (shifted.sigmoid() * 0.5).sqrt() > model.score_thresh  # center-ness starts near 0.5
        return shifted.sigmoid() > model.score_thresh

    shift = next((shift for shift in SHIFTS if passes(shift).sum() >= candidates), SHIFTS[-1])
    layer.weight.mul_(scale)
    layer.bias.copy_(shift * is_class - mean * scale)


def on_lists(step, config):
    """Give a function of a `Batch` the interface of torchvision's models, and with it their work.

    It resizes and pads the images and targets. Without targets, it unpads the detections and scales them back.
    """

    def resize(image, scale):
        return F.interpolate(image[None], scale_factor=scale, mode="bilinear", recompute_scale_factor=True)[0]

    def call(images, targets=None):
        sizes = [image.shape[1:] for image in images]
        scales = [min(config.min_size / min(size), config.max_size / max(size)) for size in sizes]
        resized = list(map(resize, images, scales))
        if targets is not None:
            targets = [target | {"boxes": target["boxes"] * scale} for target, scale in zip(targets, scales)]
            return step(tridet.Batch.from_lists(resized, targets))
        detections = step(tridet.Batch.from_lists(resized)).to_list()
        return [per_image | {"boxes": per_image["boxes"] / scale} for per_image, scale in zip(detections, scales)]

    return call
