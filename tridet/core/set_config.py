"""The matching costs and losses of DETR's descendants. docs/set-prediction.md has their rules."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, NamedTuple

from torch import Tensor

from tridet.core.dense_config import Checked
from tridet.runtime.settings import NOT_NEGATIVE

SHARE = {"ge": 0, "le": 1}


@dataclass(frozen=True)
class SetClassLoss(Checked):
    """A loss on class logits. Here p is a logit's sigmoid, BCE(t) its cross-entropy for target t, and u a pair's IoU.

    | `kind` | The logit of a pair's class | Every other logit |
    |---|---|---|
    | "focal" | alpha (1 - p)^gamma BCE(1) | (1 - alpha) p^gamma BCE(0) |
    | "varifocal" | u BCE(u) | alpha p^gamma BCE(0) |
    | "matchability" | BCE(u^gamma) | alpha p^gamma BCE(0) |
    | "iou_aware" | BCE(max(p^alpha u^(1 - alpha), 0.01)) | p^gamma BCE(0) |

    "softmax" is cross-entropy. The last logit stands for no object, and queries without a box weigh `alpha`.
    """

    kind: Literal["softmax", "focal", "varifocal", "matchability", "iou_aware"] = "focal"
    alpha: float = field(default=0.25, metadata=SHARE)
    gamma: float = field(default=2.0, metadata=NOT_NEGATIVE)
    detach: bool = False  # the other logits' p^gamma has no gradient


@dataclass(frozen=True)
class SetConfig(Checked):
    """How sets of queries are matched and trained. The defaults are the `rt_detr` preset. Callers apply the gains."""

    class_cost: Literal["focal", "softmax"] = "focal"
    cost_weights: tuple[float, float, float] = (2.0, 5.0, 2.0)  # of the class, L1 and GIoU costs
    class_loss: SetClassLoss = SetClassLoss("varifocal", alpha=0.75, detach=True)
    groups: int = field(default=1, metadata={"ge": 1})  # runs of adjacent queries that are matched separately
    union: bool = False  # for all but the class loss, a query takes the box that it won in most sets
    cost_alpha: float = field(default=0.25, metadata=SHARE)  # of the focal cost
    cost_gamma: float = field(default=2.0, metadata=NOT_NEGATIVE)
    non_finite_cost: Literal["avoid", "zero"] = "avoid"  # match as few such pairs as possible, or count them as 0
    divisor: Literal["boxes", "pairs"] = "boxes"  # they differ where an image has more boxes than queries
    iou_eps: float = field(default=0.0, metadata=NOT_NEGATIVE)  # added to the divisors of IoU and GIoU
    clamp_boxes: bool = False  # clamp the predictions' centres and sizes to [0, 1] first

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.class_loss, SetClassLoss):
            raise TypeError(f"class_loss must be a SetClassLoss, got {self.class_loss!r}")
        weights = self.cost_weights
        if not isinstance(weights, tuple) or len(weights) != 3 or not all(isinstance(x, Real) for x in weights):
            raise TypeError(f"cost_weights must be a tuple of three numbers (class, L1, GIoU), got {weights!r}")
        if not any(weights) or not all(math.isfinite(weight) and weight >= 0 for weight in weights):
            raise ValueError(f"cost_weights must be finite, at least 0 and not all 0, got {weights}")

    @classmethod
    def detr(cls, **changes: Any) -> SetConfig:
        """DETR (Carion et al., 2020). The last logit stands for no object."""
        return dataclasses.replace(cls("softmax", (1.0, 5.0, 2.0), SetClassLoss("softmax", alpha=0.1)), **changes)

    @classmethod
    def deformable_detr(cls, **changes: Any) -> SetConfig:
        """Deformable DETR (Zhu et al., 2021). Conditional DETR and DAB-DETR have `cost_weights=(2, 5, 2)`."""
        return dataclasses.replace(cls(cost_weights=(1.0, 5.0, 2.0), class_loss=SetClassLoss("focal")), **changes)

    @classmethod
    def rt_detr(cls, **changes: Any) -> SetConfig:
        """RT-DETR (Zhao et al., 2024) and RT-DETRv2."""
        return cls(**changes)

    @classmethod
    def rf_detr(cls, **changes: Any) -> SetConfig:
        """LW-DETR (Chen et al., 2024) and RF-DETR in training. In evaluation they have `groups=1`."""
        return dataclasses.replace(cls(class_loss=SetClassLoss("iou_aware"), groups=13), **changes)

    @classmethod
    def d_fine(cls, **changes: Any) -> SetConfig:
        """D-FINE (Peng et al., 2025). Pass `bins` to `set_loss` for its two further losses."""
        return dataclasses.replace(cls(union=True), **changes)

    @classmethod
    def deim(cls, **changes: Any) -> SetConfig:
        """D-FINE with the matchability-aware loss of DEIM (Huang et al., 2025)."""
        return dataclasses.replace(cls.d_fine(class_loss=SetClassLoss("matchability", 1.0, detach=True)), **changes)


class SetBins(NamedTuple):
    """D-FINE's distributions over each side's offset, for the first L sets. Q counts the denoising queries too."""

    logits: Tensor  # [L, B, Q, 4 * bins]: left, top, right and bottom, each with an odd number of bins
    references: Tensor  # [L, B, Q, 4], or [B, Q, 4] for all L: the boxes that the offsets start from
    teacher: Tensor  # [B, Q, 4 * bins]: the last layer's logits
    teacher_class_logits: Tensor  # [B, Q, classes]
    reg_scale: float = 4.0  # an offset of 1 is the reference's side over this
    up: float = 0.5  # the bins grow geometrically to up * reg_scale, and the outermost are twice that
    temperature: float = 5.0  # of the distillation
