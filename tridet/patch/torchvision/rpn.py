"""`RegionProposalNetwork`."""

from __future__ import annotations

from torch import Tensor
from torchvision.models.detection import _utils
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork

from tridet.core.structures import Batch, Proposals
from tridet.detection import stock
from tridet.detection.rpn import rpn_losses, rpn_proposals
from tridet.fusion.executor.network import Network
from tridet.fusion.replaced import is_stock
from tridet.fusion.rpn_head import RPNOutputs, read_rpn_head
from tridet.fusion.swap import Swapped
from tridet.patch.torchvision.anchors import FastAnchorGenerator
from tridet.patch.torchvision.inputs import Inputs, targets_of
from tridet.patch.torchvision.parts import declines, find_custom_part
from tridet.patch.torchvision.transform import Dicts

SAMPLING_PARTS = {
    "box_coder": _utils.BoxCoder,
    "proposal_matcher": _utils.Matcher,
    "fg_bg_sampler": _utils.BalancedPositiveNegativeSampler,
}


def unpadded(boxes: Tensor, counts: list[int]) -> list[Tensor]:
    return [rows[:count] for rows, count in zip(boxes, counts)]


class FastRegionProposalNetwork(Swapped, RegionProposalNetwork):
    def why_left_alone(self) -> str | None:
        reason = find_custom_part(self, {**SAMPLING_PARTS, "anchor_generator": FastAnchorGenerator})
        if not is_stock("box_iou", self.box_similarity):
            return "its box_similarity is custom"
        return reason or self.anchor_generator.why_left_alone()

    def networks(self) -> list[Network]:
        head = None if self.why_left_alone() else read_rpn_head(self.head)
        return head.networks() if head else []

    def forward(
        self, images: ImageList, features: dict[str, Tensor], targets: Dicts | None = None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        if declines(self):
            return super().forward(images, features, targets)
        objects = None  # the RPN needs no labels, so its targets may have none
        if self.training and targets is not None:
            objects = [{"boxes": t["boxes"], "labels": t["boxes"].new_zeros(len(t["boxes"])).long()} for t in targets]
        batch = Inputs(images.image_sizes, objects, images.tensors.device).batch(images.tensors)
        proposals, losses = self.run(batch, features)
        return unpadded(proposals.boxes, proposals.counts.tolist()), losses

    def run(self, batch: Batch, features: dict[str, Tensor]) -> tuple[Proposals, dict[str, Tensor]]:
        """`forward`, with padded proposals."""
        levels, config, losses = list(features.values()), stock.rpn_config(self), {}
        outputs = RPNOutputs(self.head, levels, config.samples)
        anchors = self.anchor_generator.shared(batch.images, levels)
        if self.training:
            per_cell = len(self.anchor_generator.cells()[0])
            losses = rpn_losses(outputs.at, anchors, per_cell, targets_of(batch), batch.image_sizes, config)
        return rpn_proposals(*outputs.everywhere(), anchors, batch.image_sizes, config, self.training), losses
