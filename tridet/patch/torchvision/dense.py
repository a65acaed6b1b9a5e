"""FCOS and RetinaNet. Their heads' outputs stay where the convolutions put them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torchvision.models.detection import _utils, fcos, retinanet

from tridet import ops
from tridet.core.structures import Batch, Detections
from tridet.detection import stock
from tridet.detection.dense import fcos_detections, retinanet_detections
from tridet.fusion.executor.network import Network
from tridet.fusion.heads import fcos_outputs, read_fcos_head, read_retinanet_head, retinanet_outputs
from tridet.fusion.swap import Swapped
from tridet.patch.torchvision.anchors import FastAnchorGenerator
from tridet.patch.torchvision.inputs import prepare, targets_of
from tridet.patch.torchvision.parts import declines, find_custom_part
from tridet.patch.torchvision.stages import Maps, Staged, note_unstaged, run_network
from tridet.patch.torchvision.transform import Dicts

_FCOS_PARTS = {
    "anchor_generator": FastAnchorGenerator,
    "box_coder": _utils.BoxLinearCoder,
    "head": fcos.FCOSHead,
    "head.box_coder": _utils.BoxLinearCoder,
    "head.classification_head": fcos.FCOSClassificationHead,
    "head.regression_head": fcos.FCOSRegressionHead,
}
_RETINANET_PARTS = {
    "anchor_generator": FastAnchorGenerator,
    "box_coder": _utils.BoxCoder,
    "proposal_matcher": _utils.Matcher,
    "head": retinanet.RetinaNetHead,
    "head.classification_head": retinanet.RetinaNetClassificationHead,
    "head.regression_head": retinanet.RetinaNetRegressionHead,
    "head.regression_head.box_coder": _utils.BoxCoder,
}


def _forward(
    model: FastFCOS | FastRetinaNet, images: Sequence[Tensor], targets: Dicts | None, stock_forward: Callable[..., Any]
) -> dict[str, Tensor] | Dicts:
    is_left_alone = declines(model)
    note_unstaged(model, is_left_alone)
    if is_left_alone:
        return stock_forward(images, targets)
    batch, inputs = prepare(model, images, targets, labels=range(model.head.classification_head.num_classes))
    if model.training:
        inputs.read()
    result = run_network(model, batch, model.run)
    if isinstance(result, dict):  # the losses
        return result
    return model.transform.postprocess(result.to_list(), inputs.image_shapes, [image.shape[-2:] for image in images])


class FastFCOS(Staged, Swapped, fcos.FCOS):
    def why_left_alone(self) -> str | None:
        if reason := find_custom_part(self, _FCOS_PARTS) or self.anchor_generator.why_left_alone():
            return reason
        if not (self.box_coder.normalize_by_size and self.head.box_coder.normalize_by_size):
            return "its distances are not in strides"
        squares = [((-size / 2, -size / 2, size / 2, size / 2),) for size in self._anchor_sizes()]
        return None if squares == self.anchor_generator.cells() else "its anchors are not one square per location"

    def _anchor_sizes(self) -> list[float]:
        return [2 * right for (_, _, right, _), *_ in self.anchor_generator.cells()]

    def networks(self) -> list[Network]:
        return [] if self.why_left_alone() else read_fcos_head(self.head, "box", relu=True).networks()

    def forward(self, images: list[Tensor], targets: Dicts | None = None) -> dict[str, Tensor] | Dicts:
        return _forward(self, images, targets, super().forward)

    def run(self, batch: Batch, maps: Maps) -> dict[str, Tensor] | Detections:
        features = list(maps.values())
        heads = fcos_outputs(self.head, features, relu=True)
        strides = list(map(int, self._anchor_sizes()))
        config, padded_size = stock.fcos_config(self, strides), batch.images.shape[2:]
        if self.training:
            return ops.fcos_loss(*heads, targets_of(batch), strides, config, padded_size=padded_size, in_strides=True)
        return fcos_detections(*heads, batch.image_sizes, strides, config, padded_size=padded_size, in_strides=True)


class FastRetinaNet(Staged, Swapped, retinanet.RetinaNet):
    def why_left_alone(self) -> str | None:
        return find_custom_part(self, _RETINANET_PARTS) or self.anchor_generator.why_left_alone()

    def networks(self) -> list[Network]:
        return [] if self.why_left_alone() else read_retinanet_head(self.head).networks()

    def forward(self, images: list[Tensor], targets: Dicts | None = None) -> dict[str, Tensor] | Dicts:
        return _forward(self, images, targets, super().forward)

    def run(self, batch: Batch, maps: Maps) -> dict[str, Tensor] | Detections:
        features = list(maps.values())
        regressor = self.head.regression_head
        matcher = self.proposal_matcher
        logits, deltas = retinanet_outputs(self.head, features)
        anchors = self.anchor_generator.shared(batch.images, features)
        if self.training:
            thresholds = matcher.high_threshold, matcher.low_threshold, matcher.allow_low_quality_matches
            matches = ops.match_boxes(anchors, targets_of(batch), *thresholds)
            coding = regressor._loss_type, regressor.box_coder.weights
            return ops.retinanet_loss(logits, deltas, anchors, matches, targets_of(batch), *coding)
        return retinanet_detections(
            *(logits, deltas, anchors, batch.image_sizes),
            score_threshold=self.score_thresh,
            candidates_per_level=self.topk_candidates,
            nms_threshold=self.nms_thresh,
            max_detections=self.detections_per_img,
            weights=self.box_coder.weights,
        )
