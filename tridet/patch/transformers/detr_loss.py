"""The losses of DETR, Deformable DETR and RF-DETR in transformers. Stacks are [S, B, Q, ·], and dicts have no gains."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tridet.core.set_config import SetClassLoss, SetConfig
from tridet.core.structures import upload
from tridet.ops.sets.set_assign import set_assign
from tridet.ops.sets.set_loss import LossTable, set_loss_table
from tridet.patch.loss_table import Entry, total_and_dict
from tridet.patch.made_up import MadeUp
from tridet.patch.transformers.sets import (
    MADE_UP_COUNTS,
    Arguments,
    Config,
    Labels,
    Losses,
    as_targets,
    auxiliary_outputs,
    made_up_labels,
    with_final_set,
)

_KEYS = {"loss_ce": "classification", "loss_bbox": "l1", "loss_giou": "giou", "cardinality_error": "cardinality_error"}
_SETTINGS = ("class_cost", "bbox_cost", "giou_cost", "bbox_loss_coefficient", "giou_loss_coefficient", "auxiliary_loss")


class _Form(NamedTuple):
    gains: tuple[float, ...]  # in the order of `_KEYS`
    auxiliary_sets: int
    final_set: int
    has_encoder: bool  # whose set is the last


def _entries(form: _Form) -> Iterator[Entry]:
    suffixes = {form.final_set: "", **{index: f"_{index}" for index in range(form.auxiliary_sets)}}
    if form.has_encoder:
        suffixes[form.final_set + 1] = "_enc"
    for index, suffix in suffixes.items():
        for (key, row), gain in zip(_KEYS.items(), form.gains):
            yield Entry(key + suffix, row, index, gain)


class DetrLoss:
    """It reads `settings` from the config when it is made, and is called as transformers' loss function is."""

    settings: tuple[str, ...] = (*_SETTINGS, "eos_coefficient")
    shares_count = True  # of boxes, between ranks
    rank_power = 2  # the ranks' mean number of boxes is divided by the number of ranks once more

    def __init__(self, config: Config) -> None:
        self.config = self.set_config(config, (config.class_cost, config.bbox_cost, config.giou_cost))
        self.gains: tuple[float, ...] = (1.0, config.bbox_loss_coefficient, config.giou_loss_coefficient, 0.0)
        self.auxiliary = config.auxiliary_loss

    def set_config(self, config: Config, costs: tuple[float, float, float]) -> SetConfig:
        return SetConfig("softmax", costs, SetClassLoss("softmax", alpha=config.eos_coefficient))

    @staticmethod
    def ranks() -> int:
        """The processes over which transformers adds up the boxes: those that Accelerate knows of."""
        state = sys.modules.get("accelerate.state")
        return getattr(state.PartialState, "_shared_state", {}).get("num_processes", 1) if state else 1

    def __call__(
        self,
        logits: Tensor,
        labels: Labels,
        device: object,
        pred_boxes: Tensor,
        config: Config,
        outputs_class: Tensor,
        outputs_coord: Tensor,
        enc_outputs_class: Tensor | None = None,
        enc_outputs_coord: Tensor | None = None,
        **_: object,
    ) -> Losses:
        all_logits, all_boxes, final_set, auxiliary = [logits], [pred_boxes], 0, None
        if self.auxiliary:
            all_logits, all_boxes, final_set = with_final_set((outputs_class, outputs_coord), (logits, pred_boxes))
            auxiliary = auxiliary_outputs(logits=outputs_class, pred_boxes=outputs_coord)[:-1]
        if enc_outputs_class is not None and enc_outputs_coord is not None:
            all_logits.append(enc_outputs_class)
            all_boxes.append(enc_outputs_coord)
        form = _Form(self.gains, len(auxiliary or ()), final_set, enc_outputs_class is not None)
        table = self.table(all_logits, all_boxes, as_targets(labels))
        return *total_and_dict(table, _entries, form, dict_has_gains=False), auxiliary

    def table(self, logits: list[Tensor], boxes: list[Tensor], targets: list[dict[str, Tensor]]) -> LossTable:
        config, box_index = self.config, None
        if spare := logits[0].shape[-2] % config.groups:
            # RF-DETR's loss keeps its groups in evaluation, which has the queries of one. The last few go unmatched.
            grouped_logits, grouped_boxes = ([part[..., :-spare, :] for part in parts] for parts in (logits, boxes))
            box_index = F.pad(
                set_assign(grouped_logits, grouped_boxes, targets, config).box_index, (0, spare), value=-1
            )
            config = dataclasses.replace(config, groups=1)
        table = set_loss_table(
            logits, boxes, targets, config, assignment=box_index, cardinality=True, no_object_label=True
        )
        ranks = self.ranks()
        if ranks == 1 and not spare:
            return table
        count = sum(len(image["labels"]) for image in targets)
        their_count = upload([count * self.config.groups], torch.float32, table.values.device)
        if ranks > 1:
            dist.all_reduce(their_count)
        factor = max(count * config.groups, 1) / (their_count / ranks**self.rank_power).clamp(min=1)
        undivided = ["cardinality_error"] + ["classification"] * (config.class_loss.kind == "softmax")
        is_divided = upload([[name not in undivided] for name in table.names], torch.bool, factor.device)
        return LossTable(table.names, table.values * torch.where(is_divided, factor, 1))

    def made_up_calls(self, config: Config, made_up: MadeUp) -> Iterator[Arguments]:
        sets = min(3, getattr(config, "decoder_layers", 1))
        classes = config.num_labels + (self.config.class_loss.kind == "softmax")
        queries = 4 * self.config.groups
        for counts, spare in ((MADE_UP_COUNTS, 0), ((2,), 1), ((0,), 0)):
            shape = (len(counts), queries + spare)
            yield {
                "logits": made_up.logits(*shape, classes),
                "pred_boxes": made_up.boxes(*shape),
                "labels": made_up_labels(made_up, counts, config.num_labels),
                "outputs_class": made_up.logits(sets, *shape, classes),
                "outputs_coord": made_up.boxes(sets, *shape),
            }


class DeformableDetrLoss(DetrLoss):
    settings = (*_SETTINGS, "focal_alpha")

    def set_config(self, config: Config, costs: tuple[float, float, float]) -> SetConfig:
        return SetConfig("focal", costs, SetClassLoss("focal", alpha=config.focal_alpha))


class RfDetrLoss(DetrLoss):
    """Also LW-DETR's."""

    settings = (*_SETTINGS, "focal_alpha", "group_detr", "class_loss_coefficient")
    rank_power = 1

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.gains = (config.class_loss_coefficient, *self.gains[1:])

    def set_config(self, config: Config, costs: tuple[float, float, float]) -> SetConfig:
        return SetConfig("focal", costs, SetClassLoss("iou_aware", alpha=config.focal_alpha), groups=config.group_detr)

    @staticmethod
    def ranks() -> int:
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    def made_up_calls(self, config: Config, made_up: MadeUp) -> Iterator[Arguments]:
        for call in super().made_up_calls(config, made_up):
            shape = call["logits"].shape
            yield call | {"enc_outputs_class": made_up.logits(*shape), "enc_outputs_coord": made_up.boxes(*shape[:2])}
