"""The settings of torchvision's detectors, read as tridet's configs."""

from __future__ import annotations

import math

from torchvision.models.detection import FCOS
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork

from tridet.core.fcos_config import FCOSConfig
from tridet.detection.roi_head import RoIConfig
from tridet.detection.rpn import RPNConfig


def fcos_config(model: FCOS, strides: list[int]) -> FCOSConfig:
    """`strides` are the sizes of its anchors."""
    lowers = [0.0, *[4.0 * stride for stride in strides[1:]]]
    uppers = [*[8.0 * stride for stride in strides[:-1]], math.inf]
    return FCOSConfig.torchvision(
        center_radius=model.center_sampling_radius,
        size_ranges=None if lowers[1:] == uppers[:-1] else tuple(zip(lowers, uppers)),
        score_threshold=model.score_thresh,
        candidates_per_level=model.topk_candidates,
        nms_threshold=model.nms_thresh,
        max_detections=model.detections_per_img,
    )


def rpn_config(rpn: RegionProposalNetwork) -> RPNConfig:
    """All but the anchors' sizes and ratios."""
    return RPNConfig(
        weights=tuple(rpn.box_coder.weights),
        high=rpn.proposal_matcher.high_threshold,
        low=rpn.proposal_matcher.low_threshold,
        low_quality=rpn.proposal_matcher.allow_low_quality_matches,
        samples=rpn.fg_bg_sampler.batch_size_per_image,
        positive_fraction=rpn.fg_bg_sampler.positive_fraction,
        train_pre_nms=rpn._pre_nms_top_n["training"],
        train_post_nms=rpn._post_nms_top_n["training"],
        test_pre_nms=rpn._pre_nms_top_n["testing"],
        test_post_nms=rpn._post_nms_top_n["testing"],
        nms_threshold=rpn.nms_thresh,
        score_threshold=rpn.score_thresh,
        min_size=rpn.min_size,
    )


def roi_config(heads: RoIHeads) -> RoIConfig:
    """All but the pooling and the layers."""
    return RoIConfig(
        weights=tuple(heads.box_coder.weights),
        high=heads.proposal_matcher.high_threshold,
        low=heads.proposal_matcher.low_threshold,
        samples=heads.fg_bg_sampler.batch_size_per_image,
        positive_fraction=heads.fg_bg_sampler.positive_fraction,
        score_threshold=heads.score_thresh,
        nms_threshold=heads.nms_thresh,
        max_detections=heads.detections_per_img,
    )
