"""The two-stage detectors. Proposals stay padded from the RPN to the RoI heads, unless a part must see lists."""

from __future__ import annotations

from torch import Tensor
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from tridet.fusion.swap import Swapped, stock_class
from tridet.ops.layers.pad_targets import ANY_LABEL
from tridet.patch.reporting import warn_left_alone
from tridet.patch.torchvision.inputs import prepare, run_backbone
from tridet.patch.torchvision.parts import find_custom_part, is_ready
from tridet.patch.torchvision.roi_heads import FastRoIHeads
from tridet.patch.torchvision.rpn import FastRegionProposalNetwork
from tridet.patch.torchvision.transform import Dicts


class _TwoStage(GeneralizedRCNN):
    def why_left_alone(self) -> str | None:
        return self._why_stages_are_called() or find_custom_part(self)

    def _why_stages_are_called(self) -> str | None:
        """Why torchvision's `forward` must call the two stages. A stage that is left alone warns of that itself."""
        if not is_ready(self.rpn, FastRegionProposalNetwork):
            return "its rpn is left alone, or has hooks"
        if not is_ready(self.roi_heads, FastRoIHeads):
            return "its roi_heads is left alone, or has hooks"
        same_mode = self.training == self.rpn.training == self.roi_heads.training
        return None if same_mode else "only some of its stages are in training mode"

    def forward(self, images: list[Tensor], targets: Dicts | None = None) -> dict[str, Tensor] | Dicts:
        if self._why_stages_are_called() or warn_left_alone(stock_class(self).__name__, find_custom_part(self)):
            return super().forward(images, targets)
        rpn, heads = self.rpn, self.roi_heads
        predictor = heads.box_predictor
        classes = type(predictor) is FastRCNNPredictor and getattr(predictor.cls_score, "out_features", None)
        batch, inputs = prepare(self, images, targets, labels=range(ANY_LABEL.start, classes or ANY_LABEL.stop))
        takes_padding = heads.takes_padding()
        if self.training and takes_padding:  # otherwise the heads read the device, and the check with it
            inputs.read()
        features = run_backbone(self.backbone, batch, rpn.head, heads.box_roi_pool)
        proposals, proposal_losses = rpn.run(batch, features, inputs)
        detections, losses = heads.run(features, proposals, inputs, takes_padding)
        if self.training:
            return losses | proposal_losses
        return self.transform.postprocess(detections, batch.image_sizes, [image.shape[-2:] for image in images])


class FastGeneralizedRCNN(_TwoStage, Swapped, GeneralizedRCNN): ...


class FastFasterRCNN(_TwoStage, Swapped, FasterRCNN): ...


class FastMaskRCNN(_TwoStage, Swapped, MaskRCNN): ...


class FastKeypointRCNN(_TwoStage, Swapped, KeypointRCNN): ...


RCNNS = (FastGeneralizedRCNN, FastFasterRCNN, FastMaskRCNN, FastKeypointRCNN)
