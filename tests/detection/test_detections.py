"""Post-processing and the two stages' logic against torchvision's, from the same head outputs, and what they cost."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.harness import postprocess, two_stage
from bench.harness.cost import count, measure
from tridet import ops
from tridet.core.structures import Proposals
from tridet.detection.dense import fcos_detections
from tridet.detection.roi_head import RoIConfig, box_detections
from tridet.detection.rpn import RPNConfig, rpn_proposals
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import Setting

SEEDS = st.integers(0, 999)


def small(device, seed=0, images=2, channels_last=False):
    return Setting(device, torch.float32, channels_last, images, (64, 96), 3, torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("stage", [postprocess.fcos, postprocess.retinanet, postprocess.roi_head])
@settings(max_examples=3)
@given(seed=SEEDS, classes=st.sampled_from([2, 40]), channels_last=st.booleans())
def test_detections_equal_torchvisions(stage, every_backend, device, seed, classes, channels_last):
    ours, theirs = stage(small(device, seed, 2, channels_last), classes, candidates=25, level=-2)
    expected = theirs()
    assert any(len(wanted["boxes"]) for wanted in expected)
    for actual, wanted in zip(ours().to_list(), expected, strict=True):
        for key in ("labels", "scores", "boxes"):
            assert_agree(actual[key], wanted[key], name=key)


@pytest.mark.parametrize("stage", [two_stage.rpn, two_stage.roi_training])
@settings(max_examples=2)
@given(seed=SEEDS, channels_last=st.booleans())
def test_losses_and_proposals_equal_torchvisions(stage, backend, device, seed, channels_last):
    """Every candidate is sampled, so that chance plays no part."""
    ours, theirs = stage(dataclasses.replace(small(device, seed, 2, channels_last), image_size=(20, 28)), 30, 400)
    (losses, gradients, proposals), expected = ours(), theirs()
    torch.testing.assert_close(losses, expected[0])
    for actual, wanted in zip(gradients, expected[1], strict=True):
        assert_agree(actual, wanted)
    for image, wanted in enumerate(expected[2] or ()):
        assert_agree(proposals.boxes[image, : proposals.counts[image]], wanted)


@pytest.mark.parametrize("images", [1, 3])
def test_launches_and_syncs_at_cocos_size(images, kernels, device):
    s = Setting(device, images=images, image_size=(800, 1344))
    for call, most in [
        (postprocess.fcos(s, 8)[0], 14),
        (postprocess.roi_head(s, 80)[0], 4),
        (two_stage.roi_training(s)[0], 20),
        (two_stage.rpn(s)[0], 36),
    ]:
        cost = count(call)
        assert (cost.launches <= most, cost.syncs) == (True, 0), cost


def test_fcos_moves_fewer_bytes_than_torchvision(kernels, device):
    ours, theirs = postprocess.fcos(Setting(device, images=1, image_size=(128, 192)), 80)
    assert measure(ours).bytes < measure(theirs, allow_syncs=True).bytes


def fcos_on(logits, centerness, config):
    distances = torch.full_like(logits[:, :1], 2).expand(-1, 4, -1, -1)
    sizes = torch.tensor([[100, 100]], device=logits.device)
    return fcos_detections([logits], [distances], centerness and [centerness[0]], sizes, [8], config).to_list()[0]


def test_equal_scores_go_to_the_lowest_index(every_backend, device):
    actual = fcos_on(torch.zeros(1, 2, 3, 4, device=device), None, ops.FCOSConfig(candidates_per_level=5))
    assert actual["labels"].tolist() == [0, 1, 0, 1, 0]
    assert actual["boxes"][:, 0].tolist() == [2, 2, 10, 10, 18]


@pytest.mark.parametrize(("preset", "scores"), [("paper", [0.0294]), ("improved", [0.1715]), ("torchvision", [])])
def test_each_presets_score(preset, scores, every_backend, device):
    logits, quality = (torch.tensor(p, device=device).logit().view(1, -1, 1, 1) for p in ([0.06, 0.04], [0.49]))
    assert fcos_on(logits, [quality], ops.FCOSConfig.preset(preset))["scores"].tolist() == pytest.approx(
        scores, abs=1e-4
    )


def test_a_nan_logit_costs_no_other_its_place(every_backend, device):
    logits = torch.tensor([[torch.nan, 1, 0], [3, torch.nan, 2]], device=device).view(1, 2, 1, 3)
    actual = fcos_on(logits, None, ops.FCOSConfig(candidates_per_level=2))
    assert actual["scores"].logit().tolist() == pytest.approx([3, 2], abs=1e-5)


def test_zero_deltas_in_bfloat16_leave_a_box_unchanged(backend, device):
    box, sizes = torch.tensor([[1101.0, 0, 1107, 6]], device=device), torch.tensor([[50, 1200]], device=device)
    zeros, one = box.new_zeros(1, 8, dtype=torch.bfloat16), sizes.new_ones(1)
    head = [zeros[:, :1, None, None]], [zeros[:, :4, None, None]]
    assert torch.equal(rpn_proposals(*head, box, sizes, RPNConfig(), False).boxes[0], box)
    actual = box_detections(zeros[:, :2], zeros, Proposals(box[None], one, one), sizes, RoIConfig())
    assert torch.equal(actual.to_list()[0]["boxes"], box)
    assert (actual.labels[0, 1:] == -1).all()
    assert not actual.boxes[0, 1:].any()


@pytest.mark.parametrize(("threshold", "lefts"), [(0.0, [40, 0, 60]), (0.5, [40, 0])])
def test_proposals_reach_the_threshold_and_the_least_size(threshold, lefts, every_backend, device):
    anchors = torch.tensor([[0.0, 0, 9, 9], [20, 0, 21, 9], [40, 0, 49, 9], [60, 0, 69, 9]], device=device)
    logits = torch.tensor([0.0, 5, 1, -200], device=device).view(1, 1, 1, 4)
    sizes = torch.tensor([[99, 99]], device=device)
    config = RPNConfig(score_threshold=threshold, min_size=2)
    actual = rpn_proposals([logits], [logits.new_zeros(1, 4, 1, 4)], anchors, sizes, config, training=False)
    assert actual.boxes[0, : actual.counts[0], 0].tolist() == lefts


@pytest.mark.parametrize(("threshold", "lefts"), [(0.05, [0]), (1.5, [])])
def test_the_box_head_drops_padding_and_boxes_outside_the_image(threshold, lefts, backend, device):
    boxes = torch.tensor([[[0.0, 0, 9, 9], [200, 0, 209, 9], [20, 0, 29, 9]]], device=device)
    proposals = Proposals(boxes, boxes[..., 0], torch.tensor([2], device=device))
    sizes = torch.tensor([[99, 99]], device=device)
    config = RoIConfig(score_threshold=threshold)
    [actual] = box_detections(boxes.new_zeros(3, 2), boxes.new_zeros(3, 8), proposals, sizes, config).to_list()
    assert actual["boxes"][:, 0].tolist() == lefts
