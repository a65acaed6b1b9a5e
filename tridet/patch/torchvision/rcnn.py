"""The two-stage detectors. Proposals stay padded from the RPN to the RoI heads, unless a part must see lists."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from tridet.fusion.swap import Swapped, stock_class
from tridet.ops.layers.pad_targets import ANY_LABEL
from tridet.patch.torchvision.inputs import prepare, run_backbone
from tridet.patch.torchvision.parts import find_custom_part, is_ready, stands_aside
from tridet.patch.torchvision.roi_heads import FastRoIHeads
from tridet.patch.torchvision.rpn import FastRegionProposalNetwork
from tridet.patch.torchvision.transform import Dicts


def _forward(model: Any, images: list[Tensor], targets: Dicts | None = None) -> dict[str, Tensor] | Dicts:
    rpn, heads = model.rpn, model.roi_heads
    ready = is_ready(rpn, FastRegionProposalNetwork) and is_ready(heads, FastRoIHeads)
    if not (ready and model.training == rpn.training == heads.training) or stands_aside(model):
        return stock_class(model).forward(model, images, targets)  # type: ignore[attr-defined]
    predictor = heads.box_predictor
    classes = type(predictor) is FastRCNNPredictor and getattr(predictor.cls_score, "out_features", None)
    batch, inputs = prepare(model, images, targets, labels=range(ANY_LABEL.start, classes or ANY_LABEL.stop))
    takes_padding = heads.takes_padding()
    if model.training and takes_padding:  # otherwise the heads read the device, and the check with it
        inputs.read()
    features = run_backbone(model.backbone, batch, rpn.head, heads.box_roi_pool)
    proposals, proposal_losses = rpn.run(batch, features, inputs)
    detections, losses = heads.run(features, proposals, inputs, takes_padding)
    if model.training:
        return losses | proposal_losses
    return model.transform.postprocess(detections, batch.image_sizes, [image.shape[-2:] for image in images])


class FastGeneralizedRCNN(Swapped, GeneralizedRCNN):
    forward = _forward
    why_left_alone = find_custom_part


class FastFasterRCNN(Swapped, FasterRCNN):
    forward = _forward
    why_left_alone = find_custom_part


class FastMaskRCNN(Swapped, MaskRCNN):
    forward = _forward
    why_left_alone = find_custom_part


class FastKeypointRCNN(Swapped, KeypointRCNN):
    forward = _forward
    why_left_alone = find_custom_part


DETECTORS = (FastGeneralizedRCNN, FastFasterRCNN, FastMaskRCNN, FastKeypointRCNN)
