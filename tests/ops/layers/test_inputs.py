"""Images and targets on their way into a network, against torchvision's transform."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from tridet import ops
from tridet.diagnostics.agreement import assert_agree
from tridet.fusion.swap import swap
from tridet.ops.layers.pad_targets import pad_targets
from tridet.patch.torchvision.transform import FastTransform

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
sides = st.integers(5, 40)


@pytest.mark.parametrize("fixed_size", [None, (11, 7)])
@given(sizes=st.lists(st.tuples(sides, sides), min_size=1, max_size=2))
def test_resizing_and_padding_equal_torchvisions(sizes, fixed_size, backend, device):
    images = [torch.rand(3, *size, device=device) for size in sizes]
    boxes = [torch.rand(index * 2, 4, device=device).cumsum(1) for index in range(len(sizes))]
    targets = [{"boxes": own, "labels": torch.arange(len(own), device=device)} for own in boxes]
    stock, fast = (GeneralizedRCNNTransform((9, 13), 17, MEAN, STD, 4, fixed_size) for _ in range(2))
    swap(fast, FastTransform)
    results = []
    for transform in (fast, stock):
        torch.manual_seed(0)
        results.append(transform(images, targets))
    (found, found_targets), (expected, expected_targets) = results
    assert found.image_sizes == expected.image_sizes
    assert_agree(found.tensors, expected.tensors)
    torch.testing.assert_close(found_targets, expected_targets, rtol=0, atol=0)
    padded = pad_targets(targets, sizes, found.image_sizes, device, range(2))
    assert padded.image_sizes.tolist() == list(map(list, found.image_sizes))
    assert not padded.faults.any()
    for image, target in enumerate(expected_targets):
        assert torch.equal(padded.boxes[image, : padded.counts[image]], target["boxes"])
        assert torch.equal(padded.labels[image, : padded.counts[image]], target["labels"])


def test_a_fault_is_found_among_many_boxes(backend, device):
    targets = [{"boxes": torch.tensor([[0.0, 0, 1, 1]] * 300), "labels": torch.zeros(300).long()} for _ in range(4)]
    targets[1]["boxes"][7, 3] = 0
    targets[2]["boxes"][299, 0] = torch.nan
    targets[3]["labels"][130] = -2
    targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
    padded = pad_targets(targets, [(5, 5)] * 4, [(5, 5)] * 4, device, range(1))
    assert padded.faults.tolist() == [0, 8, 300, 131]
    assert padded.labels[3, 130] == -1  # never `IGNORED`, which torchvision does not have


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_padded_batch_of_bytes(layout, backend, device):
    pixels = torch.randint(256, (2, 3, 5, 400), dtype=torch.uint8, device=device).contiguous(memory_format=layout)
    expected = torch.zeros(2, 3, 6, 402, device=device)
    expected[..., :5, :400] = (pixels / 255 - torch.tensor(MEAN).view(3, 1, 1).to(device)) / torch.tensor(STD).view(
        3, 1, 1
    ).to(device)
    expected[0, :, 3:] = 0
    expected[1, :, :, 350:] = 0
    assert_agree(
        ops.normalize_images(pixels, torch.tensor([[3, 400], [5, 350]], device=device), MEAN, STD, (6, 402)), expected
    )
