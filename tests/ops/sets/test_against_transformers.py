"""Each preset's matching, losses and gradients against the criteria of transformers, which match with SciPy."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.sets import CLASSES, random_boxes, random_predictions, random_targets, with_gradients
from tridet import ops
from tridet.diagnostics.agreement import assert_agree, median_size

pytest.importorskip("scipy")
pytest.importorskip("transformers")
COUNTS = (3, 0)
SETS = 2
DENOISING = (2, 3)
LEADING = 12
THEIR_NAMES = {"l1": "bbox", "giou": "giou", "distribution": "fgl", "distillation": "ddf"}
GAINS_OF_ONE = {f"weight_loss_{name}": 1.0 for name in ("vfl", "mal", *THEIR_NAMES.values())}
SETTINGS = SimpleNamespace(
    **GAINS_OF_ONE, matcher_class_cost=2, matcher_bbox_cost=5, matcher_giou_cost=2, use_focal_loss=True,
    matcher_alpha=0.25, matcher_gamma=2.0, num_labels=CLASSES, eos_coefficient=0.1, focal_loss_alpha=0.75,
    focal_loss_gamma=2.0, max_num_bins=32, reg_scale=4.0, up=0.5, mal_alpha=None, use_dense_one_to_one=True,
)  # fmt: skip


def their_criterion(preset):
    """The criterion, the name of its class loss, and the word in its auxiliary losses' names."""
    from transformers.loss import loss_deformable_detr, loss_deimv2, loss_for_object_detection, loss_lw_detr

    losses = ["labels", "boxes"]
    if preset == "detr":
        matcher = loss_for_object_detection.HungarianMatcher(1, 5, 2)
        return loss_for_object_detection.ImageLoss(matcher, CLASSES - 1, 0.1, losses), "ce", ""
    if preset == "deformable_detr":
        matcher = loss_deformable_detr.DeformableDetrHungarianMatcher(1, 5, 2)
        return loss_deformable_detr.DeformableDetrImageLoss(matcher, CLASSES, 0.25, losses), "ce", ""
    if preset == "rf_detr":
        matcher = loss_lw_detr.LwDetrHungarianMatcher(2, 5, 2)
        return loss_lw_detr.LwDetrImageLoss(matcher, CLASSES, 0.25, losses, group_detr=2), "ce", ""
    if preset == "rt_detr":
        from transformers.loss.loss_rt_detr import RTDetrLoss

        return RTDetrLoss(SETTINGS), "vfl", "_aux"
    criterion = loss_deimv2.Deimv2Loss(SETTINGS)
    if preset == "d_fine":  # only their DEIMv2 has D-FINE's union
        criterion.losses[0] = "vfl"
        criterion.weight_dict["loss_vfl"] = 1.0
    return criterion, criterion.losses[0], "_aux"


def their_sets(logits, boxes, bins, queries):
    sets = [{"logits": logits[k, :, queries], "pred_boxes": boxes[k, :, queries]} for k in range(SETS)]
    for k, outputs in enumerate(sets if bins else []):
        outputs["pred_corners"] = bins.logits[k, :, queries]
        outputs["ref_points"] = bins.references[k, :, queries]
        outputs["teacher_corners"] = bins.teacher[:, queries]
        outputs["teacher_logits"] = bins.teacher_class_logits[:, queries].detach()
    return sets


def their_losses(preset, names, logits, boxes, targets, bins, leading):
    criterion, class_name, auxiliary = their_criterion(preset)
    first, *others = their_sets(logits, boxes, bins, slice(leading, None))
    outputs = first | {"auxiliary_outputs": others}
    if leading:
        groups, size = DENOISING
        slots = [(2 * size * torch.arange(groups)[:, None] + torch.arange(count)).flatten() for count in COUNTS]
        outputs["dn_auxiliary_outputs"] = their_sets(logits, boxes, bins, slice(leading))
        outputs["denoising_meta_values"] = {"dn_positive_idx": slots, "dn_num_group": groups}
    labels = [{"boxes": target["boxes"], "class_labels": target["labels"]} for target in targets]
    losses = criterion.to(logits.device)(outputs, labels)
    table = {}
    for name in names:
        stem = "loss_" + THEIR_NAMES.get(name.removeprefix("denoising_"), class_name)
        suffixes = ["_dn_0", "_dn_1"] if name.startswith("denoising_") else ["", f"{auxiliary}_0"]
        table[name] = torch.stack([losses[stem + suffix] for suffix in suffixes])
    return table


@pytest.mark.parametrize(
    "preset",
    ["detr", "deformable_detr", "rt_detr", "rf_detr", pytest.param("d_fine", marks=pytest.mark.slow), "deim"],
)
def test_losses_and_gradients(preset, backend, device):
    config = getattr(ops.SetConfig, preset)(groups=2 if preset == "rf_detr" else 1)
    leading = LEADING if config.class_loss.detach else 0
    shape = (SETS, len(COUNTS), leading + 8)
    logits, boxes = random_predictions(*shape, device=device)
    targets = random_targets(COUNTS, device)
    inputs = [logits, boxes]
    bins = None
    if config.union:
        inputs.append((3 * torch.randn(*shape, 132)).to(device).requires_grad_())
        bins = ops.SetBins(inputs[2], random_boxes(*shape, device=device), inputs[2][-1], logits[-1])
    ours = ops.set_loss(logits, boxes, targets, config, denoising=DENOISING if leading else None, bins=bins)
    theirs = their_losses(preset, ours, logits, boxes, targets, bins, leading)
    assert len(ours) == (5 if bins else 3) * (2 if leading else 1)
    actual, expected = with_gradients(ours, inputs), with_gradients(theirs, inputs)
    for index in range(3):
        assert_agree(actual[index], expected[index])
    if bins:  # a bin's gradient is a probability less a share, so it has the rounding of its side's largest
        sides = [gradient.unflatten(3, (4, -1)) for gradient in (actual[3], expected[3])]
        assert_agree(*sides, term_size=lambda sizes: sizes.amax(-1, keepdim=True) + median_size(sizes))
