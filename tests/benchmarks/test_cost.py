import pytest
import torch
import torchvision

import tridet
from bench.harness.cost import batched_nms_as_on_cuda, count, measure
from bench.harness.inputs import setting


def test_a_count_without_running_kernels_equals_one_with(device):
    pytest.importorskip("triton")
    boxes = setting(device, 1).random_boxes(40)
    scores = torch.rand(40, device=device)

    def work():
        kept = tridet.ops.nms(boxes, scores, 0.5)
        return tridet.ops.box_iou(boxes, boxes)[kept]

    with tridet.backend("triton"):
        quick = count(work, allow_syncs=True)
        full = measure(work, allow_syncs=True)
    assert quick.by_name == full.by_name
    assert quick.syncs == full.syncs == 1


def test_a_product_costs_one_launch_and_its_operands_bytes(device):
    values = torch.ones(1000, device=device)
    cost = measure(lambda: values.view(10, 100) * values.view(10, 100))
    assert (cost.launches, cost.syncs, cost.bytes) == (1, 0, 12_000)


@pytest.mark.parametrize(("boxes", "calls"), [(2000, 1), (25_001, 50)])
def test_torchvisions_batched_nms_takes_the_branch_of_a_gpu(boxes, calls, device):
    arguments = setting(device, 1).random_boxes(boxes), torch.rand(boxes, device=device)
    groups = torch.arange(boxes, device=device) % 50
    with batched_nms_as_on_cuda():
        cost = count(lambda: torchvision.ops.batched_nms(*arguments, groups, 0.5), allow_syncs=True)
    assert cost.by_name["nms"] == calls
