"""Drop-ins for `torchvision.ops`, and the fused ops that detectors are built from.

Every name of `torchvision.ops` is here. Those without a kernel are torchvision's own.
"""

import torchvision.ops
from torchvision.ops import *  # noqa: F403

from tridet.core.dense_config import ATSS, DenseConfig, DynamicK, TaskAligned
from tridet.core.fcos_config import FCOSConfig
from tridet.core.set_config import SetBins, SetClassLoss, SetConfig
from tridet.ops.anchors.anchor_grid import anchor_grid, cell_anchors
from tridet.ops.anchors.match_boxes import match_boxes
from tridet.ops.anchors.sample_boxes import Samples, sample_boxes
from tridet.ops.anchors.sampled_loss import roi_loss, rpn_loss
from tridet.ops.attention.deformable_attention import deformable_attention
from tridet.ops.augment.augment_images import augment_images
from tridet.ops.boxes.box_iou import box_iou, generalized_box_iou
from tridet.ops.boxes.iou_loss import complete_box_iou_loss, distance_box_iou_loss, generalized_box_iou_loss
from tridet.ops.dense.dense_assign import dense_assign
from tridet.ops.dense.dense_loss import dense_loss
from tridet.ops.dense.expected_distances import expected_distances
from tridet.ops.dense.fcos_assign import FCOSAssignment, fcos_assign
from tridet.ops.dense.fcos_loss import fcos_loss
from tridet.ops.dense.focal_loss import sigmoid_focal_loss
from tridet.ops.dense.retinanet_loss import retinanet_loss
from tridet.ops.detections.nms import batched_nms, nms, padded_nms
from tridet.ops.drop_in import mirror_submodules
from tridet.ops.instances.keypoints import heatmaps_to_keypoints
from tridet.ops.instances.paste_masks import paste_masks
from tridet.ops.layers.batch_norm import batch_norm_act
from tridet.ops.layers.gather_patches import gather_patches
from tridet.ops.layers.normalize_images import normalize_images
from tridet.ops.rois.multiscale_roi_module import MultiScaleRoIAlign
from tridet.ops.rois.roi_align import RoIAlign, infer_strides, multiscale_roi_align, roi_align
from tridet.ops.rois.roi_pool import RoIPool, padded_roi_pool, roi_pool
from tridet.ops.sets.linear_assignment import linear_assignment
from tridet.ops.sets.set_assign import set_assign
from tridet.ops.sets.set_loss import set_loss

__all__ = [
    "ATSS",
    "DenseConfig",
    "DynamicK",
    "FCOSAssignment",
    "FCOSConfig",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "RoIPool",
    "Samples",
    "SetBins",
    "SetClassLoss",
    "SetConfig",
    "TaskAligned",
    "anchor_grid",
    "augment_images",
    "batch_norm_act",
    "batched_nms",
    "box_iou",
    "cell_anchors",
    "complete_box_iou_loss",
    "deformable_attention",
    "dense_assign",
    "dense_loss",
    "distance_box_iou_loss",
    "expected_distances",
    "fcos_assign",
    "fcos_loss",
    "gather_patches",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "heatmaps_to_keypoints",
    "infer_strides",
    "linear_assignment",
    "match_boxes",
    "multiscale_roi_align",
    "nms",
    "normalize_images",
    "padded_nms",
    "padded_roi_pool",
    "paste_masks",
    "retinanet_loss",
    "roi_align",
    "roi_loss",
    "roi_pool",
    "rpn_loss",
    "sample_boxes",
    "set_assign",
    "set_loss",
    "sigmoid_focal_loss",
]
__all__ += [name for name in torchvision.ops.__all__ if name not in __all__]

mirror_submodules(__name__)
