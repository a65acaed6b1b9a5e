"""Finding out whether the user has replaced a method of a stock class, or a torchvision function that it calls.

Fused code stands in for that class, and so would pass over the replacement in silence.
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Mapping
from types import FunctionType

import torch
from torch import nn

_NOT_IN_FORWARD = ("__init__", "__repr__", "_load_from_state_dict", "load_state_dict", "state_dict")
_verdicts: dict[type, _Verdict] = {}
_IOU = "ops.boxes: box_iou _box_inter_union box_area _upcast"
_NMS = "ops.boxes: clip_boxes_to_image batched_nms _batched_nms_coordinate_trick _batched_nms_vanilla nms"
_TOP_K = "models.detection._utils: _topk_min"
_GIOU = "ops.giou_loss: _loss_inter_union _upcast_non_float"

# By torchvision class, what its methods reach that tridet would not call, as "module: names". A test checks the list.
CALLED_BY = {
    "BoxCoder": ["models.detection._utils: encode_boxes"],
    "FCOS": [_TOP_K, _NMS],
    "FCOSHead": [_GIOU, "models.detection.fcos: generalized_box_iou_loss sigmoid_focal_loss"],
    "RetinaNet": [_IOU, _TOP_K, _NMS],
    "RetinaNetClassificationHead": ["models.detection.retinanet: _sum sigmoid_focal_loss"],
    "RetinaNetRegressionHead": [
        _GIOU,
        "models.detection.retinanet: _sum _box_loss",
        "models.detection._utils: complete_box_iou_loss distance_box_iou_loss generalized_box_iou_loss",
        "ops.ciou_loss: _diou_iou_loss _upcast_non_float",
        "ops.diou_loss: _diou_iou_loss _upcast_non_float _loss_inter_union",
    ],
    "RegionProposalNetwork": [
        _TOP_K,
        _NMS,
        "ops.boxes: remove_small_boxes _box_inter_union box_area _upcast",  # the last three for its `box_similarity`
        "models.detection.rpn: concat_box_prediction_layers permute_and_flatten",
    ],
    "RoIHeads": [_IOU, _NMS, "ops.boxes: remove_small_boxes", "models.detection.roi_heads: fastrcnn_loss"],
    "MultiScaleRoIAlign": [
        "ops.poolers: _filter_input _setup_scales _infer_scale initLevelMapper LevelMapper box_area",
        "ops.poolers: _multiscale_roi_align _convert_to_roi_format roi_align",
        "ops.roi_align: _roi_align _bilinear_interpolate maybe_cast",
        "ops.boxes: _upcast",
    ],
    "GeneralizedRCNNTransform": [
        "models.detection.transform: ImageList _resize_image_and_masks resize_boxes resize_keypoints"
    ],
}


class _Verdict:
    """The first replacement among a class's methods and what they call, and how to tell that any has changed since."""

    def __init__(self, kind: type) -> None:
        self.classes: list[Mapping[str, object]] = []  # their attributes
        self.names: list[str] = []
        self.getters: list[Callable[[str], object]] = []  # for each name, from the namespace in which it is looked up
        self.replaced: str | None = None
        self.add_class(kind)
        self.state = self.current_state()

    def current_state(self) -> list[object]:
        """What the names stand for now, and the sizes of the classes, to which a method may have been added."""
        return [*map(operator.call, self.getters, self.names), *map(len, self.classes)]

    def add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            package = _package(base.__module__)
            if package not in ("torch", "torchvision") or base is nn.Module:
                continue
            self.classes.append(vars(base))
            for name, value in vars(base).items():
                in_forward = name not in _NOT_IN_FORWARD if package == "torchvision" else "forward" in name
                if callable(value) and in_forward:
                    self.add(vars(base), name, label=f"{base.__name__}.{name}")
            for entry in CALLED_BY.get(base.__name__, ()):
                module, names = entry.split(":")
                for name in names.split():
                    self.add(vars(importlib.import_module(f"torchvision.{module}")), name, label=name)

    def add(self, namespace: Mapping[str, object], name: str, label: str) -> None:
        self.names.append(name)
        self.getters.append(namespace.get)
        value = namespace.get(name)  # None if this release of torchvision has no such helper
        if isinstance(value, type) and _package(value.__module__) == "torchvision":
            self.add_class(value)
        elif value is not None and not is_stock(name, value):
            self.replaced = self.replaced or label


@torch.compiler.assume_constant_result
def is_stock(name: str, function: object) -> bool:
    """Whether it is the function of that name from PyTorch, torchvision or tridet, and not a wrapper around it."""
    if not isinstance(function, FunctionType) or function.__name__ != name:
        return False
    return _package(function.__globals__.get("__name__", "")) in ("torch", "torchvision", "tridet")


def _package(module: str) -> str:
    return module.partition(".")[0]


@torch.compiler.assume_constant_result
def replaced_function(kind: type) -> str | None:
    """The name of a replaced method of `kind` or of a replaced function that it calls, if there is one."""
    verdict = _verdicts.get(kind)
    if verdict is None or verdict.state != verdict.current_state():
        verdict = _verdicts[kind] = _Verdict(kind)
    return verdict.replaced
