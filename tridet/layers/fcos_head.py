"""Running torchvision's `FCOSHead` with its outputs left where the convolutions put them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torchvision.models.detection.fcos import FCOSHead

from tridet.layers.predictors import run_side_by_side
from tridet.layers.sequence import run_levels


def fcos_outputs(
    head: FCOSHead, features: Sequence[Tensor], centerness_tower: str = "box"
) -> tuple[list[Tensor], list[Tensor], list[Tensor] | None]:
    """Per-level class logits, distances before their activation, and center-ness logits if the head has any."""
    classifier, regressor = head.classification_head, head.regression_head
    class_tower, box_tower = run_levels([classifier.conv], features), run_levels([regressor.conv], features)
    logits = run_levels([classifier.cls_logits], class_tower)
    if regressor.bbox_ctrness is not None and centerness_tower == "box":
        distances, centerness = run_side_by_side([regressor.bbox_reg, regressor.bbox_ctrness], box_tower)
        return logits, distances, centerness
    distances = run_levels([regressor.bbox_reg], box_tower)
    return logits, distances, regressor.bbox_ctrness and run_levels([regressor.bbox_ctrness], class_tower)
