"""Drop-ins for `torchvision.ops`, and the fused ops that detectors are built from."""

from tridet.fcos_config import FCOSConfig
from tridet.ops.anchor_grid import anchor_grid, cell_anchors
from tridet.ops.box_iou import box_iou, generalized_box_iou
from tridet.ops.fcos_assign import FCOSAssignment, fcos_assign
from tridet.ops.fcos_loss import fcos_loss
from tridet.ops.focal_loss import sigmoid_focal_loss
from tridet.ops.gather_patches import gather_patches
from tridet.ops.iou_loss import complete_box_iou_loss, distance_box_iou_loss, generalized_box_iou_loss
from tridet.ops.match_boxes import match_boxes
from tridet.ops.normalize_images import normalize_images
from tridet.ops.retinanet_loss import retinanet_loss
from tridet.ops.sample_boxes import Samples, sample_boxes
from tridet.ops.sampled_loss import roi_loss, rpn_loss

__all__ = [
    "FCOSAssignment",
    "FCOSConfig",
    "Samples",
    "anchor_grid",
    "box_iou",
    "cell_anchors",
    "complete_box_iou_loss",
    "distance_box_iou_loss",
    "fcos_assign",
    "fcos_loss",
    "gather_patches",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "match_boxes",
    "normalize_images",
    "retinanet_loss",
    "roi_loss",
    "rpn_loss",
    "sample_boxes",
    "sigmoid_focal_loss",
]
