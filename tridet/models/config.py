"""Everything that defines a detector except its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from tridet.core.fcos_config import FCOSConfig
from tridet.detection.roi_head import RoIConfig
from tridet.detection.rpn import RPNConfig
from tridet.models.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone
from tridet.models.backbones.catalog import find_backbone
from tridet.models.presets import DENSE_PRESETS, DenseHeadConfig
from tridet.runtime.settings import NOT_NEGATIVE, POSITIVE, replaced

_USUAL_ASPECT = 1333 / 800  # the papers' limit on the long side, over their short side
# Candidates before NMS, on each level, for each detection. About ten locations of a dense head fire for one object.
_LOCATIONS_PER_OBJECT = 10
_ANCHORS_PER_OBJECT = 5
_PROPOSALS_PER_DETECTION = 2
# The fields of FCOSConfig that only FCOS's own assignment, losses and distances read
_FCOS_RULE = (
    "locations",
    "center_radius",
    "size_ranges",
    "closed_ranges",
    "focal_alpha",
    "focal_gamma",
    "box_loss",
    "weight_box_loss",
    "distance_activation",
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The settings that all detectors have."""

    family: ClassVar[str]
    detection_field: ClassVar[str]  # the nested config that has `max_detections` and the thresholds

    name: str
    num_classes: int
    backbone: str = "resnet50"  # one of `BACKBONES`, or "timm/NAME"
    frozen_norm: bool = False  # batch norm keeps its statistics, scales and shifts
    norm_eps: float = field(default=1e-5, metadata=NOT_NEGATIVE)
    frozen_stages: int = field(default=0, metadata={"ge": 0, "le": 5})  # the stem counts as the first
    fpn_channels: int = field(default=256, metadata=POSITIVE)
    # Loaders resize an image's short side to `min_size`, unless its long side would then exceed `max_size`.
    min_size: int = field(default=800, metadata=POSITIVE)
    max_size: int = field(default=1333, metadata=POSITIVE)
    size_multiple: int = field(default=32, metadata=POSITIVE)  # the input is padded to a multiple of this
    image_mean: tuple[float, float, float] = IMAGENET_MEAN
    image_std: tuple[float, float, float] = field(default=IMAGENET_STD, metadata=POSITIVE)
    # The values of a 16-bit image that become 0 and 255; or, by name, a rule that finds them in each image.
    pixel_range: tuple[int, int] | Literal["bit_depth", "stretch"] = "bit_depth"
    # Images are run in overlapping tiles of this many of their own pixels, and `max_detections` is per tile. 0: whole.
    tile_size: int = field(default=0, metadata=NOT_NEGATIVE)
    trained_size: tuple[int, int] | None = None  # the typical height and width of the training images, or crops
    agnostic_nms: bool = False  # a box also suppresses those of other classes

    def __post_init__(self) -> None:
        if not isinstance(self.pixel_range, str) and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError(f"pixel_range must be a darker value and then a brighter one, got {self.pixel_range}")
        if not isinstance(self.num_classes, int) or self.num_classes < 1:
            raise ValueError(f"num_classes must be a whole number from 1 up, got {self.num_classes!r}")
        if not self.body.takes_norm_eps and self.norm_eps != ModelConfig.norm_eps:
            raise ValueError(f"norm_eps cannot be set for {self.backbone}, whose norms have their own")
        if self.size_multiple % self.body.size_multiple:
            raise ValueError(
                f"for {self.backbone}, size_multiple must be a multiple of {self.body.size_multiple}, "
                f"got {self.size_multiple}"
            )

    @property
    def body(self) -> Backbone:
        """What the backbone declares about itself."""
        return find_backbone(self.backbone)

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of the maps that the heads see."""
        raise NotImplementedError

    @property
    def channels(self) -> int:
        """The channels of the maps that the heads see."""
        return self.fpn_channels if self.body.has_pyramid else self.body.channels[0]

    @property
    def max_detections(self) -> int:
        return getattr(self, self.detection_field).max_detections

    @property
    def nms_threshold(self) -> float:
        return getattr(self, self.detection_field).nms_threshold

    def with_max_detections(self, count: int) -> Self:
        """With this cap on an image's detections, and enough candidates to fill it."""
        raise NotImplementedError

    def with_size(self, min_size: int | None = None, max_size: int | None = None) -> Self:
        """With another input size. Unless it is given, the long side's limit grows with the short side."""
        min_size = min_size or self.min_size
        if max_size is None and min_size > self.min_size:
            max_size = round(min_size * max(self.max_size / self.min_size, _USUAL_ASPECT))
        return dataclasses.replace(self, min_size=min_size, max_size=max_size or self.max_size)

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """With these fields changed, unchecked. A dict changes some fields of a nested config.

        Another backbone brings its own normalisation, unless that is given too.
        """
        body = find_backbone(options.get("backbone", self.backbone))
        if (body.mean, body.std) != (self.body.mean, self.body.std):
            options = {"image_mean": body.mean, "image_std": body.std, **options}
        return replaced(self.with_size(options.get("min_size"), options.get("max_size")), options)

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold, which `config_from_dict` reads back."""
        return dataclasses.asdict(self)


@dataclass(frozen=True, kw_only=True)
class FCOSModelConfig(ModelConfig):
    """An FCOS detector's settings."""

    family = "fcos"
    detection_field = "fcos"

    fcos: FCOSConfig = field(default_factory=FCOSConfig)
    tower_depth: int = field(default=4, metadata=NOT_NEGATIVE)
    group_norm: bool = True
    centerness: bool = True
    single_level: int | None = None  # predict from the pyramid level of this stride alone
    dense: DenseHeadConfig | None = None  # in place of FCOS's own assignment, losses and distances

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.body.strides[-3:] != (8, 16, 32):
            raise ValueError(f"FCOS needs maps at strides 8, 16 and 32, and {self.backbone} has {self.body.strides}")
        if self.single_level not in (None, 8, 16, 32):
            raise ValueError(f"single_level must be a stride of 8, 16 or 32, got {self.single_level!r}")
        if self.group_norm and self.fpn_channels % 32:
            raise ValueError(f"GroupNorm needs fpn_channels to be a multiple of 32, got {self.fpn_channels}")
        if self.fcos.size_ranges and len(self.fcos.size_ranges) != len(self.strides):
            raise ValueError(f"fcos.size_ranges needs {len(self.strides)} ranges, one per level")
        if self.dense is not None:
            self._check_dense()

    def _check_dense(self) -> None:
        if not isinstance(self.dense, DenseHeadConfig):
            raise ValueError(f"the options of dense need one of the presets {', '.join(DENSE_PRESETS)}")
        unread = [f"fcos.{name}" for name in _FCOS_RULE if getattr(self.fcos, name) != getattr(FCOSConfig, name)]
        if self.centerness:
            unread.append("centerness")
        if unread:
            raise ValueError(f"a model that trains by the {self.dense.assigner.rule} rule has no {', '.join(unread)}")

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.single_level,) if self.single_level else (8, 16, 32, 64, 128)

    def with_max_detections(self, count: int) -> Self:
        candidates = max(self.fcos.candidates_per_level, _LOCATIONS_PER_OBJECT * count)
        return replaced(self, {"fcos": {"max_detections": count, "candidates_per_level": candidates}})


@dataclass(frozen=True, kw_only=True)
class FasterRCNNConfig(ModelConfig):
    """A Faster R-CNN's settings."""

    family = "faster_rcnn"
    detection_field = "roi"

    rpn: RPNConfig = field(default_factory=RPNConfig)
    roi: RoIConfig = field(default_factory=RoIConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.roi.pooling == "pool" and self.body.has_pyramid:
            raise ValueError(f"RoIPool takes a single level: the pyramid of {self.backbone} needs pooling='align'")
        for name, stage in (("rpn", self.rpn), ("roi", self.roi)):
            if stage.low > stage.high:
                raise ValueError(f"{name}.low cannot exceed {name}.high, got {stage.low} and {stage.high}")
        if len(self.rpn.anchor_sizes) != len(self.strides):
            raise ValueError(
                f"on {self.backbone} the RPN has levels at strides {self.strides}, so rpn.anchor_sizes needs "
                f"{len(self.strides)} equally long tuples, one per level, got {self.rpn.anchor_sizes}"
            )
        if not self.rpn.cell_anchors(self.strides)[0]:
            raise ValueError("rpn.anchor_sizes and rpn.anchor_ratios cannot be empty")

    @property
    def strides(self) -> tuple[int, ...]:
        """A pyramid gets one more level, which only the RPN reads."""
        strides = self.body.strides
        return (*strides, 2 * strides[-1]) if self.body.has_pyramid else strides

    def with_max_detections(self, count: int) -> Self:
        rpn = {
            "test_pre_nms": max(self.rpn.test_pre_nms, _ANCHORS_PER_OBJECT * count),
            "test_post_nms": max(self.rpn.test_post_nms, _PROPOSALS_PER_DETECTION * count),
        }
        return replaced(self, {"rpn": rpn, "roi": {"max_detections": count}})


FAMILIES: tuple[type[ModelConfig], ...] = (FCOSModelConfig, FasterRCNNConfig)


def sets_fcos_rule(options: Mapping[str, Any]) -> bool:
    """Whether any of these model options has a meaning only under FCOS's own assignment and losses."""
    return "centerness" in options or any(name in options.get("fcos", ()) for name in (*_FCOS_RULE, "centerness_tower"))


def config_from_dict(values: Mapping[str, Any]) -> ModelConfig:
    """Undo `to_dict`. A field that is absent takes its class's default, never that of the named variant."""
    values = {"pixel_range": "stretch", **values}  # as models were trained before configs had this field
    if values.get("dense"):
        values = {**values, "dense": DenseHeadConfig.from_dict(values["dense"])}
    for family in FAMILIES:
        if family.detection_field in values:
            return replaced(family(name="", num_classes=1), values)
    raise ValueError(f"a model's config needs one of {', '.join(family.detection_field for family in FAMILIES)}")
