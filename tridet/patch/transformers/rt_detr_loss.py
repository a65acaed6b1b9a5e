"""The losses of RT-DETR, RT-DETRv2 and D-FINE in transformers. Stacks are [B, S, Q, ·], and dicts carry their gains.

D-FINE stacks one set more than it has bins, and pairs the two from the front. So its last auxiliary set has no matched
losses, and its final set has neither bins nor denoising losses. That is repeated here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.core.set_config import SetBins, SetClassLoss, SetConfig
from tridet.ops.sets.set_loss import set_loss_table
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

_ROWS = {"vfl": "classification", "bbox": "l1", "giou": "giou", "fgl": "distribution", "ddf": "distillation"}
_WITHOUT_BINS = 3  # of those


class _Form(NamedTuple):
    gains: tuple[float, ...]  # in the order of `_ROWS`
    final_set: int
    layers: int  # the sets with denoising losses. All but the last of them are also auxiliary. 0 if there are none
    has_denoising: bool


def _entries(form: _Form) -> Iterator[Entry]:
    def of_set(index: int, suffix: str, terms: int | None = None, prefix: str = "") -> Iterator[Entry]:
        for (name, row), gain in zip(_ROWS.items(), form.gains[:terms]):
            yield Entry(f"loss_{name}{suffix}", prefix + row, index, gain)

    yield from of_set(form.final_set, "", _WITHOUT_BINS)
    for layer in range(form.layers - 1):
        yield from of_set(layer, f"_aux_{layer}")
    if form.layers:  # the encoder's
        yield from of_set(form.final_set + 1, f"_aux_{form.layers - 1}", _WITHOUT_BINS)
    for layer in range(form.layers if form.has_denoising else 0):
        yield from of_set(layer, f"_dn_{layer}", prefix="denoising_")


class RTDetrLoss:
    """It reads `settings` from the config when it is made, and is called as transformers' loss function is."""

    shares_count = False  # each rank divides by its own boxes
    clamps_boxes = False
    gain_settings: tuple[str, ...] = ("weight_loss_vfl", "weight_loss_bbox", "weight_loss_giou")
    settings: tuple[str, ...] = (
        *gain_settings,
        *("matcher_class_cost", "matcher_bbox_cost", "matcher_giou_cost", "matcher_alpha", "matcher_gamma"),
        *("use_focal_loss", "focal_loss_alpha", "focal_loss_gamma", "auxiliary_loss"),
    )

    def __init__(self, config: Config) -> None:
        self.config = SetConfig(
            "focal" if config.use_focal_loss else "softmax",
            (config.matcher_class_cost, config.matcher_bbox_cost, config.matcher_giou_cost),
            SetClassLoss("varifocal", config.focal_loss_alpha, config.focal_loss_gamma, detach=True),
            cost_alpha=config.matcher_alpha,
            cost_gamma=config.matcher_gamma,
            clamp_boxes=self.clamps_boxes,
        )
        self.gains = tuple(getattr(config, name) for name in self.gain_settings)
        self.auxiliary = config.auxiliary_loss

    @staticmethod
    def ranks() -> int:
        return 1

    def __call__(
        self,
        logits: Tensor,
        labels: Labels,
        device: object,
        pred_boxes: Tensor,
        config: Config,
        outputs_class: Tensor,
        outputs_coord: Tensor,
        enc_topk_logits: Tensor,
        enc_topk_bboxes: Tensor,
        denoising_meta_values: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> Losses:
        leading = denoising_meta_values["dn_num_split"][0] if denoising_meta_values else 0
        if not self.auxiliary:
            table = set_loss_table(logits[:, leading:], pred_boxes[:, leading:], as_targets(labels), self.config)
            return *total_and_dict(table, _entries, _Form(self.gains, 0, 0, False), dict_has_gains=True), None

        stacks = outputs_class.transpose(0, 1), outputs_coord.transpose(0, 1)
        all_logits, all_boxes, final_set = with_final_set(stacks, (logits, pred_boxes))
        all_logits.append(enc_topk_logits)
        all_boxes.append(enc_topk_bboxes)
        groups = denoising_meta_values["dn_num_group"] if denoising_meta_values else 0
        denoising = (groups, leading // (2 * groups)) if groups else None
        bins = self.bins(stacks[0], **others)
        table = set_loss_table(all_logits, all_boxes, as_targets(labels), self.config, denoising=denoising, bins=bins)

        by_set = {"logits": stacks[0], "pred_boxes": self.as_trained(stacks[1])}
        teachers = {}
        if bins is not None:
            by_set |= {"pred_corners": bins.logits, "ref_points": bins.references}
            teachers["teacher_corners"] = bins.teacher[:, leading:]
            teachers["teacher_logits"] = bins.teacher_class_logits[:, leading:]
        layers = auxiliary_outputs(**{name: stack[:, :, leading:] for name, stack in by_set.items()})
        auxiliary = [layer | teachers for layer in layers[:-1]]
        auxiliary.append({"logits": enc_topk_logits, "pred_boxes": self.as_trained(enc_topk_bboxes)})
        form = _Form(self.gains, final_set, len(layers), denoising is not None)
        return *total_and_dict(table, _entries, form, dict_has_gains=True), auxiliary

    def as_trained(self, boxes: Tensor) -> Tensor:
        return boxes.clamp(0, 1) if self.clamps_boxes else boxes

    def bins(self, class_logits: Tensor, **_: Any) -> SetBins | None:
        return None

    def made_up_calls(self, config: Config, made_up: MadeUp) -> Iterator[Arguments]:
        sets, queries, classes = 3, 5, config.num_labels
        for counts, groups in ((MADE_UP_COUNTS, 2), ((0,), 0)):
            images, size = len(counts), max(counts)
            shape = (images, sets, 2 * groups * size + queries)
            starts = 2 * size * torch.arange(groups)[:, None]
            denoising = {
                "dn_positive_idx": [(starts + torch.arange(count)).flatten().to(made_up.device) for count in counts],
                "dn_num_group": groups,
                "dn_num_split": [2 * groups * size, queries],
            }
            outputs_class, outputs_coord = made_up.logits(*shape, classes), made_up.boxes(*shape, largest=1.1)
            yield {
                "logits": outputs_class[:, -1],
                "pred_boxes": outputs_coord[:, -1],
                "labels": made_up_labels(made_up, counts, classes),
                "outputs_class": outputs_class,
                "outputs_coord": outputs_coord,
                "enc_topk_logits": made_up.logits(images, queries, classes),
                "enc_topk_bboxes": made_up.boxes(images, queries, largest=1.1),
                "denoising_meta_values": denoising if groups else None,
            }


class DFineLoss(RTDetrLoss):
    clamps_boxes = True
    gain_settings = (*RTDetrLoss.gain_settings, "weight_loss_fgl", "weight_loss_ddf")
    settings = (*RTDetrLoss.settings, *gain_settings, "reg_scale", "up", "max_num_bins")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.reg_scale, self.up = abs(config.reg_scale), abs(config.up)

    def bins(self, class_logits: Tensor, **stacks: Any) -> SetBins:
        logits, references = (
            stacks[name].transpose(0, 1) for name in ("predicted_corners", "initial_reference_points")
        )
        return SetBins(logits, references, logits[-1], class_logits[-1], self.reg_scale, self.up)

    def made_up_calls(self, config: Config, made_up: MadeUp) -> Iterator[Arguments]:
        for call in super().made_up_calls(config, made_up):
            images, sets, queries, _ = call["outputs_class"].shape
            yield call | {
                "predicted_corners": made_up.logits(images, sets - 1, queries, 4 * (config.max_num_bins + 1)),
                "initial_reference_points": made_up.boxes(images, sets - 1, queries).detach(),
            }
