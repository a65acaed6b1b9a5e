"""A detector on one batch, and the settings that can change after training."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tridet.core.structures import Batch, Detections
from tridet.inference.tiles import with_tile_size
from tridet.models.detector import Detector
from tridet.runtime.devices import Precision, autocast, compute_dtype, device_of
from tridet.runtime.graphs import Compiled, CudaGraphs
from tridet.runtime.settings import FRACTION, NOT_NEGATIVE, POSITIVE, checked, replaced


@dataclass(frozen=True)
class Adjustments:
    """What can change on a trained model. None keeps the model's own."""

    min_size: int | None = field(default=None, metadata=POSITIVE | {"help": "images' short side, in pixels"})
    max_size: int | None = field(default=None, metadata=POSITIVE | {"help": "the limit on their long side"})
    max_detections: int | None = field(default=None, metadata=POSITIVE | {"help": "the most boxes in an image or tile"})
    score_threshold: float | None = field(default=None, metadata=FRACTION | {"help": "what a candidate must exceed"})
    nms_threshold: float | None = field(default=None, metadata=FRACTION | {"help": "the IoU that suppresses a box"})
    pixel_range: tuple[int, int] | None = field(default=None, metadata={"help": "16-bit values that become 0 and 255"})
    tile_size: int | None = field(
        default=None, metadata=NOT_NEGATIVE | {"help": "run in tiles of this many of the image's pixels; 0 for none"}
    )
    agnostic_nms: bool | None = field(default=None, metadata={"help": "NMS across classes: one label for an object"})

    def applied_to(self, model: Detector) -> Detector:
        """A detector that shares the model's weights. The model itself does not change."""
        config = model.config if self.tile_size is None else with_tile_size(model.config, self.tile_size)
        config = config.with_size(self.min_size, self.max_size)
        if self.agnostic_nms is not None:
            config = replaced(config, {"agnostic_nms": self.agnostic_nms})
        if self.max_detections is not None:
            config = config.with_max_detections(self.max_detections)
        thresholds = {name: value for name, value in vars(self).items() if "threshold" in name and value is not None}
        pixel_range = self.pixel_range or config.pixel_range
        config = replaced(config, {config.detection_field: thresholds, "pixel_range": pixel_range})
        if config != model.config:
            model = copy.copy(model)
            model.config = config
        return model


def adjusted(model: Detector, options: Mapping[str, Any]) -> Detector:
    """The model with these fields of `Adjustments`, which are checked."""
    return Adjustments(**checked(options, Adjustments)).applied_to(model)


class InferenceStep:
    """`step(batch)` is `model.predict(batch)`, with the options of `TrainStep`.

    A captured step may hold weights that were derived from the model's: after those change, make a new step.
    """

    def __init__(
        self, model: Detector, *, precision: Precision = "auto", compile: bool = False, capture: bool = False
    ) -> None:
        self.device = device_of(model)
        self.dtype = compute_dtype(precision, self.device)
        self._predict = Compiled(model.predict) if compile else model.predict
        self._graphs: CudaGraphs[Batch, Detections] | None = CudaGraphs(self.device) if capture else None

    def __call__(self, batch: Batch) -> Detections:
        batch = batch._replace(targets=None)
        if self._graphs is None:
            return self._run(batch.to(self.device, non_blocking=True))
        return self._graphs.run(self._run, batch)

    def _run(self, batch: Batch) -> Detections:
        with autocast(self.device, self.dtype):
            return self._predict(batch)
