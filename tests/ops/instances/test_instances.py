"""Pasting masks and decoding keypoints, against torchvision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import roi_heads

from bench.harness.cost import count
from tridet.ops.instances.keypoints import heatmaps_to_keypoints
from tridet.ops.instances.paste_masks import paste_masks

pytestmark = pytest.mark.usefixtures("backend")
BAD_BOXES = [[torch.nan, 0, 9, 9], [0, 0, torch.inf, 9], [-1e30, -1e30, 1e30, 1e30]]


def boxes_in(size, number, generator):
    """Some are smaller than a pixel, and some touch the border."""
    corners = (torch.rand(number, 2, 2, generator=generator) * 1.2 - 0.1).clamp(0, 1) * torch.tensor(size[::-1])
    corners[::3, 1] = corners[::3, 0] - 0.3
    return torch.cat([corners.amin(1), corners.amax(1)], 1).clamp(min=0)


@given(st.integers(0, 999), st.tuples(st.integers(9, 110), st.integers(9, 110)), st.integers(2, 28), st.integers(0, 2))
def test_pasted_masks_are_torchvisions(device, seed, size, side, padding):
    generator = torch.Generator().manual_seed(seed)
    masks = torch.rand(3, 1, side, side, generator=generator)
    boxes = boxes_in(size, 3, generator)
    pasted = paste_masks(masks.to(device), boxes.to(device), size, padding)
    torch.testing.assert_close(pasted.cpu(), roi_heads.paste_masks_in_image(masks, boxes, size, padding))


def test_a_batch_has_its_own_sizes_and_may_have_empty_images(device):
    generator = torch.Generator().manual_seed(0)
    sizes = [(95, 101), (8, 8), (17, 23)]
    masks = [torch.rand(number, 1, 7, 7, generator=generator).to(device) for number in (2, 0, 3)]
    boxes = [boxes_in(size, len(image_masks), generator).to(device) for size, image_masks in zip(sizes, masks)]
    expected = list(map(roi_heads.paste_masks_in_image, masks, boxes, sizes))
    torch.testing.assert_close(paste_masks(masks, boxes, sizes), expected)
    assert paste_masks(masks[1], boxes[1], sizes[1]).shape == (0, 1, 8, 8)


def test_under_autocast_masks_are_float32_as_torchvisions_are_on_a_gpu(device):
    masks = torch.rand(1, 1, 4, 4, device=device).bfloat16()
    boxes = torch.tensor([[1.0, 2, 9, 7]], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        pasted = paste_masks(masks, boxes, (12, 12))
    torch.testing.assert_close(pasted, roi_heads.paste_masks_in_image(masks.float(), boxes, (12, 12)))
    assert paste_masks(masks, boxes, (12, 12)).dtype == torch.bfloat16


def test_a_bad_or_distant_box_gets_an_empty_mask(device):
    boxes = torch.tensor([*BAD_BOXES, [50, 50, 60, 60], [-30, -30, -20, -20], [9, 9, 2, 2], [2, 2, 9, 9]]).to(device)
    masks = torch.ones(len(boxes), 1, 4, 4, device=device)
    pasted = paste_masks(masks, boxes, (12, 12))
    assert not pasted[:-1].any()
    torch.testing.assert_close(pasted[-1:], roi_heads.paste_masks_in_image(masks[-1:], boxes[-1:], (12, 12)))


def test_masks_get_torchvisions_gradient(device):
    masks = torch.rand(2, 1, 5, 5, device=device, requires_grad=True)
    boxes = torch.tensor([[1.0, 2, 15, 11], [4, 0, 9, 19]], device=device)
    upstream = torch.rand(2, 1, 20, 16, device=device)
    pastes = paste_masks, roi_heads.paste_masks_in_image
    torch.testing.assert_close(
        *(torch.autograd.grad(paste(masks, boxes, (20, 16)), masks, upstream) for paste in pastes)
    )


@given(st.integers(0, 999), st.integers(2, 20), st.integers(2, 20))
def test_keypoints_are_torchvisions(device, seed, height, width):
    generator = torch.Generator().manual_seed(seed)
    heatmaps = torch.randn(2, 1, height, width, generator=generator)
    boxes = boxes_in((40, 50), 2, generator)
    keypoints, scores = heatmaps_to_keypoints(heatmaps.to(device), boxes.to(device))
    torch.testing.assert_close((keypoints.cpu(), scores.cpu()), roi_heads.heatmaps_to_keypoints(heatmaps, boxes))


def test_a_tie_goes_to_the_first_pixel_and_nan_spoils_only_its_own_keypoint(device):
    heatmaps = torch.zeros(4, 2, 6, 6, device=device)
    heatmaps[0, 1, 4, 4] = torch.nan
    boxes = torch.tensor([[10.0, 20, 50, 40], *BAD_BOXES], device=device)
    keypoints, scores = heatmaps_to_keypoints(heatmaps, boxes)
    expected = roi_heads.heatmaps_to_keypoints(heatmaps[:1], boxes[:1])
    torch.testing.assert_close((keypoints[:1], scores[:1]), expected, equal_nan=True)
    assert keypoints[0, 0].tolist() == [10.5, 20.5, 1]
    assert keypoints[1:, :, :2].isnan().all()
    assert scores[1:].isnan().all()


def test_any_number_takes_a_few_launches_and_no_sync(backend, device):
    if backend != "triton":
        pytest.skip("counts the kernels' launches")
    masks = list(torch.rand(4, 3, 1, 4, 4, device=device))
    boxes = list(torch.tensor([1.0, 1, 6, 6], device=device).repeat(4, 3, 1))
    for call in (
        lambda: paste_masks(masks, boxes, [(8, 8)] * 4),
        lambda: heatmaps_to_keypoints(torch.cat(masks), torch.cat(boxes)),
    ):
        cost = count(call)
        assert cost.launches <= 5
        assert cost.syncs == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda masks, boxes: paste_masks(masks[:, 0], boxes, (8, 8)), r"masks must be \[N, 1, M, M\]"),
        (lambda masks, boxes: paste_masks(masks, boxes[:1], (8, 8)), r"boxes must be \[2, 4\]"),
        (lambda masks, boxes: paste_masks(masks, boxes, (2**16, 2**16)), "under 2\\^31 pixels"),
        (lambda masks, boxes: paste_masks(masks, boxes, (8, 8), -1), "padding"),
        (lambda masks, boxes: paste_masks([masks], [boxes], []), "an entry for each image"),
        (lambda masks, boxes: heatmaps_to_keypoints(masks, boxes[:1]), r"boxes must be \[2, 4\]"),
        (lambda masks, boxes: heatmaps_to_keypoints(masks[:, :0], boxes), "at least one keypoint"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(torch.rand(2, 1, 4, 4), torch.rand(2, 4))
