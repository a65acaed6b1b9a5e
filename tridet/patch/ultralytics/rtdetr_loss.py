"""`set_loss` with the arguments and results of the `loss` of an Ultralytics RT-DETR network, and the check of that."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridet.core.set_config import SetClassLoss, SetConfig
from tridet.core.structures import FlatTargets, upload
from tridet.fusion.swap import is_intercepted
from tridet.ops.sets.set_loss import set_loss_table
from tridet.patch.agreement import (
    Declined,
    agree,
    cpu_trial_mode,
    decline_replaced_methods,
    declining_errors,
    with_gradients,
)
from tridet.patch.loss_table import Entry, total_and_dict
from tridet.patch.made_up import MadeUp
from tridet.patch.ultralytics.release import RELEASE
from tridet.runtime.nested import tensors_in

Batch = Mapping[str, Any]  # `img`, and for each box `cls`, `bboxes` and `batch_idx`
Losses = tuple[Tensor, dict[str, Tensor] | Tensor]  # the total, and the last layer's three for the log
_ROWS = {"giou_loss": "giou", "cls_loss": "classification", "l1_loss": "l1"}


class Rule(NamedTuple):
    config: SetConfig
    without_boxes: SetConfig  # for a batch that has none
    gains: tuple[float, ...]  # in the order of `_ROWS`
    logs_dict: bool  # early 8.4 releases log a tensor


def _entries(form: tuple[tuple[float, ...], int, bool]) -> Iterator[Entry]:
    """The decoder's layers come first, and then the encoder."""
    gains, layers, has_denoising = form
    for (key, row), gain in zip(_ROWS.items(), gains):
        for index in range(layers + 1):
            yield Entry(key if index == layers - 1 else f"{key} {index}", row, index, gain)
        for index in range(layers if has_denoising else 0):
            yield Entry(f"{key} denoising {index}", f"denoising_{row}", index, gain)


def fused_loss(rule: Rule, network: Any, batch: Batch, preds: Any = None) -> Losses:
    images = batch["img"]
    image_index = batch["batch_idx"].reshape(-1)
    counts = [0] * len(images)
    for image in image_index.tolist():  # one read, since the counts set the number of denoising queries
        if 0 <= image < len(counts):
            counts[int(image)] += 1
    boxes = batch["bboxes"].to(images.device)
    labels, image_index = (tensor.to(images.device, torch.int64).view(-1) for tensor in (batch["cls"], image_index))
    if preds is None:
        targets = {"cls": labels, "bboxes": boxes, "batch_idx": image_index, "gt_groups": counts}
        preds = network.predict(images, batch=targets)
    decoder_boxes, decoder_logits, encoder_boxes, encoder_logits, meta = preds if network.training else preds[1]
    denoising = None
    if meta is not None:
        groups = meta["dn_num_group"]
        denoising = groups, meta["dn_num_split"][0] // (2 * groups)
        if max(counts) > denoising[1]:
            order = _drawn_first(meta["dn_gt_idx"], sum(counts), images.device)
            boxes, labels, image_index = boxes[order], labels[order], image_index[order]
    table = set_loss_table(
        [decoder_logits, encoder_logits],
        [decoder_boxes, encoder_boxes],
        FlatTargets(boxes.reshape(-1, 4), labels, image_index),
        rule.config if any(counts) else rule.without_boxes,
        denoising=denoising,
    )
    form = rule.gains, len(decoder_logits), denoising is not None
    total, named = total_and_dict(table, _entries, form, dict_has_gains=True)
    logged = {key: named[key].detach() for key in _ROWS}
    return total, logged if rule.logs_dict else torch.stack(list(logged.values()))


def _drawn_first(drawn: Sequence[Tensor], count: int, device: torch.device) -> Tensor:
    """Only some of a crowded image's boxes are drawn for denoising, and `set_loss` takes those to be its first."""
    first = torch.cat(list(drawn)).tolist()  # on the host
    return upload(first + sorted(set(range(count)) - set(first)), torch.int64, device)


def agreeing_rule(stock_loss: Callable[..., Losses], criterion: Any) -> Rule:
    """The rule under which tridet gives what `stock_loss` does with this criterion, on made-up batches."""
    if type(criterion).__name__ != "RTDETRDetectionLoss":  # a subclass could differ in ways that no batch shows
        raise Declined(f"it is a {type(criterion).__name__}, not RT-DETR's own loss")
    for part in criterion.modules():
        decline_replaced_methods(part)
        if is_intercepted(part):
            raise Declined("it has a hook")
    with cpu_trial_mode():
        with declining_errors(RELEASE):
            trial = copy.deepcopy(criterion).cpu()
            rule = _read_rule(trial)
            calls = list(_made_up_calls(trial))
            expected = [_results(stock_loss, trial, *call) for call in calls]
        for candidate in (rule, rule._replace(logs_dict=False)):
            fused = functools.partial(fused_loss, candidate)
            if agree([_results(fused, trial, *call) for call in calls], expected):
                return candidate
    raise Declined("its losses or their gradients differ from tridet's on a made-up batch")


def _read_rule(criterion: Any) -> Rule:
    matcher = criterion.matcher

    def config(class_loss: SetClassLoss) -> SetConfig:
        return SetConfig(
            "focal" if matcher.use_fl else "softmax",
            (matcher.cost_gain["class"], matcher.cost_gain["bbox"], matcher.cost_gain["giou"]),
            class_loss,
            cost_alpha=matcher.alpha,
            cost_gamma=matcher.gamma,
            non_finite_cost="zero",
            divisor="pairs",
            iou_eps=1e-7,
        )

    focal = SetClassLoss("focal", float(criterion.fl.alpha), criterion.fl.gamma)
    usual = SetClassLoss("varifocal", criterion.vfl.alpha, criterion.vfl.gamma) if criterion.vfl else focal
    gains = tuple(float(criterion.loss_gain[name]) for name in ("giou", "class", "bbox"))
    return Rule(config(usual), config(focal), gains, logs_dict=True)


def _made_up_calls(criterion: Any) -> Iterator[tuple[Batch, tuple[Any, ...]]]:
    """Batches with an empty image; with more boxes than are matched or denoised; and with none.

    Releases differ in where they put the denoising queries, so the library's own function lays them out.
    """
    denoising_groups = sys.modules[type(criterion.matcher).__module__].get_cdn_group
    made_up = MadeUp(torch.device("cpu"))
    layers, queries, classes = 2, 4, criterion.nc
    for counts in ([2, 0, 1], [1, 7], [0]):
        images = len(counts)
        labels = made_up.classes(sum(counts), classes)
        boxes = made_up.boxes(sum(counts)).detach()
        image_index = torch.arange(images).repeat_interleave(torch.tensor(counts))
        targets = {"cls": labels, "bboxes": boxes, "batch_idx": image_index, "gt_groups": counts}
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            *_, meta = denoising_groups(targets, classes, queries, torch.zeros(classes, 1), num_dn=4, training=True)
        decoder = (layers, images, sum(meta["dn_num_split"]) if meta else queries)
        decoded = made_up.boxes(*decoder), made_up.logits(*decoder, classes)
        encoded = made_up.boxes(images, queries), made_up.logits(images, queries, classes)
        batch = {"cls": labels[:, None].float(), "bboxes": boxes, "batch_idx": image_index.float()}
        yield batch | {"img": torch.zeros(images, 3, 1, 1)}, (*decoded, *encoded, meta)


def _results(loss: Callable[..., Losses], criterion: Any, batch: Batch, preds: tuple[Any, ...]) -> object:
    """The losses, the gradients, and what the network was given."""
    given = []

    def predict(_: Tensor, batch: Batch) -> tuple[Any, ...]:
        given.append(batch)
        return preds

    total, logged = loss(SimpleNamespace(criterion=criterion, training=True, predict=predict), batch)
    return with_gradients((total, logged, given), total, tensors_in(preds[:4]))
