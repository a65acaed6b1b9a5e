"""Drop-ins for `torchvision.ops`, and the fused ops that detectors are built from."""

from typing import TYPE_CHECKING, Any

from tridet.fcos_config import FCOSConfig
from tridet.ops.anchor_grid import anchor_grid, cell_anchors
from tridet.ops.box_iou import box_iou, generalized_box_iou
from tridet.ops.fcos_assign import FCOSAssignment, fcos_assign
from tridet.ops.fcos_loss import fcos_loss
from tridet.ops.focal_loss import sigmoid_focal_loss
from tridet.ops.gather_patches import gather_patches
from tridet.ops.iou_loss import complete_box_iou_loss, distance_box_iou_loss, generalized_box_iou_loss
from tridet.ops.match_boxes import match_boxes
from tridet.ops.nms import batched_nms, nms, padded_nms
from tridet.ops.normalize_images import normalize_images
from tridet.ops.retinanet_loss import retinanet_loss
from tridet.ops.roi_align import RoIAlign, infer_strides, multiscale_roi_align, roi_align
from tridet.ops.roi_pool import RoIPool, padded_roi_pool, roi_pool
from tridet.ops.sample_boxes import Samples, sample_boxes
from tridet.ops.sampled_loss import roi_loss, rpn_loss

if TYPE_CHECKING:
    from tridet.ops.multiscale_roi_module import MultiScaleRoIAlign

__all__ = [
    "FCOSAssignment",
    "FCOSConfig",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "RoIPool",
    "Samples",
    "anchor_grid",
    "batched_nms",
    "box_iou",
    "cell_anchors",
    "complete_box_iou_loss",
    "distance_box_iou_loss",
    "fcos_assign",
    "fcos_loss",
    "gather_patches",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "infer_strides",
    "match_boxes",
    "multiscale_roi_align",
    "nms",
    "normalize_images",
    "padded_nms",
    "padded_roi_pool",
    "retinanet_loss",
    "roi_align",
    "roi_loss",
    "roi_pool",
    "rpn_loss",
    "sample_boxes",
    "sigmoid_focal_loss",
]


def __getattr__(name: str) -> Any:
    if name == "MultiScaleRoIAlign":  # its base class is in torchvision, which is slow to import and imports Triton
        from tridet.ops.multiscale_roi_module import MultiScaleRoIAlign

        return MultiScaleRoIAlign
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
