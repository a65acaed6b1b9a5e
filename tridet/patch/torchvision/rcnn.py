"""The two-stage detectors. Proposals stay padded from the RPN to the RoI heads, unless a part must see lists."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from tridet.core.structures import Batch
from tridet.fusion.swap import Swapped, stock_class
from tridet.ops.layers.pad_targets import ANY_LABEL
from tridet.ops.rois.roi_align import infer_strides
from tridet.patch.reporting import warn_left_alone
from tridet.patch.torchvision.inputs import prepare
from tridet.patch.torchvision.parts import find_custom_part, is_ready
from tridet.patch.torchvision.roi_heads import FastRoIHeads, Regions
from tridet.patch.torchvision.rpn import FastRegionProposalNetwork
from tridet.patch.torchvision.stages import Maps, Staged, note_unstaged, run_network
from tridet.patch.torchvision.transform import Dicts


class _TwoStage(Staged, GeneralizedRCNN):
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
        name = stock_class(self).__name__
        is_left_alone = bool(self._why_stages_are_called()) or warn_left_alone(name, find_custom_part(self))
        note_unstaged(self, is_left_alone)
        if is_left_alone:
            return super().forward(images, targets)
        rpn, heads = self.rpn, self.roi_heads
        predictor = heads.box_predictor
        classes = type(predictor) is FastRCNNPredictor and getattr(predictor.cls_score, "out_features", None)
        batch, inputs = prepare(self, images, targets, labels=range(ANY_LABEL.start, classes or ANY_LABEL.stop))
        takes_padding = heads.takes_padding()
        if self.training:
            heads.check_targets(inputs.targets)
            if takes_padding and not heads.has_instances():  # otherwise the heads read the device, and the check too
                inputs.read()

        def both_stages(batch: Batch, maps: Maps) -> tuple[Regions, Maps]:
            proposals, losses = rpn.run(batch, maps)
            return heads.begin(maps, proposals, batch, inputs.extent, takes_padding), losses

        def pooling_strides(levels: list[Tensor]) -> Hashable:
            return tuple(infer_strides(levels, inputs.extent))

        consumers = rpn.head, heads.box_roi_pool
        regions, proposal_losses = run_network(self, batch, both_stages, consumers, key=pooling_strides)
        detections, losses = heads.finish(regions, inputs, detector=self)
        if self.training:
            return losses | proposal_losses
        return self.transform.postprocess(detections, inputs.image_shapes, [image.shape[-2:] for image in images])


class FastGeneralizedRCNN(_TwoStage, Swapped, GeneralizedRCNN): ...


class FastFasterRCNN(_TwoStage, Swapped, FasterRCNN): ...


class FastMaskRCNN(_TwoStage, Swapped, MaskRCNN): ...


class FastKeypointRCNN(_TwoStage, Swapped, KeypointRCNN): ...


RCNNS = (FastGeneralizedRCNN, FastFasterRCNN, FastMaskRCNN, FastKeypointRCNN)
