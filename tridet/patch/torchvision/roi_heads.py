"""`RoIHeads` and its pooling. Masks and keypoints keep torchvision's losses, on tridet's samples and pooling."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torchvision.ops
from torch import Tensor, nn
from torchvision.models.detection import roi_heads as stock_heads
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from tridet import ops
from tridet.core.precision import widen
from tridet.core.structures import Proposals, pad_rows, upload
from tridet.detection import stock
from tridet.detection.roi_head import box_detections, sample_proposals
from tridet.fusion.swap import Swapped, can_bypass
from tridet.ops.rois.multiscale_roi_module import pool_named_maps
from tridet.patch.torchvision.inputs import Inputs
from tridet.patch.torchvision.parts import declines, find_custom_part, is_ready
from tridet.patch.torchvision.rpn import SAMPLING_PARTS, unpadded
from tridet.patch.torchvision.transform import Dicts, Sizes

Maps = dict[str, Tensor]


class FastMultiScaleRoIAlign(Swapped, torchvision.ops.MultiScaleRoIAlign):
    why_left_alone = find_custom_part

    def forward(self, x: Maps, boxes: list[Tensor], image_shapes: Sizes) -> Tensor:
        if declines(self):
            return super().forward(x, boxes, image_shapes)
        return pool_named_maps(self, x, boxes, image_shapes)


def pad_proposals(proposals: Sequence[Tensor]) -> Proposals:
    counts = [len(boxes) for boxes in proposals]
    boxes = widen(pad_rows(proposals, max(1, *counts)).detach())
    return Proposals(boxes, boxes.new_ones(boxes.shape[:2]), upload(counts, torch.int64, boxes.device))


class FastRoIHeads(Swapped, stock_heads.RoIHeads):
    def why_left_alone(self) -> str | None:
        if self.proposal_matcher.__dict__.get("allow_low_quality_matches"):
            return "its proposal_matcher allows low-quality matches"
        return find_custom_part(self, SAMPLING_PARTS)

    def forward(
        self, features: Maps, proposals: list[Tensor], image_shapes: Sizes, targets: Dicts | None = None
    ) -> tuple[Dicts, Maps]:
        if declines(self):
            return super().forward(features, proposals, image_shapes, targets)
        inputs = Inputs(image_shapes, targets if self.training else None, proposals[0].device)
        return self.run(features, pad_proposals(proposals), inputs, self.takes_padding())

    def takes_padding(self) -> bool:
        """Whether rows of padding would go unseen. Batch norm, a hook or a custom module would see them."""
        head, predictor = self.box_head, self.box_predictor
        return (
            is_ready(self.box_roi_pool, FastMultiScaleRoIAlign)
            and can_bypass(head, TwoMLPHead)
            and can_bypass(predictor, FastRCNNPredictor)
            and all(can_bypass(layer, nn.Linear) for layer in (*head.children(), *predictor.children()))
            and not (self.training and (self.has_mask() or self.has_keypoint()))
        )

    def run(self, features: Maps, proposals: Proposals, inputs: Inputs, takes_padding: bool) -> tuple[Dicts, Maps]:
        """`forward`, for padded proposals."""
        config = stock.roi_config(self)
        if not self.training:
            padded = takes_padding and not proposals.counts.is_cpu  # a CPU reads the counts for nothing
            rows = proposals.counts if padded else proposals.counts.tolist()
            outputs = self._predict(features, proposals.boxes, rows, inputs)
            detections = box_detections(*outputs, proposals, inputs.sizes, config, first_label=1).to_list()
            results = [{key: image[key] for key in ("boxes", "labels", "scores")} for image in detections]
            return self._add_instances(features, results, inputs), {}
        self.check_targets(inputs.targets)
        samples = sample_proposals(proposals, inputs.padded, config, first_label=1)
        if takes_padding:
            return [], ops.roi_loss(*self._predict(features, samples.boxes, samples.counts, inputs), samples)
        counts, positives = inputs.read(samples.counts, samples.positives)
        losses = ops.roi_loss(*self._predict(features, samples.boxes, counts, inputs), samples)
        objects = unpadded(samples.boxes, positives), unpadded(samples.matches, positives)
        return [], losses | self._instance_losses(features, *objects, inputs)

    def _predict(
        self, features: Maps, boxes: Tensor, counts: Tensor | list[int], inputs: Inputs
    ) -> tuple[Tensor, Tensor]:
        """Class logits and deltas, with a row for each of the [B, R, 4] boxes. A list of counts skips the padding."""
        if isinstance(counts, Tensor):
            pooled = pool_named_maps(self.box_roi_pool, features, boxes, inputs.extent, counts=counts)
            return self.box_predictor(self.box_head(pooled))
        pooled = self.box_roi_pool(features, unpadded(boxes, counts), inputs.image_shapes)
        outputs = self.box_predictor(self.box_head(pooled))
        logits, deltas = (pad_rows(rows.split(counts), boxes.shape[1]).flatten(0, 1) for rows in outputs)
        return logits, deltas

    def _branch(self, name: str, features: Maps, boxes: list[Tensor], inputs: Inputs) -> Tensor:
        pool, head, predictor = (getattr(self, f"{name}_{part}") for part in ("roi_pool", "head", "predictor"))
        return predictor(head(pool(features, boxes, inputs.image_shapes)))

    def _instance_losses(self, features: Maps, boxes: list[Tensor], matches: list[Tensor], inputs: Inputs) -> Maps:
        losses, targets = {}, inputs.targets or []
        if self.has_mask():
            masks, labels = ([target[key] for target in targets] for key in ("masks", "labels"))
            logits = self._branch("mask", features, boxes, inputs)
            losses["loss_mask"] = stock_heads.maskrcnn_loss(logits, boxes, masks, labels, matches)
        if self.has_keypoint():
            logits, keypoints = self._branch("keypoint", features, boxes, inputs), [t["keypoints"] for t in targets]
            losses["loss_keypoint"] = stock_heads.keypointrcnn_loss(logits, boxes, keypoints, matches)
        return losses

    def _add_instances(self, features: Maps, results: Dicts, inputs: Inputs) -> Dicts:
        boxes, labels = ([result[key] for result in results] for key in ("boxes", "labels"))
        if self.has_mask():
            masks = stock_heads.maskrcnn_inference(self._branch("mask", features, boxes, inputs), labels)
            for result, image_masks in zip(results, masks):
                result["masks"] = image_masks
        if self.has_keypoint():
            decoded = stock_heads.keypointrcnn_inference(
                widen(self._branch("keypoint", features, boxes, inputs)), boxes
            )
            for result, keypoints, scores in zip(results, *decoded):
                result["keypoints"], result["keypoints_scores"] = keypoints, scores
        return results
