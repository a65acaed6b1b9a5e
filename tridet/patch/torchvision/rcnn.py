"""The two-stage detectors. Proposals stay padded from the RPN to the RoI heads, unless a part must see lists."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from tridet.fusion.swap import Swapped
from tridet.ops.layers.pad_targets import ANY_LABEL
from tridet.patch.torchvision.inputs import prepare, run_backbone
from tridet.patch.torchvision.parts import find_custom_part, is_ready, warn_if_left_alone
from tridet.patch.torchvision.roi_heads import FastRoIHeads
from tridet.patch.torchvision.rpn import FastRegionProposalNetwork
from tridet.patch.torchvision.transform import Dicts


def _why_stages_are_called(model: Any) -> str | None:
    """Why torchvision's `forward` must call the two stages. A stage that is left alone warns of that itself."""
    if not is_ready(model.rpn, FastRegionProposalNetwork):
        return "its rpn is left alone, or has hooks"
    if not is_ready(model.roi_heads, FastRoIHeads):
        return "its roi_heads is left alone, or has hooks"
    same_mode = model.training == model.rpn.training == model.roi_heads.training
    return None if same_mode else "only some of its stages are in training mode"


def _why_left_alone(model: Any) -> str | None:
    return _why_stages_are_called(model) or find_custom_part(model)


def _forward(model: Any, images: list[Tensor], targets: Dicts | None = None) -> dict[str, Tensor] | Dicts:
    rpn, heads = model.rpn, model.roi_heads
    if _why_stages_are_called(model) or warn_if_left_alone(model, find_custom_part(model)):
        return super(Swapped, model).forward(images, targets)  # type: ignore[misc]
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
    why_left_alone = _why_left_alone


class FastFasterRCNN(Swapped, FasterRCNN):
    forward = _forward
    why_left_alone = _why_left_alone


class FastMaskRCNN(Swapped, MaskRCNN):
    forward = _forward
    why_left_alone = _why_left_alone


class FastKeypointRCNN(Swapped, KeypointRCNN):
    forward = _forward
    why_left_alone = _why_left_alone


DETECTORS = (FastGeneralizedRCNN, FastFasterRCNN, FastMaskRCNN, FastKeypointRCNN)
