"""Anchors, matching and sampling."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou

from bench.harness.cost import measure
from bench.harness.inputs import image_list
from tridet import Targets, ops
from tridet.core.structures import IGNORED, Proposals
from tridet.detection.roi_head import RoIConfig, sample_proposals
from tridet.detection.rpn import RPNConfig, torchvision_steps
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import Setting

SEEDS = st.integers(0, 999)


def anchors_of(s):
    shapes = s.level_shapes((8, 16, 64))
    cells = [ops.cell_anchors((size, 1.5 * size), (0.5, 1, 2)) for size in (16, 32, 64)]
    return ops.anchor_grid(cells, shapes, torchvision_steps(shapes, s.image_size), s.device)


def one_image(boxes, device, labels=None):
    boxes = torch.tensor([boxes], dtype=torch.float32, device=device)
    labels = torch.tensor([labels or [0] * boxes.shape[1]], device=device)
    return Targets(boxes, labels, torch.tensor([boxes.shape[1]], device=device))


def test_anchors_equal_torchvisions(backend, device):
    s, generator = Setting(device), AnchorGenerator([(size, 1.5 * size) for size in (16, 32, 64)], (0.5, 1, 2))
    assert torch.equal(anchors_of(s), generator(image_list(s), s.maps(1, (8, 16, 64)))[0])


def test_the_papers_nine_anchors_have_equal_areas_per_scale():
    [cells] = RPNConfig(anchor_sizes=((128, 256, 512),), locations="cell").cell_anchors([16])
    corners = torch.tensor(cells)
    sides = corners[:, 2:] - corners[:, :2]
    torch.testing.assert_close(sides.prod(1).sqrt(), torch.tensor([128.0, 256, 512] * 3), rtol=0.01, atol=0)
    torch.testing.assert_close(sides[::3, 1] / sides[::3, 0], torch.tensor([0.5, 1, 2]), rtol=0.02, atol=0)


@settings(max_examples=6)
@given(seed=SEEDS, boxes=st.sampled_from([1, 4, 9, 35]), low=st.sampled_from([0.3, 0.5]), low_quality=st.booleans())
def test_matches_equal_torchvisions(every_backend, device, seed, boxes, low, low_quality):
    s = Setting(device, boxes=boxes, generator=torch.Generator().manual_seed(seed))
    anchors, targets = anchors_of(s), s.targets(3)
    targets.boxes.round_()  # so that IoUs tie
    for matches, target in zip(ops.match_boxes(anchors, targets, 0.5, low, low_quality), targets.to_list()):
        expected = Matcher(0.5, low, low_quality)(box_iou(target["boxes"], anchors)) if len(target["boxes"]) else -1
        assert (matches == expected).all()


def test_a_box_that_touches_no_anchor_claims_none(every_backend, device):
    anchors = torch.tensor([[0.0, 0, 10, 8], [0, 0, 10, 1], [20, 20, 30, 30]], device=device)
    targets = one_image([[0, 0, 10, 10], [90, 90, 99, 99], [torch.nan] * 4], device)
    assert ops.match_boxes(anchors, targets, 0.7, 0.3, True).tolist() == [[0, -1, -1]]


def test_anchors_over_the_border_are_ignored(every_backend, device):
    anchors, sizes = torch.tensor([[-1.0, 0, 10, 10], [0, 0, 10, 5], [5, 5, 21, 9]], device=device), [[30, 20]]
    targets = one_image([[0, 0, 10, 10]], device)
    matches = ops.match_boxes(anchors, targets, 0.7, 0.3, True, image_sizes=torch.tensor(sizes, device=device))
    assert matches.tolist() == [[-2, 0, -2]]


def test_anchors_in_a_region_are_ignored_unless_positive(every_backend, device):
    targets = one_image([[0, 0, 100, 100], [10, 10, 30, 30]], device, labels=[IGNORED, 5])
    cases = [
        ([0, 0, 100, 100], -2),  # the region itself
        ([10, 10, 30, 30], 1),  # an object inside it
        ([60, 60, 70, 70], -2),
        ([95, 0, 105, 10], -2),  # half inside
        ([96, 0, 106, 10], -1),
        ([0, 0, 400, 100], -2),  # a quarter inside, at the background threshold
        ([0, 0, 401, 100], -1),
    ]
    anchors = torch.tensor([box for box, _ in cases], dtype=torch.float32, device=device)
    assert ops.match_boxes(anchors, targets, 0.7, 0.25, True).tolist() == [[match for _, match in cases]]


def test_no_threshold_matches_an_anchor_to_a_region(every_backend, device):
    anchors = torch.tensor([[0.0, 0, 9, 9], [50, 50, 60, 60]], device=device)
    boxes = [[0, 0, 9, 9], [20, 20, 30, 30]]
    assert ops.match_boxes(anchors, one_image(boxes, device, [IGNORED, 0]), 0, 0).tolist() == [[1, 1]]
    assert ops.match_boxes(anchors, one_image(boxes, device, [IGNORED, IGNORED]), 0, 0).tolist() == [[-2, -1]]


def test_regions_and_padding_are_not_appended_to_the_proposals(every_backend, device):
    """The region overlaps the object enough to be a positive, were it a proposal."""
    boxes = [[0, 0, 10, 12], [0, 0, 10, 10], [0, 0, 10, 11]]
    targets = one_image(boxes, device, [IGNORED, 3, 3])._replace(counts=torch.tensor([2], device=device))
    proposed = torch.tensor([[[50.0, 50, 60, 60], [1, 1, 3, 3], [70, 70, 80, 80]]], device=device)
    samples = sample_proposals(Proposals(proposed, proposed[..., 0], targets.counts), targets, RoIConfig())
    assert samples.counts.tolist() == [2]
    assert samples.boxes[0, :2].tolist() == [[0, 0, 10, 10], [50, 50, 60, 60]]
    assert samples.labels[0, :2].tolist() == [3, -1]


def test_matching_moves_boxes_plus_anchors(kernels, device):
    s = Setting(device, images=1, boxes=100)
    anchors, targets = anchors_of(s), s.targets(3)
    assert measure(lambda: ops.match_boxes(anchors, targets, 0.7, 0.3, True)).bytes < 3 * (
        anchors.nbytes + targets.boxes.nbytes
    )


@settings(max_examples=5)
@given(seed=SEEDS, samples=st.sampled_from([4, 64, 2000]))
def test_samples_are_balanced_and_encoded(backend, device, seed, samples):
    s = Setting(device, generator=torch.Generator().manual_seed(seed))
    anchors, targets, weights = anchors_of(s), s.targets(3), (10, 10, 5, 5)
    matches = ops.match_boxes(anchors, targets, 0.5, 0.3, True)
    for image, drawn in enumerate(zip(*ops.sample_boxes(anchors, matches, targets, samples, 0.25, weights))):
        indices, boxes, matched, labels, deltas, count, positives = drawn
        assert positives == min((matches[image] >= 0).sum(), samples // 4)
        assert count - positives == min((matches[image] == -1).sum(), samples - positives)
        assert len(indices[:count].unique()) == count
        assert torch.equal(matched[:count], matches[image, indices[:count]].long())
        assert torch.equal(boxes[:count], anchors[indices[:count]])
        assert torch.equal(labels[:positives], targets.labels[image, matched[:positives]])
        expected = BoxCoder(weights).encode_single(targets.boxes[image, matched[:positives]], boxes[:positives])
        assert_agree(deltas[:positives], expected)


def test_sampling_is_uniform_and_follows_the_seed(backend, device):
    anchors, matches = torch.tensor([[0.0, 0, 9, 9]] * 20, device=device), (torch.arange(20, device=device) % 2 - 1)

    def draw(seed, images=2):
        targets = Targets(*(field.expand(images, *field.shape[1:]) for field in one_image([[0, 0, 9, 9]], device)))
        torch.manual_seed(seed)
        return ops.sample_boxes(anchors, matches.expand(images, -1), targets, 8, 0.5).indices

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    counts = draw(1, images=50).flatten().bincount()
    assert ((counts - 20) ** 2 / (20 * 0.6)).sum() < 45  # chi-squared at 18 degrees: p = 0.0004
