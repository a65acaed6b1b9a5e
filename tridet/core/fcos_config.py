"""FCOS's conventions, and the grid of locations that they give."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tridet.core.levels import Level, check_pyramid
from tridet.runtime.settings import FRACTION, POSITIVE

PRESETS = ("paper", "improved", "torchvision")


@dataclass(frozen=True)
class FCOSConfig:
    """How FCOS assigns, trains and scores. The defaults are the `improved` preset."""

    # Assignment
    locations: Literal["cell", "anchor"] = "cell"  # cell centres, or torchvision's anchor centres
    center_radius: float | None = 1.5  # in strides; None takes the whole box
    # One range per level; None cuts at 8 strides: 64, 128, ...
    size_ranges: tuple[tuple[float, float], ...] | None = field(default=None, metadata={"allow_inf_nan": True})
    closed_ranges: bool = True
    # Losses
    focal_alpha: float = 0.25  # -1 weighs positives and background alike
    focal_gamma: float = 2.0
    box_loss: Literal["log_iou", "iou", "giou"] = "giou"
    weight_box_loss: bool = True  # by center-ness, over the weights' sum
    # Head
    distance_activation: Literal["exp", "relu"] = "relu"  # exp gives pixels, relu gives strides
    learn_scales: bool = True
    centerness_tower: Literal["class", "box"] = "box"
    p6_from: Literal["P5", "C5"] = "P5"
    # Inference
    threshold_on: Literal["class", "score"] = "class"
    score_threshold: float = field(default=0.05, metadata=FRACTION)
    sqrt_score: bool = True  # the score is class * center-ness, or its square root
    candidates_per_level: int = field(default=1000, metadata=POSITIVE)
    nms_threshold: float = field(default=0.6, metadata=FRACTION)
    max_detections: int = field(default=100, metadata=POSITIVE)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        if not (0 <= self.focal_alpha <= 1 or self.focal_alpha == -1):
            raise ValueError(f"focal_alpha must be from 0 to 1, or -1, got {self.focal_alpha}")
        if not self.focal_gamma >= 0:
            raise ValueError(f"focal_gamma must not be negative, got {self.focal_gamma}")
        if self.center_radius is not None and not self.center_radius > 0:
            raise ValueError(f"center_radius must be positive or None, got {self.center_radius}")
        if any(not lower < upper for lower, upper in self.size_ranges or ()):
            raise ValueError(f"each of size_ranges must be (lower, upper), got {self.size_ranges}")
        if self.candidates_per_level < 1 or self.max_detections < 1:
            raise ValueError("candidates_per_level and max_detections must be at least 1")

    @classmethod
    def improved(cls, **changes: Any) -> FCOSConfig:
        """The paper with its authors' later improvements: centre sampling, GIoU, normalised distances."""
        return cls(**changes)

    @classmethod
    def paper(cls, **changes: Any) -> FCOSConfig:
        """Tian et al., ICCV 2019."""
        preset = cls(
            center_radius=None,
            box_loss="log_iou",
            weight_box_loss=False,
            distance_activation="exp",
            centerness_tower="class",
            sqrt_score=False,
        )
        return dataclasses.replace(preset, **changes)

    @classmethod
    def torchvision(cls, **changes: Any) -> FCOSConfig:
        """`torchvision.models.detection.FCOS`."""
        preset = cls(
            locations="anchor",
            closed_ranges=False,
            weight_box_loss=False,
            learn_scales=False,
            threshold_on="score",
            score_threshold=0.2,
        )
        return dataclasses.replace(preset, **changes)

    @classmethod
    def preset(cls, name: str, **changes: Any) -> FCOSConfig:
        if name not in PRESETS:
            raise ValueError(f"the FCOS preset must be one of {PRESETS}, got {name!r}")
        return getattr(cls, name)(**changes)

    def levels(
        self,
        shapes: Sequence[Sequence[int]],
        strides: Sequence[int],
        padded_size: Sequence[int] | None = None,
        in_strides: bool = False,
    ) -> tuple[Level, ...]:
        """Lay these conventions over maps of `shapes` (height, width).

        Args:
            padded_size: The batch's height and width, which anchor locations depend on. By default the first
                map's size times its stride.
            in_strides: Predicted distances are in strides of their level, not in pixels.
        """
        check_pyramid(shapes, strides)
        limits = [0.0, *[8.0 * stride for stride in strides[:-1]], math.inf]
        ranges = self.size_ranges or list(zip(limits[:-1], limits[1:]))
        if len(ranges) != len(shapes):
            raise ValueError(f"there are {len(shapes)} levels but {len(ranges)} size_ranges")
        if any(lower >= upper for lower, upper in ranges):
            raise ValueError(f"strides must increase from level to level, got {list(strides)}")
        padded = padded_size or (shapes[0][0] * strides[0], shapes[0][1] * strides[0])
        levels = []
        for (height, width), stride, (lower, upper) in zip(shapes, strides, ranges):
            on_anchors = self.locations == "anchor"
            level = Level(
                height=height,
                width=width,
                step_y=padded[0] // height if on_anchors else int(stride),
                step_x=padded[1] // width if on_anchors else int(stride),
                offset=0.0 if on_anchors else float(stride // 2),
                unit=float(stride) if in_strides else 1.0,
                radius=math.inf if self.center_radius is None else float(self.center_radius * stride),
                lower=float(lower),
                upper=float(upper),
            )
            levels.append(level)
        return tuple(levels)


_CHOICES = {name: get_args(hint) for name, hint in get_type_hints(FCOSConfig).items() if get_origin(hint) is Literal}
