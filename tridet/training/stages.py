"""What trains when: everything at once, or Faster R-CNN's parts in the four steps of Ren et al."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist
from torch import Tensor, nn

from tridet.core.structures import Batch
from tridet.models import Detector, FasterRCNN


@dataclass(frozen=True)
class Stage:
    title: str
    part: Literal["both", "rpn", "detector"] = "both"
    frozen: tuple[str, ...] = ()  # the model's children that do not train
    separate: bool = False  # the detector has a backbone of its own, which the model's RPN does not fit


JOINT = (Stage("training"),)
ALTERNATING = (
    Stage("1/4 RPN", "rpn", ("roi_heads",)),
    Stage("2/4 detector", "detector", ("rpn",), separate=True),
    Stage("3/4 RPN, shared", "rpn", ("backbone", "roi_heads")),
    Stage("4/4 detector, shared", "detector", ("backbone", "rpn")),
)


class StagedModel(nn.Module):
    """A detector whose `forward` gives the losses of its current stage.

    Alternating training has a `spare` backbone. It keeps the first weights during stage 1, then trades them for the
    trained ones, and makes the proposals of stage 2.
    """

    def __init__(self, model: Detector, alternating: bool) -> None:
        super().__init__()
        self.model, self.stages = model, ALTERNATING if alternating else JOINT
        self.stage = self.stages[0]
        self.spare: FasterRCNN | None = None
        if alternating and isinstance(model, FasterRCNN):  # a second detector that shares all but the backbone
            shared = {id(child): child for child in (model.rpn, model.roi_heads)}
            self.spare = copy.deepcopy(model, shared)
            self.spare.backbone.requires_grad_(False).eval()
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def enter(self, stage: Stage, from_start: bool) -> None:
        self.stage = stage
        if stage.separate and from_start and self.spare is not None:
            trained = copy.deepcopy(self.model.backbone.state_dict())
            self.model.backbone.load_state_dict(self.spare.backbone.state_dict())
            self.spare.backbone.load_state_dict(trained)
        self.model.train()
        for parameter in self._trainable:
            parameter.requires_grad_()
        for name in stage.frozen:
            getattr(self.model, name).requires_grad_(False)
        if "backbone" in stage.frozen:
            self.spare = None
            self.model.backbone.eval()  # or its batch statistics would still change

    def spare_weights(self) -> dict[str, Tensor]:
        return {} if self.spare is None else self.spare.backbone.state_dict(prefix="spare.")

    def forward(self, batch: Batch, process_group: dist.ProcessGroup | None) -> dict[str, Tensor]:
        if self.stage.part == "both":
            return self.model(batch, process_group)
        proposer = self.spare if self.stage.separate else None
        proposals = None if proposer is None else proposer.propose(batch, proposer.config.rpn.train_post_nms)
        return self.model(batch, process_group, part=self.stage.part, proposals=proposals)
