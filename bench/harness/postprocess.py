"""From a head's outputs to detections. Each stage returns tridet's call and torchvision's, on the same input."""

from functools import partial

import torch
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet

from bench.harness.inputs import FCOS_STRIDES, flattened, image_list, proposals_near, weightless
from tridet.core.structures import Proposals
from tridet.detection import stock
from tridet.detection.dense import fcos_detections, retinanet_detections
from tridet.detection.roi_head import box_detections


def _dense(model, s, heads, widths):
    names = ("cls_logits", "bbox_regression", "bbox_ctrness")
    counts = [level[0].numel() // 4 for level in heads[1]]

    def call():
        outputs = {name: flattened(head, width).split(counts, 1) for name, head, width in zip(names, heads, widths)}
        anchors = [per_image.split(counts) for per_image in model.anchor_generator(image_list(s), heads[0])]
        return model.postprocess_detections(outputs, anchors, [s.image_size] * s.images)

    return call


def _maps(s, channels, mean=0.0, std=1.0):
    return [level.detach() for level in s.maps(channels, FCOS_STRIDES, mean, std)]


def fcos(s, classes, candidates=1000, level=-5.5):
    """`level` is the mean logit, which decides how many pass the threshold."""
    model, sizes = weightless(FCOS, num_classes=classes, topk_candidates=candidates), s.image_sizes()
    heads, config = (_maps(s, classes, level), _maps(s, 4, 3, 0.5), _maps(s, 1)), stock.fcos_config(model, FCOS_STRIDES)
    ours = partial(fcos_detections, *heads, sizes, FCOS_STRIDES, config, padded_size=s.image_size, in_strides=True)
    return ours, _dense(model, s, heads, (classes, 4, 1))


def retinanet(s, classes, candidates=1000, level=-6.5):
    model = weightless(RetinaNet, num_classes=classes, topk_candidates=candidates)
    heads = _maps(s, 9 * classes, level), _maps(s, 9 * 4, 0, 0.2)
    anchors = model.anchor_generator(image_list(s), [level.float() for level in heads[1]])[0]
    ours = partial(
        retinanet_detections,
        *(*heads, anchors, s.image_sizes()),
        score_threshold=model.score_thresh,
        candidates_per_level=candidates,
        nms_threshold=model.nms_thresh,
        max_detections=model.detections_per_img,
        weights=model.box_coder.weights,
    )
    return ours, _dense(model, s, heads, (classes, 4))


def roi_head(s, classes, candidates=1000, level=-6.0):
    heads, rows = weightless(FasterRCNN, num_classes=classes + 1).roi_heads, s.images * candidates
    logits, deltas = s.randn(rows, classes + 1, mean=level, std=2).detach(), s.randn(rows, 4 * classes + 4).detach()
    logits[:, 0] = 0
    boxes, counts = proposals_near(s, s.targets(classes), candidates), torch.full((s.images,), candidates).to(s.device)

    def theirs():
        columns = heads.postprocess_detections(logits, deltas, list(boxes), [s.image_size] * s.images)
        return [dict(zip(("boxes", "scores", "labels"), per_image)) for per_image in zip(*columns)]

    padded = Proposals(boxes, boxes.new_ones(boxes.shape[:2]), counts)
    return partial(box_detections, logits, deltas, padded, s.image_sizes(), stock.roi_config(heads), 1), theirs
