import pytest
import torch
from torchvision.models.detection.retinanet import RetinaNetHead

from bench.harness.inputs import flattened
from tridet import Targets, ops
from tridet.core.structures import BACKGROUND, IGNORED
from tridet.diagnostics.agreement import TOLERANCE, assert_agree
from tridet.diagnostics.workload import Setting

STRIDES = (8, 32)
CLASSES = 20


def inputs_of(s):
    cells = [ops.cell_anchors([3 * stride], (0.5, 1, 2)) for stride in STRIDES]
    anchors = ops.anchor_grid(cells, s.level_shapes(STRIDES), [(stride, stride) for stride in STRIDES], s.device)
    targets = s.targets(CLASSES)
    matches = ops.match_boxes(anchors, targets, 0.5, 0.3, True)
    assert (matches == IGNORED).any()
    return s.maps(3 * CLASSES, STRIDES, mean=-3), s.maps(3 * 4, STRIDES, std=0.3), anchors, matches, targets


def differentiated(losses, logits, deltas):
    total = 64 * losses["classification"] + 96 * losses["bbox_regression"]
    return [losses["classification"], losses["bbox_regression"], *torch.autograd.grad(total, [*logits, *deltas])]


@pytest.mark.parametrize(
    ("box_loss", "dtype", "channels_last"),
    [
        ("l1", torch.bfloat16, True),
        ("smooth_l1", torch.float16, False),
        ("giou", torch.float32, True),
        ("diou", torch.float32, False),
        ("ciou", torch.float32, False),
    ],
)
def test_equals_torchvision(box_loss, dtype, channels_last, every_backend, device):
    logits, deltas, anchors, matches, targets = inputs_of(Setting(device, dtype, channels_last, 2, (96, 128)))
    head = RetinaNetHead(1, 3, CLASSES)
    head.regression_head._loss_type = box_loss
    wide = [[level.detach().double().requires_grad_() for level in maps] for maps in (logits, deltas)]
    outputs = {"cls_logits": flattened(wide[0], CLASSES), "bbox_regression": flattened(wide[1], 4)}
    listed = targets._replace(boxes=targets.boxes.double()).to_list()
    expected = head.compute_loss(listed, outputs, [anchors.double()] * 2, matches.long())
    losses = ops.retinanet_loss(logits, deltas, anchors, matches, targets, box_loss)
    for actual, wanted in zip(differentiated(losses, logits, deltas), differentiated(expected, *wide)):
        assert_agree(actual, wanted, TOLERANCE[actual.dtype])


def test_an_anchor_matched_to_a_region_is_ignored(every_backend, device):
    logits, deltas, anchors, matches, targets = inputs_of(Setting(device))
    with_region = Targets(targets.boxes, targets.labels.clone(), targets.counts)
    with_region.labels[:, 0] = IGNORED
    found = ops.retinanet_loss(logits, deltas, anchors, matches, with_region)
    expected = ops.retinanet_loss(logits, deltas, anchors, matches.masked_fill(matches == 0, IGNORED), targets)
    found = differentiated(found, logits, deltas)
    assert found[0].isfinite()
    torch.testing.assert_close(found, differentiated(expected, logits, deltas), rtol=0, atol=0)
    assert not flattened(found[2:4], CLASSES)[(matches == 0) | (matches == IGNORED)].any()


@pytest.mark.parametrize("label", [BACKGROUND, -3, CLASSES])
def test_a_label_without_a_class_makes_the_loss_nan_even_if_unmatched(label, backend, device):
    logits, deltas, anchors, matches, targets = inputs_of(Setting(device))
    targets.labels[1, 0] = label
    losses = ops.retinanet_loss(logits, deltas, anchors, torch.full_like(matches, BACKGROUND), targets)
    assert losses["classification"].isnan()
    assert losses["bbox_regression"] == 0
