"""One of tridet's detectors inside SAHI, as the peer for tiles. Importing this needs `pip install sahi`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

import tridet
from tridet.inference.tiles import OVERLAP_DIVISOR, input_side
from tridet.models import Detector


class _Wrapped(DetectionModel):
    def set_model(self, model: Detector, **_: Any) -> None:
        self.model = model

    def perform_inference(self, image: NDArray[np.uint8]) -> None:
        self.perform_batch_inference([image])

    def perform_batch_inference(self, images: list[NDArray[np.uint8]]) -> None:
        side = input_side(self.model.config)  # so that the network sees the same pixels as in tridet's tiles
        options = {"min_size": side, "max_size": side, "max_detections": self.model.config.max_detections}
        self._original_predictions = tridet.detect(self.model, images, tile_size=0, batch_size=len(images), **options)

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = None, full_shape_list: Any = None
    ) -> None:
        shifts = np.reshape(shift_amount_list, (-1, 2)).tolist()
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(bbox=box, category_id=label, category_name=str(label), score=score, shift_amount=shift)
                for box, score, label in zip(*(result[key].tolist() for key in ("boxes", "scores", "labels")))
            ]
            for result, shift in zip(self._original_predictions, shifts)
        ]


def sahi_detect(model: Detector, image: NDArray[np.uint8], tile_size: int, **options: Any) -> NDArray[np.float64]:
    """[N, 6]: xywh, score and label. `options` are those of `get_sliced_prediction`."""
    overlap = 1 / OVERLAP_DIVISOR
    result = get_sliced_prediction(
        image,
        _Wrapped(model=model, confidence_threshold=0.0, device="cpu"),  # the detector stays on its own device
        slice_height=tile_size,
        slice_width=tile_size,
        overlap_height_ratio=overlap,
        overlap_width_ratio=overlap,
        **{"batch_size": 4, "verbose": 0, "force_postprocess_type": True} | options,
    )
    rows = [[*each.bbox.to_xywh(), each.score.value, each.category.id] for each in result.object_prediction_list]
    return np.reshape(rows, (-1, 6))
