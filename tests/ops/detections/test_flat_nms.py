"""NMS on a decoded head, against torchvision's on each image's candidates."""

import math

import pytest
import torch
import torchvision

from bench.harness.cost import count
from tridet.diagnostics.workload import Setting
from tridet.diagnostics.workloads.yolo import decoded_head
from tridet.ops.detections.flat_nms import flat_nms

CLASSES = 3


def expected_rows(outputs, multi_label, agnostic, allowed, candidates, limit):
    rows = []
    for location, values in enumerate(outputs.T.tolist()):
        scores = values[4 : 4 + CLASSES]
        labels = range(CLASSES) if multi_label else [scores.index(max(scores))]
        x, y, width, height = values[:4]
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        if not any(map(math.isnan, scores)):
            passing = [label for label in labels if scores[label] > 0.25 and allowed[label]]
            rows += [[*box, scores[label], label, *values[4 + CLASSES :], location] for label in passing]
    rows = torch.tensor(sorted(rows, key=lambda row: -row[4])[:candidates]).view(-1, 9)
    order = -torch.arange(len(rows)).float()
    return rows[torchvision.ops.batched_nms(rows[:, :4], order, rows[:, 5] * (not agnostic), 0.3)[:limit]]


@pytest.mark.parametrize(
    ("multi_label", "agnostic", "allowed", "candidates", "limit"),
    [
        (False, False, [1, 1, 1], 1000, 1000),
        (False, True, [1, 0, 1], 1000, 5),
        (True, False, [0, 1, 1], 40, 40),
        (True, True, [1, 1, 1], 1000, 300),
    ],
)
def test_it_keeps_what_torchvision_keeps(multi_label, agnostic, allowed, candidates, limit, every_backend, device):
    outputs = decoded_head(Setting(device, images=3), CLASSES, extras=2, mean_logit=-1)
    outputs = (outputs * 16).round() / 16  # scores tie, also with the threshold, and corners are exact
    outputs[1, 4 : 4 + CLASSES] = 0
    outputs[2, 4:6, 7] = torch.tensor([1, math.nan])
    options = {"max_candidates": candidates, "class_offset": 0 if agnostic else 512, "multi_label": multi_label}
    mask = None if all(allowed) else torch.tensor(allowed, device=device)
    detections = flat_nms(outputs, CLASSES, 0.25, 0.3, limit, allowed=mask, **options)
    for image, rows, locations, kept in zip(outputs, *detections):
        expected = expected_rows(image, multi_label, agnostic, allowed, candidates, limit).to(device)
        assert torch.equal(torch.cat([rows, locations[:, None]], 1)[:kept], expected)
        assert not rows[kept:].any()
        assert (locations[kept:] == -1).all()
    assert detections.counts[0] > 3


def test_images_take_turns_where_their_scores_are_many(kernels, device, monkeypatch):
    outputs = decoded_head(Setting(device, images=3), CLASSES, extras=0, mean_logit=-3)
    options = {"max_candidates": 100, "class_offset": 512, "multi_label": True}
    together = flat_nms(outputs, CLASSES, 0.25, 0.5, 9, **options)
    monkeypatch.setattr("tridet_kernels.detections.flat_nms.MOST_RANKS", 2 * outputs[0, 4:].numel())
    torch.testing.assert_close(flat_nms(outputs, CLASSES, 0.25, 0.5, 9, **options), together, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [300, 3000])
def test_a_validation_batch_takes_few_launches_and_no_sync(limit, kernels, device):
    outputs = torch.zeros(2, 84, 8400, device=device)
    options = {"max_candidates": 30_000, "class_offset": 512, "multi_label": True}
    cost = count(lambda: flat_nms(outputs, 80, 0.001, 0.7, limit, **options))
    assert (cost.launches, cost.syncs) == (7, 0)


def test_arguments_that_do_not_fit_are_named():
    options = {"max_candidates": 9, "class_offset": 0}
    with pytest.raises(ValueError, match=r"need 4 \+ 3 channels"):
        flat_nms(torch.zeros(1, 6, 9), 3, 0.5, 0.5, 9, **options)
    with pytest.raises(ValueError, match=r"allowed must be \[2\]"):
        flat_nms(torch.zeros(1, 6, 9), 2, 0.5, 0.5, 9, allowed=torch.ones(3), **options)
