"""`RoIHeads` and its pooling. Masks and keypoints keep torchvision's losses, on tridet's samples and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision.ops
from torch import Tensor, nn
from torchvision.models.detection import roi_heads as stock_heads
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from tridet import ops
from tridet.core.precision import widen
from tridet.core.structures import Batch, Detections, Proposals, pad_rows, upload
from tridet.detection import stock
from tridet.detection.roi_head import box_detections, sample_proposals
from tridet.fusion.swap import Swapped, can_bypass
from tridet.ops.rois.multiscale_roi_module import pool_named_maps
from tridet.patch.torchvision.inputs import Inputs, targets_of
from tridet.patch.torchvision.instances import decoded_keypoints
from tridet.patch.torchvision.parts import declines, find_custom_part, is_ready
from tridet.patch.torchvision.rpn import SAMPLING_PARTS, unpadded
from tridet.patch.torchvision.stages import Maps, run_stage
from tridet.patch.torchvision.transform import Dicts, Sizes
from tridet.runtime.replay import is_replayed
from tridet.runtime.torch_internals import child_modules

_HEADS = (TwoMLPHead, FastRCNNConvFCHead, FastRCNNPredictor, Conv2dNormActivation)
_LAYERS = (nn.Linear, nn.Conv2d, nn.ReLU, nn.Flatten, nn.BatchNorm2d, FrozenBatchNorm2d)


def _is_row_wise(module: nn.Module) -> bool:
    """Whether it gives each RoI a result that no other RoI changes, and nothing else sees the RoIs."""
    if isinstance(module, nn.BatchNorm2d) and (module.training or module.running_mean is None):
        return False
    children = (child for child in child_modules(module).values() if child is not None)
    return all(map(_is_row_wise, children)) and can_bypass(module, *_HEADS, *_LAYERS)


class Regions(NamedTuple):
    """How far the heads have come without reading the device. What they no longer need is left out."""

    features: Maps
    proposals: Proposals | None = None
    samples: ops.Samples | None = None
    pooled: Tensor | None = None  # the samples' features, with padding
    losses: Maps | None = None  # the box head's
    detections: Detections | None = None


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
        if self.training:
            self.check_targets(targets)
        batch = inputs.batch(proposals[0])  # the heads never look at its images
        regions = self.begin(features, pad_proposals(proposals), batch, inputs.extent, self.takes_padding())
        return self.finish(regions, inputs)

    def has_instances(self) -> bool:
        return self.has_mask() or self.has_keypoint()

    def takes_padding(self) -> bool:
        """Whether rows of padding would go unseen. Live batch norm, a hook or a custom module would see them."""
        is_row_wise = _is_row_wise(self.box_head) and _is_row_wise(self.box_predictor)
        return is_row_wise and is_ready(self.box_roi_pool, FastMultiScaleRoIAlign)

    def begin(self, features: Maps, proposals: Proposals, batch: Batch, extent: Sizes, takes_padding: bool) -> Regions:
        """All of `forward` that reads nothing from the device, for padded proposals."""
        maps = features if self.has_instances() else {}
        if not self.training:
            if not takes_padding or (proposals.counts.is_cpu and not is_replayed()):  # a CPU reads for nothing
                return Regions(features, proposals)
            pooled = pool_named_maps(self.box_roi_pool, features, proposals.boxes, extent, counts=proposals.counts)
            return Regions(maps, detections=self._detect(self._predict(pooled), proposals, batch.image_sizes))
        samples = sample_proposals(proposals, targets_of(batch), stock.roi_config(self), first_label=1)
        if not (takes_padding or (is_replayed() and is_ready(self.box_roi_pool, FastMultiScaleRoIAlign))):
            return Regions(features, samples=samples)
        pooled = pool_named_maps(self.box_roi_pool, features, samples.boxes, extent, counts=samples.counts)
        if takes_padding:
            return Regions(maps, samples=samples if maps else None, losses=self._box_losses((pooled, samples)))
        return Regions(maps, samples=samples, pooled=pooled)

    def finish(self, regions: Regions, inputs: Inputs, detector: nn.Module | None = None) -> tuple[Dicts, Maps]:
        """The rest of `forward`. Given the `detector`, its graphs serve where they can."""
        if self.training:
            return [], self._finish_losses(regions, inputs, detector)
        return self._finish_detections(regions, inputs, detector), {}

    def _finish_detections(self, regions: Regions, inputs: Inputs, detector: nn.Module | None) -> Dicts:
        features, proposals, detections = regions.features, regions.proposals, regions.detections
        if proposals is not None:
            counts = proposals.counts.tolist()
            pooled = self.box_roi_pool(features, unpadded(proposals.boxes, counts), inputs.image_shapes)
            outputs = self._predict_and_pad(pooled, counts, proposals.boxes.shape[1])
            detections = self._detect(outputs, proposals, inputs.sizes)
        assert detections is not None
        results = [{key: image[key] for key in ("boxes", "labels", "scores")} for image in detections.to_list()]
        if not self.has_instances():
            return results
        return self._run_branches(detector, lambda maps: self._add_instances(maps, results, inputs), features)

    def _finish_losses(self, regions: Regions, inputs: Inputs, detector: nn.Module | None) -> Maps:
        samples, losses = regions.samples, regions.losses or {}
        if samples is None:
            return losses
        counts, positives = inputs.read(samples.counts, samples.positives)
        losses = losses or self._unpadded_box_losses(regions, samples, counts, inputs, detector)
        if not self.has_instances():
            return losses
        boxes, matches = unpadded(samples.boxes, positives), unpadded(samples.matches, positives)
        branches = partial(self._instance_losses, boxes=boxes, matches=matches, inputs=inputs)
        return losses | self._run_branches(detector, branches, regions.features)

    def _run_branches(self, detector: nn.Module | None, work: Callable[[Maps], Any], features: Maps) -> Any:
        """The mask and keypoint branches are never replayed. As a stage they are reported, and may drop graphs."""
        stage = "roi_heads.mask_head" if self.has_mask() else "roi_heads.keypoint_head"
        return run_stage(detector, stage, work, features, obstacle="the number of objects changes from call to call")

    def _predict(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        return self.box_predictor(self.box_head(pooled))

    def _predict_and_pad(self, pooled: Tensor, counts: list[int], length: int) -> tuple[Tensor, Tensor]:
        """Class logits and deltas with `length` rows an image, from pooled rows that have no padding."""
        logits, deltas = (pad_rows(rows.split(counts), length).flatten(0, 1) for rows in self._predict(pooled))
        return logits, deltas

    def _detect(self, outputs: tuple[Tensor, Tensor], proposals: Proposals, image_sizes: Tensor) -> Detections:
        return box_detections(*outputs, proposals, image_sizes, stock.roi_config(self), first_label=1)

    def _box_losses(self, pooled_samples: tuple[Tensor, ops.Samples]) -> Maps:
        pooled, samples = pooled_samples
        return ops.roi_loss(*self._predict(pooled), samples)

    def _unpadded_box_losses(
        self, regions: Regions, samples: ops.Samples, counts: list[int], inputs: Inputs, detector: nn.Module | None
    ) -> Maps:
        """For a box head that must not see padding. There usually is none, and then a graph can serve."""
        pooled, length = regions.pooled, samples.boxes.shape[1]
        if pooled is None:
            pooled = self.box_roi_pool(regions.features, unpadded(samples.boxes, counts), inputs.image_shapes)
        if min(counts) == length:
            return run_stage(detector, "roi_heads.box_head", self._box_losses, (pooled, samples))
        if regions.pooled is not None:
            pooled = torch.cat(pooled.split([rows for count in counts for rows in (count, length - count)])[::2])

        def losses(pooled: Tensor) -> Maps:
            return ops.roi_loss(*self._predict_and_pad(pooled, counts, length), samples)

        return run_stage(detector, "roi_heads.box_head", losses, pooled, obstacle="an image had too few proposals")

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
            decoded = decoded_keypoints(self._branch("keypoint", features, boxes, inputs), boxes)
            for result, keypoints, scores in zip(results, *decoded):
                result["keypoints"], result["keypoints_scores"] = keypoints, scores
        return results
