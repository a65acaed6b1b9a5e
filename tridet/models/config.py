"""Everything that defines a detector except its weights, and the named variants."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from tridet.detection.roi_head import RoIConfig
from tridet.detection.rpn import RPNConfig
from tridet.fcos_config import FCOSConfig

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnext101_64x4d")
Pretrained = bool | str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str
    num_classes: int
    backbone: str = "resnet50"
    frozen_norm: bool = False  # batch norm keeps its statistics, scales and shifts
    norm_eps: float = 1e-5
    frozen_stages: int = 0  # leading stages that do not train; the stem is the first
    fpn_channels: int = 256
    min_size: int = 800  # what loaders resize an image's shorter side to; the model itself takes any size
    max_size: int = 1333  # unless its longer side would exceed this
    size_multiple: int = 32  # the input is padded to a multiple of this
    image_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    image_std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        for name in ("num_classes", "fpn_channels", "min_size", "max_size", "size_multiple"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, got {getattr(self, name)!r}")
        if self.backbone not in (*RESNETS, "vgg16"):
            raise ValueError(f"backbone must be vgg16 or one of {RESNETS}, got {self.backbone!r}")
        if not 0 <= self.frozen_stages <= 5:
            raise ValueError(f"frozen_stages must be from 0 to 5, got {self.frozen_stages}")

    @property
    def strides(self) -> tuple[int, ...]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold, which `config_from_dict` reads back."""
        return dataclasses.asdict(self)


@dataclass(frozen=True, kw_only=True)
class FCOSModelConfig(ModelConfig):
    fcos: FCOSConfig = field(default_factory=FCOSConfig)
    tower_depth: int = 4
    group_norm: bool = True
    centerness: bool = True
    single_level: int | None = None  # predict from the pyramid level of this stride alone

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone not in RESNETS:
            raise ValueError(f"FCOS needs one of the backbones {RESNETS}, got {self.backbone!r}")
        if self.single_level not in (None, 8, 16, 32):
            raise ValueError(f"single_level must be a stride of 8, 16 or 32, got {self.single_level!r}")
        if self.group_norm and self.fpn_channels % 32:
            raise ValueError(f"GroupNorm needs fpn_channels to be a multiple of 32, got {self.fpn_channels}")

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.single_level,) if self.single_level else (8, 16, 32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class FasterRCNNConfig(ModelConfig):
    rpn: RPNConfig = field(default_factory=RPNConfig)
    roi: RoIConfig = field(default_factory=RoIConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.roi.pooling == "pool" and len(self.strides) > 1:
            raise ValueError("RoIPool takes a single level: a ResNet's pyramid needs pooling='align'")

    @property
    def strides(self) -> tuple[int, ...]:
        return (16,) if self.backbone == "vgg16" else (4, 8, 16, 32, 64)


_TINY = {"backbone": "resnet18", "fpn_channels": 64, "min_size": 240, "max_size": 320}
_VARIANTS: dict[str, dict[str, Any]] = {
    "fcos_tiny": _TINY,
    "fcos_resnet50": {},
    "fcos_resnet101": {"backbone": "resnet101"},
    "fcos_resnext101_64x4d": {"backbone": "resnext101_64x4d"},
    "faster_rcnn_tiny": {
        **_TINY,
        "rpn": RPNConfig(
            anchor_sizes=((16,), (32,), (64,), (128,), (256,)),
            locations="cell",
            train_pre_nms=500,
            train_post_nms=500,
            test_pre_nms=500,
            test_post_nms=500,
        ),
        "roi": RoIConfig(width=256, samples=128, aligned=True),
    },
    "faster_rcnn_resnet50": {},
    # Ren et al., NeurIPS 2015
    "faster_rcnn_vgg16": {
        "backbone": "vgg16",
        "min_size": 600,
        "max_size": 1000,
        "size_multiple": 1,
        "rpn": RPNConfig(
            anchor_sizes=((128, 256, 512),),
            locations="cell",
            ignore_border=True,
            train_pre_nms=12000,
            test_pre_nms=6000,
            test_post_nms=300,
        ),
        "roi": RoIConfig(pooling="pool", width=4096, dropout=0.5, samples=128, beta=1.0, nms_threshold=0.3),
    },
}
NAMES = tuple(_VARIANTS)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, (list, tuple)) else value


def _changed(config: Any, changes: Mapping[str, Any]) -> Any:
    """`dataclasses.replace`, in which a dict changes some fields of a nested config."""
    known, values = [entry.name for entry in dataclasses.fields(config)], {}
    for name, value in changes.items():
        if name not in known:
            hint = difflib.get_close_matches(str(name), known, 1) or known
            raise ValueError(f"{type(config).__name__} has no field {name!r}; try {', '.join(hint)}")
        current = getattr(config, name)
        if dataclasses.is_dataclass(current) and not isinstance(value, (Mapping, type(current))):
            raise TypeError(f"{name} must be a {type(current).__name__} or a dict of its fields, got {value!r}")
        values[name] = _changed(current, value) if isinstance(value, Mapping) else _as_tuples(value)
    return dataclasses.replace(config, **values)


def configure(
    name: str, num_classes: int, pretrained_backbone: Pretrained = False, preset: str | None = None, **overrides: Any
) -> ModelConfig:
    """The config that `build` would use for the same arguments."""
    if name not in _VARIANTS:
        raise ValueError(f"there is no model {name!r}; choose from {', '.join(NAMES)}")
    values = {**_VARIANTS[name], "name": name, "num_classes": num_classes}
    if pretrained_backbone:
        values |= {"frozen_norm": True, "frozen_stages": 2}
    if name.startswith("fcos"):
        return _changed(FCOSModelConfig(**values, fcos=FCOSConfig.preset(preset or "improved")), overrides)
    if preset is not None:
        raise ValueError(f"presets such as {preset!r} are FCOS's; {name} has none")
    return _changed(FasterRCNNConfig(**values), overrides)


def config_from_dict(values: Mapping[str, Any]) -> ModelConfig:
    """Undo `to_dict`. A field that is absent takes its class's default, never that of the named variant."""
    family = FCOSModelConfig if "fcos" in values else FasterRCNNConfig
    return _changed(family(name="", num_classes=1), values)
