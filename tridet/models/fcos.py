"""FCOS: Tian et al., ICCV 2019."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torchvision.models.detection.fcos import FCOSClassificationHead, FCOSRegressionHead

from tridet import ops
from tridet.core.precision import widen
from tridet.core.structures import Batch
from tridet.detection.dense import fcos_candidates, initial_bin_logits
from tridet.fusion.heads import fcos_outputs
from tridet.models.config import FCOSModelConfig
from tridet.models.detector import Detector, targets_of
from tridet.models.presets import DenseHeadConfig
from tridet.ops.detections.candidates import Candidates

# A location's initial probability of being an object, over all classes. Plain cross-entropy does not damp easy
# negatives, so with FCOS's prior of 0.01 a class the background would dominate the loss for hundreds of steps.
_BCE_PRIOR = 2e-3


class Head(nn.Module):
    def __init__(self, config: FCOSModelConfig) -> None:
        super().__init__()
        channels = config.channels
        depth = config.tower_depth
        norm = None if config.group_norm else nn.Identity
        self.classification_head = FCOSClassificationHead(channels, 1, config.num_classes, depth, norm_layer=norm)
        self.regression_head = FCOSRegressionHead(channels, 1, depth, norm_layer=norm)
        for part in (self.classification_head, self.regression_head):
            part.conv = nn.Sequential(*[layer for layer in part.conv if not isinstance(layer, nn.Identity)])
        self.config = config.fcos
        self.scales = nn.Parameter(torch.ones(len(config.strides))) if config.fcos.learn_scales else None
        if not config.centerness:
            self.regression_head.bbox_ctrness = None
        self.has_bins = config.dense is not None
        if config.dense is not None:
            self._initialise_for_bins(channels, config.num_classes, config.dense)

    def _initialise_for_bins(self, channels: int, classes: int, dense: DenseHeadConfig) -> None:
        predictor = nn.Conv2d(channels, 4 * dense.bins, kernel_size=3, padding=1)
        nn.init.normal_(predictor.weight, std=0.01)
        predictor.bias = nn.Parameter(initial_bin_logits(dense.bins, dense.first_bin))
        self.regression_head.bbox_reg = predictor
        for layer in (*self.classification_head.conv, *self.regression_head.conv):
            if isinstance(layer, nn.Conv2d):  # weights as small as FCOS's are soon swamped by their first updates
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if dense.class_loss == "bce":
            nn.init.constant_(self.classification_head.cls_logits.bias, math.log(_BCE_PRIOR / classes))

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor] | None]:
        """Per-level class logits, distances or their bins' logits, and center-ness logits."""
        logits, distances, centerness = fcos_outputs(self, features, self.config.centerness_tower)
        if self.scales is not None:  # with dimensions, so that half-precision distances become float32
            distances = [level * scale for level, scale in zip(distances, self.scales.view(-1, 1, 1).unbind())]
        if self.has_bins:
            return logits, distances, centerness
        if self.config.distance_activation == "exp":
            return logits, [widen(level).exp() for level in distances], centerness
        return logits, [level.relu() for level in distances], centerness


class FCOS(Detector):
    """A one-stage detector: `model(batch)` gives its losses, and `model.predict(batch)` its detections."""

    config: FCOSModelConfig
    background_rows = 0
    predictors = (
        "head.classification_head.cls_logits",
        "head.regression_head.bbox_reg",
        "head.regression_head.bbox_ctrness",
    )
    class_keys = ("head.classification_head.cls_logits.weight", "head.classification_head.cls_logits.bias")

    def __init__(self, config: FCOSModelConfig) -> None:
        super().__init__(config)
        self.head = Head(config)
        self.in_strides = config.fcos.distance_activation == "relu"

    def forward(self, batch: Batch, process_group: ProcessGroup | None = None) -> dict[str, Tensor]:
        """The losses of `ops.fcos_loss`, or those of `ops.dense_loss` times their gains."""
        features, padded_size = self.features(batch)
        logits, distances, centerness = self.head(features)
        dense = self.config.dense
        if dense is not None:
            losses = ops.dense_loss(logits, distances, targets_of(batch), self.config.strides, dense, process_group)
            return {
                "classification": dense.class_gain * losses["classification"],
                "bbox_regression": dense.box_gain * losses["bbox_regression"],
                "distribution": dense.distribution_gain * losses["distribution"],
            }
        return ops.fcos_loss(
            logits,
            distances,
            centerness,
            targets_of(batch),
            self.config.strides,
            self.config.fcos,
            process_group,
            padded_size=padded_size,
            in_strides=self.in_strides,
        )

    def candidates(self, batch: Batch) -> Candidates:
        features, padded_size = self.features(batch)
        logits, distances, centerness = self.head(features)
        dense = self.config.dense
        if dense is not None:
            distances = ops.expected_distances(distances, dense.first_bin)
        return fcos_candidates(
            logits,
            distances,
            centerness,
            batch.image_sizes,
            self.config.strides,
            self.config.fcos,
            padded_size=padded_size,
            in_strides=self.in_strides,
            signed=dense is not None and dense.full_reach,
        )
