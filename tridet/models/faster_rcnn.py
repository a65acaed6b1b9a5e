"""Faster R-CNN: Ren et al., NeurIPS 2015, on one map or on a pyramid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.rpn import RPNHead

from tridet import ops
from tridet.core.structures import Batch, Proposals
from tridet.detection.roi_head import sample_proposals
from tridet.detection.rpn import rpn_losses, rpn_proposals
from tridet.fusion.rpn_head import RPNOutputs
from tridet.models.config import FasterRCNNConfig
from tridet.models.detector import Detector, evaluating, targets_of
from tridet.ops.detections.candidates import Candidates, roi_candidates


class RPN(nn.Module):
    def __init__(self, config: FasterRCNNConfig) -> None:
        super().__init__()
        self.config = config.rpn
        self.strides = config.strides
        self.cells = config.rpn.cell_anchors(config.strides)
        self.head = RPNHead(config.channels, len(self.cells[0]))

    def forward(self, features: Sequence[Tensor], padded_size: Sequence[int]) -> tuple[RPNOutputs, Tensor]:
        """The head's outputs, and their anchors."""
        shapes = [level.shape[2:] for level in features]
        steps = self.config.steps(shapes, self.strides, padded_size)
        anchors = ops.anchor_grid(self.cells, shapes, steps, features[0].device)
        return RPNOutputs(self.head, features, self.config.samples), anchors


class BoxHead(nn.Module):
    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.fc6 = nn.Linear(inputs, width)
        self.fc7 = nn.Linear(width, width)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        x = F.dropout(self.fc6(x.flatten(1)).relu(), self.dropout, self.training)
        return F.dropout(self.fc7(x).relu(), self.dropout, self.training)


class RoIHeads(nn.Module):
    def __init__(self, config: FasterRCNNConfig) -> None:
        super().__init__()
        self.config = config.roi
        self.strides = config.body.strides
        self.box_head = BoxHead(config.channels * config.roi.output_size**2, config.roi.width, config.roi.dropout)
        self.box_predictor = FastRCNNPredictor(config.roi.width, 1 + config.num_classes)
        if config.body.box_head_weights:  # the paper's small weights pass too little gradient to untrained layers
            for layer, deviation in ((self.box_predictor.cls_score, 0.01), (self.box_predictor.bbox_pred, 0.001)):
                nn.init.normal_(layer.weight, std=deviation)
                nn.init.zeros_(layer.bias)

    def forward(self, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Class logits and per-class deltas for [B, R, 4] boxes, as rows. Background comes first."""
        config, size = self.config, self.config.output_size
        if config.pooling == "pool":
            pooled = ops.padded_roi_pool(features[0], boxes, size, 1 / self.strides[0], counts=counts)
        else:
            levels = list(features[: len(self.strides)])
            pooled = ops.multiscale_roi_align(
                levels, boxes, size, self.strides, config.sampling_ratio, config.aligned, counts=counts
            )
        return self.box_predictor(self.box_head(pooled))


class FasterRCNN(Detector):
    """A two-stage detector: `model(batch)` gives its losses, and `model.predict(batch)` its detections."""

    config: FasterRCNNConfig
    background_rows = 1
    predictors = ("rpn.head.cls_logits", "rpn.head.bbox_pred", "roi_heads.box_predictor")
    class_keys = tuple(
        f"roi_heads.box_predictor.{layer}.{name}" for layer in ("cls_score", "bbox_pred") for name in ("weight", "bias")
    )

    def __init__(self, config: FasterRCNNConfig) -> None:
        super().__init__(config)
        self.rpn = RPN(config)
        self.roi_heads = RoIHeads(config)

    def forward(
        self,
        batch: Batch,
        process_group: ProcessGroup | None = None,
        part: Literal["both", "rpn", "detector"] = "both",
        proposals: Proposals | None = None,
    ) -> dict[str, Tensor]:
        """The losses of `ops.rpn_loss` and `ops.roi_loss`.

        Args:
            part: Whose losses to compute.
            proposals: For the detector to train on, in place of this model's own.
        """
        if part not in ("both", "rpn", "detector"):
            raise ValueError(f"part must be 'both', 'rpn' or 'detector', got {part!r}")
        features, padded_size = self.features(batch)
        targets, rpn, roi = targets_of(batch), self.config.rpn, self.config.roi
        outputs, anchors = self.rpn(features, padded_size)
        losses: dict[str, Tensor] = {}
        if part != "detector":
            per_cell = len(self.rpn.cells[0])
            losses = rpn_losses(outputs.at, anchors, per_cell, targets, batch.image_sizes, rpn, process_group)
        if part == "rpn":
            return losses
        if proposals is None:
            objectness, offsets = outputs.everywhere()
            proposals = rpn_proposals(objectness, offsets, anchors, batch.image_sizes, rpn, training=True)
        samples = sample_proposals(proposals, targets, roi)
        class_logits, deltas = self.roi_heads(features, samples.boxes, samples.counts)
        return {**ops.roi_loss(class_logits, deltas, samples, roi.beta, process_group), **losses}

    def propose(self, batch: Batch, limit: int | None = None) -> Proposals:
        """The RPN's best boxes: `limit` per image, or as many as inference uses."""
        with evaluating(self), torch.no_grad():
            return self._propose(batch, limit)[1]

    def _propose(self, batch: Batch, limit: int | None = None) -> tuple[list[Tensor], Proposals]:
        features, padded_size = self.features(batch)
        outputs, anchors = self.rpn(features, padded_size)
        rpn = self.config.rpn
        as_in_training = limit is not None and limit > rpn.test_post_nms  # training keeps more boxes before NMS
        objectness, deltas = outputs.everywhere()
        return features, rpn_proposals(objectness, deltas, anchors, batch.image_sizes, rpn, as_in_training, limit)

    def candidates(self, batch: Batch) -> Candidates:
        features, proposals = self._propose(batch)
        class_logits, deltas = self.roi_heads(features, proposals.boxes, proposals.counts)
        roi = self.config.roi
        return roi_candidates(class_logits, deltas, proposals, batch.image_sizes, roi.score_threshold, roi.weights)
