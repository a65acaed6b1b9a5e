import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops.boxes import _batched_nms_vanilla

import tridet
from bench.harness import cost
from tridet import ops
from tridet.diagnostics.agreement import assert_agree
from tridet.ops.detections.candidates import Candidates
from tridet.ops.detections.nms import keep_detections, keep_proposals

THRESHOLDS = st.sampled_from([0.0, 0.25, 0.5, 0.75, 1.0])  # exact in float32, where torchvision compares in float64


def crowd(count, seed=0, extent=30):
    """Integer boxes, among which IoU often equals a threshold; distinct scores; three groups."""
    generator = torch.Generator().manual_seed(seed)
    corner, sides = (torch.randint(high, (count, 2), generator=generator) for high in (extent, 12))
    scores, groups = torch.randperm(count, generator=generator).float(), torch.randint(3, (count,), generator=generator)
    return torch.cat([corner, corner + sides], 1).float(), scores, groups


def kept(boxes, scores, threshold, device, groups=None, dtype=torch.float32):
    boxes, scores = torch.tensor(boxes, dtype=dtype, device=device), torch.tensor(scores, device=device)
    if groups is None:
        return ops.nms(boxes, scores, threshold).tolist()
    return ops.batched_nms(boxes, scores, torch.tensor(groups, device=device), threshold).tolist()


@given(count=st.sampled_from([0, 1, 2, 64, 65, 200]), seed=st.integers(0, 999), threshold=THRESHOLDS)
def test_keeps_torchvisions_indices(every_backend, device, count, seed, threshold):
    boxes, scores, groups = crowd(count, seed)
    tied = scores // 7
    assert (
        ops.nms(boxes.to(device), tied.to(device), threshold).tolist()
        == torchvision.ops.nms(boxes, tied, threshold).tolist()
    )
    actual = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), threshold)
    assert actual.dtype == torch.int64
    assert actual.tolist() == _batched_nms_vanilla(boxes, scores, groups, threshold).tolist()


@pytest.fixture(params=["chunks", "one launch", "torch", "reference"])
def every_path(request, monkeypatch):
    """Each backend, and each way of the kernels. Short chunks let a few boxes take the path of many thousands."""
    if request.param in ("chunks", "one launch"):
        request.getfixturevalue("kernels")
        monkeypatch.setattr("tridet_kernels.detections.nms.CHUNK", 64)
        for name in ("SMALL_LIMIT", "SMALL_LIMIT_OF_MANY"):
            monkeypatch.setattr(f"tridet_kernels.detections.nms.{name}", 0 if request.param == "chunks" else 10**6)
        yield
    else:
        with tridet.backend(request.param):
            yield


def test_sets_of_several_chunks(every_path, device):
    boxes, scores, groups = crowd(300)
    expected = _batched_nms_vanilla(boxes, scores, groups, 0.25).tolist()
    inputs = [tensor.to(device) for tensor in (boxes, scores, groups)]
    assert ops.batched_nms(*inputs, 0.25).tolist() == expected
    indices, _ = ops.padded_nms(inputs[0][None], inputs[1][None], 0.25, 70, groups=inputs[2][None])
    assert indices[0].tolist() == expected[:70]


@pytest.mark.parametrize("selected", [0, 2**30], ids=["radix sort", "select"])
def test_both_sorts_keep_ties_in_order(selected, kernels, device, monkeypatch):
    monkeypatch.setattr("tridet_kernels.detections.nms.MAX_SELECT_WORK", selected)
    boxes, scores, _ = crowd(600)
    tied = scores // 7 - 80
    indices, _ = ops.padded_nms(boxes[None].to(device), tied[None].to(device), 0.25, 60)
    assert indices[0].tolist() == torchvision.ops.nms(boxes, tied, 0.25)[:60].tolist()


@pytest.mark.parametrize("real", [0, 64, 100])
def test_detections_leave_out_padding(real, every_path, device):
    boxes, scores, labels = crowd(200)
    scores[real:] = -torch.inf
    expected = _batched_nms_vanilla(boxes[:real], scores[:real], labels[:real], 0.25)
    actual = keep_detections(Candidates(*(tensor[None].to(device) for tensor in (boxes, scores, labels))), 0.25, 150)
    padding = 150 - len(expected)
    assert actual.counts.tolist() == [len(expected)]
    assert actual.boxes[0].tolist() == boxes[expected].tolist() + [[0] * 4] * padding
    assert actual.scores[0].tolist() == scores[expected].tolist() + [0] * padding
    assert actual.labels[0].tolist() == labels[expected].tolist() + [-1] * padding


@pytest.mark.slow
def test_a_large_set(every_backend, device):
    boxes, scores, groups = crowd(100_000 if device.type == "cuda" else 2200, extent=40)
    actual = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.25)
    assert actual.tolist() == _batched_nms_vanilla(boxes, scores, groups, 0.25).tolist()


@pytest.mark.parametrize("limit", [7, 500])
def test_proposals_are_the_best_survivors_of_all_levels(limit, every_path, device):
    """Logits tie within and across levels, and some candidates are padding."""
    boxes, logits, _ = (tensor.unflatten(0, (2, -1)) for tensor in crowd(2 * 3 * 80))
    logits = (logits // 32 - 7).view(2, 3, 80).sort(descending=True).values.flatten(1)
    logits[0, ::7] = logits[1, 80:160] = -torch.inf
    levels = torch.arange(240) // 80
    candidates = Candidates(boxes.to(device), logits.to(device), levels.to(device).expand(2, -1))
    actual = keep_proposals(candidates, 3, 0.25, limit)
    for image, count in enumerate(actual.counts.tolist()):
        real = logits[image].isfinite().nonzero()[:, 0]
        untied = logits[image, real] - real / 256
        expected = real[_batched_nms_vanilla(boxes[image, real], untied, levels[real], 0.25)][:limit]
        assert actual.boxes[image, :count].tolist() == boxes[image, expected].tolist()
        assert_agree(actual.scores[image, :count], logits[image, expected].sigmoid())
        assert not actual.boxes[image, count:].any()
        assert not actual.scores[image, count:].any()


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7, 0.9])
def test_near_the_threshold_it_decides_as_a_float32_division_does(threshold, every_backend, device):
    """The IoU of each pair is within a few roundings of the threshold."""
    pairs = 60
    large = F.pad(10 + 90 * torch.rand(pairs, 2), (2, 0))
    small = large * torch.tensor([1, 1, 1, threshold])
    small.view(torch.int32)[:, 3] += torch.randint(-1, 3, (pairs,), dtype=torch.int32)
    above = torchvision.ops.box_iou(large, small).diagonal() > threshold
    assert 0 < above.sum() < pairs
    boxes = torch.cat([large, small]).to(device)
    actual = ops.batched_nms(
        boxes, torch.zeros_like(boxes[:, 0]), torch.arange(pairs, device=device).repeat(2), threshold
    )
    assert actual[pairs:].tolist() == (pairs + (~above).nonzero()[:, 0]).tolist()


@pytest.mark.parametrize("threshold", [-torch.inf, -0.5, 0.0, 0.5, torch.inf])
def test_inverted_and_empty_boxes_at_any_threshold(threshold, every_backend, device):
    boxes = [[5, 5, 5, 5], [5, 5, 5, 5], [30, 0, 0, 30], [0, 0, 9, 9], [0, 0, 9, 8], [9, 9, 0, 0]]
    scores = [6.0, 5, 4, 3, 2, 1]
    expected = torchvision.ops.nms(torch.tensor(boxes).float(), torch.tensor(scores), threshold)
    assert kept(boxes, scores, threshold, device) == expected.tolist()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_trace_is_right_on_new_input(backend, device):
    def call(boxes, scores, groups):
        return ops.batched_nms(boxes, scores, groups, 0.25), ops.nms(boxes, scores, 0.25)

    first, second = ([tensor.to(device) for tensor in crowd(count, seed=count)] for count in (20, 90))
    traced = torch.jit.trace(call, first, check_trace=False)
    torch.testing.assert_close(traced(*second), call(*second))
    with pytest.raises(RuntimeError, match="cannot follow"):
        torch.jit.trace(lambda boxes, scores: ops.padded_nms(boxes[None], scores[None], 0.5, 3), first[:2])


def test_torchvisions_names_can_be_rebound(monkeypatch):
    monkeypatch.setattr(torchvision.ops, "nms", ops.nms)
    monkeypatch.setattr(torchvision.ops.boxes, "nms", ops.nms)
    assert torchvision.ops.batched_nms(*crowd(50), 0.25).tolist() == ops.batched_nms(*crowd(50), 0.25).tolist()


def test_a_chain_in_which_each_box_decides_the_next(every_path, device):
    boxes = [[4 * index, 0, 4 * index + 10, 10] for index in range(70)]
    assert kept(boxes, [-float(index) for index in range(70)], 0.3, device) == list(range(0, 70, 2))


@settings(max_examples=6)
@given(seed=st.integers(0, 999), limit=st.sampled_from([1, 9, 150]), grouped=st.booleans())
def test_padded(every_backend, device, seed, limit, grouped):
    (boxes, scores, groups), counts = [x.unflatten(0, (3, 90)) for x in crowd(270, seed)], [90, 0, 41]
    groups = groups * grouped
    boxes[2, 41:], scores[2, 41:] = torch.nan, torch.inf
    options = {"groups": groups.to(device) if grouped else None, "counts": torch.tensor(counts, device=device)}
    indices, totals = ops.padded_nms(boxes.to(device), scores.to(device), 0.25, limit, **options)
    for image, count in enumerate(counts):
        expected = _batched_nms_vanilla(*(x[image, :count] for x in (boxes, scores, groups)), 0.25).tolist()[:limit]
        assert totals[image] == len(expected)
        assert indices[image].tolist() == expected + [-1] * (limit - len(expected))


def test_padded_never_reads_the_device(kernels, device):
    boxes, scores, groups = (x.unflatten(0, (2, -1)).to(device) for x in crowd(200))
    counted = cost.count(lambda: ops.padded_nms(boxes, scores, 0.5, 10, groups=groups))
    assert (counted.launches, counted.syncs) == (3, 0)


def test_ties_go_to_the_lowest_index(every_backend, device):
    count = 200 if every_backend == "triton" and device.type == "cpu" else 1001  # torchvision's changes at 1,000
    boxes = [[3 * index, 0, 3 * index + 1, 1] for index in range(count)]
    assert kept(boxes, [0.5] * count, 0.5, device, [index % 7 for index in range(count)]) == list(range(count))
    assert kept(boxes[:2], [-0.0, 0.0], 0.5, device) == [0, 1]


@pytest.mark.parametrize("groups", [[0, 1], [-1, 1], [2**40, 2**40 + 1], [0.25, 0.5]])
def test_groups_do_not_interfere(groups, every_backend, device):
    assert kept([[-11, -11, 0, 0]] * 2, [0.9, 0.8], 0.5, device, groups) == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_any_dtype_under_autocast(dtype, every_backend, device):
    with torch.autocast(device.type, torch.float16):
        assert kept([[896, 896, 1000, 1000]] * 2, [0.9, 0.8], 0.5, device, [70, 70], dtype) == [0]
    boxes = torch.tensor([[0.0, 0, 9, 9]] * 2, device=device)
    assert ops.nms(boxes, torch.tensor([1, 2], dtype=dtype, device=device), 0.5).tolist() == [1]


@pytest.mark.parametrize("tenths", [3, 5, 7])
@pytest.mark.parametrize("groups", [None, [4, 4]])
def test_an_iou_equal_to_the_threshold_is_kept(tenths, groups, every_backend, device):
    assert kept([[0, 0, 10, 10], [0, 0, 10, tenths]], [0.9, 0.8], tenths / 10, device, groups) == [0, 1]


@pytest.mark.parametrize("groups", [None, [0, 0, 0, 0]])
def test_nan_ranks_last_and_harms_no_other_box(groups, every_backend, device):
    boxes, scores = (
        [[0, 0, 9, 9], [0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]],
        [torch.nan, 0.1, torch.nan, -torch.inf],
    )
    assert kept(boxes, scores, 0.5, device, groups) == [1, 3, 2]
    boxes[2] = [torch.nan, 0, torch.inf, 9]
    assert kept(boxes, [0.5, 0.4, 0.9, 0.1], 0.5, device, groups) == [2, 0, 3]


def test_bad_arguments():
    boxes, scores, groups = crowd(5)
    for call, message in [
        (lambda: ops.nms(boxes[:, :3], scores, 0.5), r"boxes must be \[N, 4\]"),
        (lambda: ops.nms(boxes, scores[:4], 0.5), r"scores must be \[5\]"),
        (lambda: ops.nms(boxes, scores, torch.nan), "iou_threshold"),
        (lambda: ops.batched_nms(boxes, scores, groups[:4], 0.5), r"idxs must be \[5\]"),
        (lambda: ops.padded_nms(boxes, scores, 0.5, 3), r"boxes must be \[B, N, 4\]"),
        (lambda: ops.padded_nms(boxes[None], scores[None], 0.5, 0), "max_output"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_of_either_sign_ranks_last_in_a_long_row(dtype, every_backend, device):
    """A GPU sorts long rows by their bits."""
    boxes = torch.tensor([[3.0 * index, 0, 3 * index + 1, 1] for index in range(300)], device=device)
    scores = torch.tensor([torch.nan, -torch.nan, -torch.inf] * 100, dtype=dtype, device=device)
    assert ops.nms(boxes, scores, 0.5).tolist() == sorted(range(300), key=lambda index: index % 3 != 2)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_padded_with_no_images_or_no_boxes(shape, every_backend, device):
    scores = torch.zeros(shape, device=device)
    indices, counts = ops.padded_nms(scores.new_zeros(*shape, 4), scores, 0.5, 400)
    assert indices.tolist() == [[-1] * 400] * shape[0]
    assert counts.tolist() == [0] * shape[0]


def test_large_groups_without_the_kernels(device):
    """Here each group has a call of its own."""
    boxes, scores, groups = crowd(900)
    with tridet.backend("torch"):
        actual = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.25)
    assert actual.tolist() == _batched_nms_vanilla(boxes, scores, groups, 0.25).tolist()
