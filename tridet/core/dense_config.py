"""The assigners and losses of FCOS's descendants. docs/assigners.md has their rules."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from tridet.core.levels import Level, check_pyramid
from tridet.runtime.settings import NOT_NEGATIVE, POSITIVE

MOST_CLAIMS = 32
CLAIMS = {"ge": 1, "le": MOST_CLAIMS}
_TYPES = {int: (int, "an integer"), float: (Real, "a number"), bool: (bool, "True or False")}
_LIMITS = {"ge": (operator.ge, "at least"), "gt": (operator.gt, "above"), "le": (operator.le, "at most")}


class ClassLoss(NamedTuple):
    """A loss on class logits. Where the target is 0, every kind is background_weight * p^gamma * -log(1 - p)."""

    kind: str
    background_weight: float
    gamma: float
    positive_weight: float = 1.0

    @classmethod
    def focal(cls, alpha: float, gamma: float) -> ClassLoss:
        """An `alpha` of -1 weighs positives and background alike."""
        if alpha < 0:
            return cls("focal", background_weight=1.0, gamma=float(gamma))
        return cls("focal", background_weight=1.0 - float(alpha), gamma=float(gamma), positive_weight=float(alpha))


CLASS_LOSSES = {
    "focal": ClassLoss.focal(alpha=0.25, gamma=2.0),
    "bce": ClassLoss("bce", background_weight=1.0, gamma=0.0),
    "quality_focal": ClassLoss("quality_focal", background_weight=1.0, gamma=2.0),
    "varifocal": ClassLoss("varifocal", background_weight=0.75, gamma=2.0),
}


class Checked:
    """Checks a dataclass's fields against the types and choices of their annotations, and their metadata's ranges."""

    def __post_init__(self: Any) -> None:
        hints = get_type_hints(type(self))
        for declared in dataclasses.fields(self):
            name = declared.name
            value = getattr(self, name)
            hint = hints[name]
            if get_origin(hint) is Literal and value not in get_args(hint):
                raise ValueError(f"{name} must be one of {get_args(hint)}, got {value!r}")
            if hint in _TYPES:
                kind, words = _TYPES[hint]
                if not isinstance(value, kind):
                    raise TypeError(f"{name} must be {words}, got {value!r}")
            for relation, limit in declared.metadata.items():
                compare, words = _LIMITS[relation]
                if not (compare(value, limit) and math.isfinite(value)):
                    raise ValueError(f"{name} must be finite and {words} {limit}, got {value}")


@dataclass(frozen=True)
class ATSS(Checked):
    """Adaptive training sample selection (Zhang et al., 2020), with one square anchor at each location."""

    top_k: int = field(default=9, metadata=CLAIMS)  # candidates per level: the nearest to the box's centre
    anchor_side: float = field(default=8.0, metadata=POSITIVE)  # in strides
    margin: float = field(default=0.01, metadata=NOT_NEGATIVE)  # a positive is more pixels than this inside its box
    quality: Literal["iou", "centerness"] = "iou"  # of the predicted box, or of the location
    rule: Literal["atss"] = "atss"


@dataclass(frozen=True)
class TaskAligned(Checked):
    """A box claims the `top_k` locations by probability^alpha * overlap^beta (Feng et al., 2021).

    The defaults are those of YOLOv8, YOLO11 and YOLO26.
    """

    top_k: int = field(default=10, metadata=CLAIMS)
    alpha: float = field(default=0.5, metadata=NOT_NEGATIVE)
    beta: float = field(default=6.0, metadata=POSITIVE)
    eps: float = field(default=1e-9, metadata=POSITIVE)  # added to a box's best score, which divides its others
    overlap: Literal["iou", "ciou"] = "ciou"
    margin: float = field(default=1e-9, metadata=NOT_NEGATIVE)  # a claim is more pixels than this inside its box
    rank_outside: bool = False  # locations outside the box use up places among the top k
    rivals: Literal["claimants", "inside", "all"] = "inside"  # the boxes that may win a location with several claims
    # For the inside test alone, a side under `grow_below` pixels counts as `grow_to`.
    grow_below: float = field(default=16.0, metadata=NOT_NEGATIVE)
    grow_to: float = field(default=16.0, metadata=NOT_NEGATIVE)
    one_to_one: bool = False  # after conflicts, each box keeps only its best location
    rule: Literal["task_aligned"] = "task_aligned"


@dataclass(frozen=True)
class DynamicK(Checked):
    """A box claims its k cheapest locations, where k is the sum of its `top_k` IoUs (Ge et al., 2021).

    The defaults are YOLOX's SimOTA.
    """

    top_k: int = field(default=10, metadata=CLAIMS)
    eps: float = field(default=1e-8, metadata=POSITIVE)  # added to the IoU under its logarithm
    iou_weight: float = field(default=3.0, metadata=NOT_NEGATIVE)
    radius: float = field(default=1.5, metadata=POSITIVE)  # in strides: nearer than this to the centre is central
    pool: Literal["central", "inside", "either"] = "central"  # what a location must be, for any box of its image
    # `penalty` unless central, or unless both central and inside; or 10^(strides from the centre - radius)
    prior: Literal["central", "both", "distance"] = "central"
    penalty: float = field(default=1e6, metadata=NOT_NEGATIVE)
    class_cost: Literal["bce", "quality_focal"] = "bce"  # "bce" is of sqrt(probability * objectness)
    rule: Literal["dynamic_k"] = "dynamic_k"


Assigner = ATSS | TaskAligned | DynamicK


@functools.lru_cache(64)
def make_assigner(rule: str, **fields: Any) -> Assigner:
    """The assigner that has these fields. Ops and checkpoints hold it as plain values."""
    return {kind.rule: kind for kind in get_args(Assigner)}[rule](**fields)


@dataclass(frozen=True)
class DenseConfig(Checked):
    """How a dense head is assigned and trained. The defaults are the `yolo` preset. Callers apply the gains."""

    assigner: Assigner = TaskAligned()
    locations: Literal["cell", "corner"] = "cell"  # each cell's centre, or its top left corner
    class_loss: Literal["focal", "bce", "quality_focal", "varifocal"] = "bce"
    # The summed quality; the number of positives; or that number with an image that has none counting as 1
    class_divisor: Literal["quality", "positives", "positives_per_image"] = "quality"
    box_loss: Literal["log_iou", "iou", "giou", "diou", "ciou"] = "ciou"
    box_weight: Literal["quality", "top_probability", "one"] = "quality"  # the box losses are over its sum
    distribution_gap: float = field(default=0.01, metadata={"gt": 0, "le": 1})  # from a target to the last bin
    l1_loss: bool = False  # add an L1 loss on distances without bins, as shares of the image's sides
    # The bins start at -1 stride, and a box claims only locations from which they can describe it.
    full_reach: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.assigner, Assigner):
            names = ", ".join(kind.__name__ for kind in get_args(Assigner))
            raise TypeError(f"assigner must be one of {names}, got {self.assigner!r}")

    @property
    def first_bin(self) -> int:
        """The distance that a side's first bin stands for, in strides."""
        return -1 if self.full_reach else 0

    @classmethod
    def yolo(cls, one_to_one: bool = False, **changes: Any) -> DenseConfig:
        """YOLOv8 and YOLO11. YOLO26 has `l1_loss=True`, and a second head with `one_to_one=True`."""
        assigner = TaskAligned(top_k=7, one_to_one=True) if one_to_one else TaskAligned()
        return dataclasses.replace(cls(assigner), **changes)

    @classmethod
    def ppyoloe(cls, **changes: Any) -> DenseConfig:
        """PP-YOLOE after its warm-up (Xu et al., 2022)."""
        assigner = TaskAligned(top_k=13, alpha=1.0, overlap="iou", rivals="all", grow_below=0.0)
        return dataclasses.replace(cls(assigner, class_loss="varifocal", box_loss="giou"), **changes)

    @classmethod
    def tood(cls, **changes: Any) -> DenseConfig:
        """TOOD after its warm-up (Feng et al., 2021)."""
        assigner = TaskAligned(
            top_k=13,
            alpha=1.0,
            eps=1e-7,
            overlap="iou",
            margin=0.01,
            rank_outside=True,
            rivals="claimants",
            grow_below=0.0,
        )
        return dataclasses.replace(cls(assigner, "corner", class_loss="quality_focal", box_loss="giou"), **changes)

    @classmethod
    def atss(cls, **changes: Any) -> DenseConfig:
        """ATSS's class and box losses. The assignment's quality is the target of its center-ness head."""
        preset = cls(
            ATSS(quality="centerness"),
            "corner",
            class_loss="focal",
            class_divisor="positives_per_image",
            box_loss="giou",
        )
        return dataclasses.replace(preset, **changes)

    @classmethod
    def gfl(cls, **changes: Any) -> DenseConfig:
        """Generalized focal loss (Li et al., 2020), whose head has 17 bins."""
        preset = cls.atss(
            assigner=ATSS(), class_loss="quality_focal", box_weight="top_probability", distribution_gap=0.1
        )
        return dataclasses.replace(preset, **changes)

    @classmethod
    def rtmdet(cls, **changes: Any) -> DenseConfig:
        """RTMDet (Lyu et al., 2022)."""
        assigner = DynamicK(top_k=13, eps=1e-7, radius=3.0, pool="inside", prior="distance", class_cost="quality_focal")
        return dataclasses.replace(cls(assigner, "corner", class_loss="quality_focal", box_loss="giou"), **changes)

    @classmethod
    def simota(cls, **changes: Any) -> DenseConfig:
        """YOLOX's assignment, for `dense_assign`. The losses are for a head without objectness, and are not YOLOX's."""
        return dataclasses.replace(
            cls(DynamicK(), class_divisor="positives", box_loss="iou", box_weight="one"), **changes
        )

    def levels(self, shapes: Sequence[Sequence[int]], strides: Sequence[int]) -> tuple[Level, ...]:
        """The locations of maps of `shapes` (height, width)."""
        check_pyramid(shapes, strides)
        share = 0.5 if self.locations == "cell" else 0.0
        return tuple(
            [
                Level(height, width, int(stride), int(stride), offset=share * stride, unit=float(stride))
                for (height, width), stride in zip(shapes, strides)
            ]
        )
