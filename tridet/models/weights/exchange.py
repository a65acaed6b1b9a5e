"""Moving FCOS and Faster R-CNN on a ResNet pyramid between torchvision's classes and tridet's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import MultiScaleRoIAlign

from tridet.core.fcos_config import FCOSConfig
from tridet.detection import stock
from tridet.models.building import configure, from_config
from tridet.models.config import FasterRCNNConfig, FCOSModelConfig
from tridet.models.detector import Detector
from tridet.models.pyramid import make_backbone
from tridet.runtime.settings import checked, replaced

_FCOS_CLASSES = "head.classification_head.cls_logits.weight"
_RCNN_CLASSES = "roi_heads.box_predictor.cls_score.weight"
# The start of a key that only a detector which tridet cannot express has, and the cause
_OTHER_DETECTORS = {
    "roi_heads.mask_head.": "it has a mask head",
    "roi_heads.keypoint_head.": "it has a keypoint head",
    "head.classification_head.module_list.": "it is an SSD",
    "roi_heads.box_head.0.": "its box head has convolutions",
}
# The fields of FCOSConfig that decide what a head's outputs mean
_CONVENTIONS = ("locations", "distance_activation", "learn_scales", "centerness_tower", "threshold_on", "sqrt_score")


def _settings(model: nn.Module) -> dict[str, Any]:
    """What a model knows and its state dict does not."""
    source: Any = model
    settings = {name: getattr(source.transform, name) for name in ("max_size", "image_mean", "image_std")}
    settings |= {
        "min_size": source.transform.min_size[-1],
        "size_multiple": source.transform.size_divisible,
        "norm_eps": source.backbone.body.bn1.eps,
    }
    if isinstance(model, detection.FCOS):
        sizes = [level[0] for level in source.anchor_generator.sizes]
        if sizes != [8, 16, 32, 64, 128]:
            raise ValueError(f"the FCOS has anchors of sizes {sizes}, not the strides of P3 to P7")
        p6_from = "P5" if source.backbone.fpn.extra_blocks.use_P5 else "C5"
        return settings | {"fcos": dataclasses.replace(stock.fcos_config(model, sizes), p6_from=p6_from)}  # type: ignore[arg-type]
    anchors, pooling = source.rpn.anchor_generator, source.roi_heads.box_roi_pool
    if len(set(map(tuple, anchors.aspect_ratios))) > 1:
        raise ValueError(f"the levels' anchors have different ratios: {anchors.aspect_ratios}")
    rpn = {"anchor_sizes": anchors.sizes, "anchor_ratios": anchors.aspect_ratios[0]}
    roi = {"output_size": pooling.output_size[0], "sampling_ratio": pooling.sampling_ratio}
    return settings | {
        "rpn": dataclasses.asdict(stock.rpn_config(source.rpn)) | rpn,
        "roi": dataclasses.asdict(stock.roi_config(source.roi_heads))
        | roi
        | {"width": source.roi_heads.box_predictor.cls_score.in_features},
    }


def _has_retinanet_head(weights: Mapping[str, Tensor]) -> bool:
    """Its tower has nested blocks or, in old files, bare convolutions that predict four offsets for nine anchors."""
    tower = "head.classification_head.conv"
    offsets = len(weights.get("head.regression_head.bbox_reg.bias", ()))
    return f"{tower}.0.0.weight" in weights or (f"{tower}.1.weight" not in weights and offsets == 4 * 9)


def check_expressible(weights: Mapping[str, Tensor], source: str = "this detector") -> None:
    """Refuse, with the cause, a state dict that is not of torchvision's FCOS or Faster R-CNN on a ResNet-50."""
    causes = [cause for start, cause in _OTHER_DETECTORS.items() if any(key.startswith(start) for key in weights)]
    if not causes and _FCOS_CLASSES not in weights and _RCNN_CLASSES not in weights:
        raise ValueError(f"the weights of {source} are not those of torchvision's FCOS or Faster R-CNN on a ResNet")
    lacks_centerness = _FCOS_CLASSES in weights and "head.regression_head.bbox_ctrness.weight" not in weights
    if "head.scales" in weights or (lacks_centerness and not _has_retinanet_head(weights)):
        raise ValueError(
            f"{source} is the state dict of one of tridet's own FCOS models, which does not say how the model was "
            "built: write the model with tridet.save, and give that checkpoint"
        )
    if lacks_centerness:
        causes.append("it is a RetinaNet")
    if "backbone.body.layer3.5.conv3.weight" not in weights or "backbone.body.layer3.6.conv3.weight" in weights:
        causes.append("its backbone is not a ResNet-50")
    if causes:
        raise ValueError(
            f"tridet's models cannot express {source}: {' and '.join(causes)}. "
            "Keep torchvision's model, and speed it up with tridet.accelerate"
        )


def from_torchvision(source: nn.Module | Mapping[str, Tensor], **overrides: Any) -> Detector:
    """A tridet model that detects what torchvision's FCOS or Faster R-CNN ResNet-50 does.

    Faster R-CNN's labels are one lower here, since background has none. FCOS keeps its labels.

    Args:
        source: The model, which also gives its thresholds, anchors and `eps`, or its state dict.
        overrides: As for `build`.
    """
    weights = source.state_dict() if isinstance(source, nn.Module) else source
    check_expressible(weights)
    frozen = "backbone.body.bn1.num_batches_tracked" not in weights
    if _FCOS_CLASSES in weights:
        config = configure("fcos_resnet50", weights[_FCOS_CLASSES].shape[0], frozen, preset="torchvision")
    else:
        config = configure("faster_rcnn_resnet50", weights[_RCNN_CLASSES].shape[0] - 1, frozen)
    if isinstance(source, nn.Module):
        config = replaced(config, _settings(source))
    model = from_config(config.with_options(checked(overrides, type(config))))
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(
            f"the weights do not fit {model.config.name}; tridet.accelerate takes every variant. {str(error)[:400]}"
        ) from error
    return model.train(source.training) if isinstance(source, nn.Module) else model


def _stock_fcos(config: FCOSModelConfig, common: dict[str, Any]) -> nn.Module:
    if config.dense is not None:
        raise ValueError(
            f"torchvision's FCOS has no distribution head, as this {config.dense.assigner.rule} model has: "
            "only a model of the 'torchvision' preset exports"
        )
    fcos, wanted = config.fcos, FCOSConfig.torchvision()
    differing = [name for name in _CONVENTIONS if getattr(fcos, name) != getattr(wanted, name)]
    differing += [name for name in ("group_norm", "centerness") if not getattr(config, name)]
    if differing or config.single_level:
        raise ValueError(
            f"torchvision's FCOS cannot express this model's {', '.join(differing) or 'single_level'}: "
            "only a model of the 'torchvision' preset exports"
        )
    return detection.FCOS(
        num_classes=config.num_classes,
        head=FCOSHead(config.fpn_channels, 1, config.num_classes, config.tower_depth),
        center_sampling_radius=fcos.center_radius or float("inf"),
        score_thresh=fcos.score_threshold,
        nms_thresh=fcos.nms_threshold,
        detections_per_img=fcos.max_detections,
        topk_candidates=fcos.candidates_per_level,
        **common,
    )


def _stock_faster_rcnn(config: FasterRCNNConfig, common: dict[str, Any]) -> nn.Module:
    rpn, roi = config.rpn, config.roi
    if not config.body.has_pyramid or rpn.locations != "anchor" or roi.aligned:
        raise ValueError("torchvision's Faster R-CNN needs a pyramid, rpn.locations='anchor' and roi.aligned=False")
    model = detection.FasterRCNN(
        rpn_anchor_generator=AnchorGenerator(rpn.anchor_sizes, rpn.anchor_ratios),
        rpn_pre_nms_top_n_train=rpn.train_pre_nms,
        rpn_pre_nms_top_n_test=rpn.test_pre_nms,
        rpn_post_nms_top_n_train=rpn.train_post_nms,
        rpn_post_nms_top_n_test=rpn.test_post_nms,
        rpn_nms_thresh=rpn.nms_threshold,
        rpn_fg_iou_thresh=rpn.high,
        rpn_bg_iou_thresh=rpn.low,
        rpn_batch_size_per_image=rpn.samples,
        rpn_positive_fraction=rpn.positive_fraction,
        rpn_score_thresh=rpn.score_threshold,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2", "3"], roi.output_size, roi.sampling_ratio),
        box_head=TwoMLPHead(config.fpn_channels * roi.output_size**2, roi.width),
        box_predictor=FastRCNNPredictor(roi.width, 1 + config.num_classes),
        box_score_thresh=roi.score_threshold,
        box_nms_thresh=roi.nms_threshold,
        box_detections_per_img=roi.max_detections,
        box_fg_iou_thresh=roi.high,
        box_bg_iou_thresh=roi.low,
        box_batch_size_per_image=roi.samples,
        box_positive_fraction=roi.positive_fraction,
        bbox_reg_weights=roi.weights,
        **common,
    )
    model.rpn.min_size, model.rpn.box_coder.weights = rpn.min_size, rpn.weights
    return model


def to_torchvision(model: Detector) -> nn.Module:
    """torchvision's class with a copy of the weights and settings. Its Faster R-CNN labels are one higher."""
    config = model.config
    common = {name: getattr(config, name) for name in ("min_size", "max_size", "image_mean", "image_std")}
    common |= {"backbone": make_backbone(config), "size_divisible": config.size_multiple}
    if isinstance(config, FCOSModelConfig):
        exported = _stock_fcos(config, common)
    elif isinstance(config, FasterRCNNConfig):
        exported = _stock_faster_rcnn(config, common)
    exported.load_state_dict(model.state_dict())
    return exported.train(model.training)
