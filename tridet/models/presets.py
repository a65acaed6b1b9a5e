"""The presets of the FCOS models: FCOS's own conventions, and heads that train by its descendants' rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tridet.core import fcos_config
from tridet.core.dense_config import DenseConfig, make_assigner
from tridet.core.fcos_config import FCOSConfig
from tridet.ops.dense.inputs import LEAST_SIGNED_BINS, MOST_BINS
from tridet.runtime.settings import NOT_NEGATIVE


@dataclass(frozen=True, kw_only=True)
class DenseHeadConfig(DenseConfig):
    """A head that predicts each side as a distribution over `bins` whole strides, and the gains of its losses."""

    bins: int = field(default=17, metadata={"ge": 2, "le": MOST_BINS})
    class_gain: float = field(default=1.0, metadata=NOT_NEGATIVE)
    box_gain: float = field(default=2.0, metadata=NOT_NEGATIVE)
    distribution_gain: float = field(default=0.25, metadata=NOT_NEGATIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.locations != "cell" or self.l1_loss or getattr(self.assigner, "one_to_one", False):
            raise ValueError("the FCOS models need dense.locations='cell', and have no l1_loss or one_to_one head")
        if self.full_reach and self.bins < LEAST_SIGNED_BINS:
            raise ValueError(f"dense.full_reach needs at least {LEAST_SIGNED_BINS} bins, got {self.bins}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> DenseHeadConfig:
        """Undo `dataclasses.asdict`."""
        return cls(**{**values, "assigner": make_assigner(**values["assigner"])})


DENSE_PRESETS = {
    "task_aligned": DenseHeadConfig(
        **vars(DenseConfig.yolo(full_reach=True)), bins=16, class_gain=2.0, box_gain=7.5, distribution_gain=1.5
    ),
    "atss": DenseHeadConfig(**vars(DenseConfig.gfl(locations="cell", full_reach=True))),
    "dynamic_k": DenseHeadConfig(**vars(DenseConfig.rtmdet(locations="cell", full_reach=True))),
}
PRESETS = (*fcos_config.PRESETS, *DENSE_PRESETS)


def preset_fields(name: str) -> dict[str, Any]:
    """The fields of `FCOSModelConfig` that a preset sets."""
    if name not in PRESETS:
        raise ValueError(f"the FCOS preset must be one of {PRESETS}, got {name!r}")
    if name not in DENSE_PRESETS:
        return {"fcos": FCOSConfig.preset(name)}
    fcos = FCOSConfig(learn_scales=False, sqrt_score=False)
    if name == "task_aligned":  # YOLOv8's NMS. Cross-entropy leaves far lower scores than a focal loss does.
        fcos = replace(fcos, nms_threshold=0.7, score_threshold=0.01)
    return {"dense": DENSE_PRESETS[name], "centerness": False, "tower_depth": 2, "fcos": fcos}
