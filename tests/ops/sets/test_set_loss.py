"""The forms of input that `set_assign` and `set_loss` take, odd and bad input, and what a call costs."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_convert, box_iou, generalized_box_iou

import tridet
from bench.harness.cost import count
from tests.support.processes import ENVIRONMENT, ROOT
from tests.support.sets import CLASSES, random_boxes, random_predictions, random_targets, with_gradients
from tridet import FlatTargets, Targets, ops
from tridet.diagnostics.agreement import assert_agree
from tridet.ops.sets.set_loss import set_loss_table

CONFIG = ops.SetConfig.rt_detr()


def xyxy(boxes):
    return box_convert(boxes, "cxcywh", "xyxy")


def assert_all_agree(actual, expected):
    for ours, wanted in zip(actual, expected, strict=True):
        assert_agree(ours, wanted)


def test_more_boxes_than_queries_and_pixel_targets(backend, device):
    optimize = pytest.importorskip("scipy.optimize")
    logits, boxes = random_predictions(3, 4, device=device)
    targets = random_targets((7, 0, 2), device)
    sizes = torch.tensor([[40, 90], [1, 1], [64, 32]], device=device)
    pixels = [t | {"boxes": xyxy(t["boxes"]) * size.flip(0).repeat(2)} for t, size in zip(targets, sizes)]
    assigned = ops.set_assign(logits, boxes, pixels, ops.SetConfig.detr(), image_sizes=sizes)
    for image, target in enumerate(targets):
        own = boxes[image].detach()
        cost = 5 * torch.cdist(own, target["boxes"], p=1) - logits[image].detach().softmax(1)[:, target["labels"]]
        cost -= 2 * generalized_box_iou(xyxy(own), xyxy(target["boxes"]))
        rows, columns = optimize.linear_sum_assignment(cost.cpu())
        box_index, labels, quality = (field[0, image] for field in assigned)
        assert (box_index >= 0).sum() == (labels >= 0).sum() == len(rows)
        assert box_index[rows].tolist() == columns.tolist()
        assert torch.equal(labels[rows], target["labels"][columns])
        assert_agree(quality[rows], box_iou(xyxy(own), xyxy(target["boxes"]))[rows, columns])


def test_every_form_of_input_gives_the_same_losses(backend, device):
    logits, boxes = random_predictions(2, 2, 5, device=device)
    targets = random_targets((2, 1), device)
    with tridet.backend("reference"):
        expected = with_gradients(ops.set_loss(logits, boxes, targets, CONFIG), [logits, boxes])
    padded = Targets.from_list(targets)
    padded.boxes[1, 1] = torch.nan
    padded.labels[1, 1] = 99
    order = torch.tensor([3, 2, 0, 1], device=device)
    image_index = torch.tensor([-1, 1, 0, 0], device=device)
    flat = FlatTargets(padded.boxes.flatten(0, 1)[order], padded.labels.flatten()[order], image_index)
    transposed = torch.cat([logits, logits], 2).transpose(0, 1).contiguous().transpose(0, 1)[:, :, 5:]
    for arguments in [(transposed, boxes.mT.contiguous().mT, padded), (list(logits), list(boxes), flat)]:
        assert_all_agree(with_gradients(ops.set_loss(*arguments, CONFIG), [logits, boxes]), expected)


def test_other_libraries_rules_equal_the_reference(kernels, device):
    loss = ops.SetClassLoss("varifocal", 0.25, 1.5)
    changes = {"non_finite_cost": "zero", "divisor": "pairs", "iou_eps": 1e-2, "cost_gamma": 1.5, "cost_alpha": 0.4}
    config = ops.SetConfig.d_fine(class_loss=loss, clamp_boxes=True, **changes)
    logits, boxes = zip(random_predictions(2, 1, 7, device=device), random_predictions(1, 3, device=device))
    targets = random_targets((4,), device)
    results = []
    for name in ("triton", "reference"):
        with tridet.backend(name):
            stretched = [2 * part - 0.3 for part in boxes]
            table = set_loss_table(
                logits, stretched, targets, config, denoising=(1, 2), cardinality=True, abstaining_set=1
            )
        results.append(with_gradients(dict(zip(*table)), [*logits, *boxes]))
    assert_all_agree(*results)
    losses = dict(zip(table.names, table.values.tolist()))
    assert losses["denoising_classification"][2] == losses["denoising_l1"][2] == 0
    assert losses["cardinality_error"][2] == abs((logits[1].amax(2) > 0).sum() - 4)


def test_the_union_takes_the_box_with_most_votes_and_then_the_lowest(backend, device):
    logits, boxes = random_predictions(3, 1, 4, device=device)
    targets = random_targets((3,), device)
    box_index = torch.tensor([[[2, 1, -1, -1]], [[2, 0, 1, -1]], [[0, 2, -1, -1]]], device=device)
    l1 = ops.set_loss(logits, boxes, targets, ops.SetConfig.d_fine(), assignment=box_index)["l1"]
    assert_agree(l1, (boxes[:, 0, :3] - targets[0]["boxes"][[2, 0, 1]]).abs().sum((1, 2)) / 3)


def test_a_batch_without_boxes(backend, device):
    logits, boxes = random_predictions(2, 3, device=device)
    losses = ops.set_loss(logits, boxes, random_targets((0, 0), device), CONFIG)
    table, _, box_gradient = with_gradients(losses, [logits, boxes])
    assert_agree(table[0, 0], (0.75 * logits.sigmoid() ** 2 * torch.nn.functional.softplus(logits)).sum())
    assert not table[1:].any()
    assert not box_gradient.any()


@pytest.mark.parametrize("preset", ["detr", "rt_detr"])
def test_nan_reaches_its_own_loss_and_no_other(preset, backend, device):
    logits, boxes = (tensor.detach() for tensor in random_predictions(2, 1, 4, device=device))
    logits[0, 0, 0] = boxes[1, 0, 1, 2] = torch.nan
    arguments = logits, boxes, random_targets((3,), device), getattr(ops.SetConfig, preset)()
    assignment = ops.set_assign(*arguments)
    assert (assignment.box_index[:, 0] < 0).nonzero().tolist() == [[0, 0], [1, 1]]
    losses = ops.set_loss(*arguments, assignment=assignment)
    assert [loss.isnan().tolist() for loss in losses.values()] == [[True, False], [False, True], [False, True]]


@pytest.mark.parametrize(("label", "index"), [(CLASSES, None), (-2, None), (0, 2), (0, -2)])
def test_a_label_without_a_class_or_an_index_without_a_box_gives_nan(label, index, backend, device):
    targets = random_targets((2,), device)
    targets[0]["labels"][1] = label
    assignment = index and torch.tensor([[[index]]], device=device)
    losses = ops.set_loss(*random_predictions(1, 1, device=device), targets, CONFIG, assignment=assignment)
    assert [loss.isnan().item() for loss in losses.values()] == [True, False, False]


@pytest.mark.parametrize("preset", ["detr", "deformable_detr", "rf_detr"])
def test_saturated_logits_give_finite_losses_and_gradients(preset, backend, device):
    logits, boxes = random_predictions(1, 3, device=device)
    logits = (logits.detach().sign() * 6e4).half().requires_grad_()
    losses = ops.set_loss(logits, boxes, random_targets((2,), device), getattr(ops.SetConfig, preset)(groups=1))
    assert all(result.isfinite().all() for result in with_gradients(losses, [logits, boxes]))


def training_call(preset, boxes_per_image, device):
    """Eight images with the decoder's six sets, denoising and the encoder's set, forward and backward."""
    config = getattr(ops.SetConfig, preset)(groups=1)
    logits, boxes = zip(*[random_predictions(*shape, device=device) for shape in [(6, 8, 500), (8, 300)]])
    targets = random_targets([boxes_per_image] * 8, device)
    inputs = [*logits, *boxes]
    bins = None
    if config.union:
        inputs.append(torch.zeros(6, 8, 500, 132, device=device, requires_grad=True))
        bins = ops.SetBins(inputs[-1], boxes[0], inputs[-1][-1], logits[0][-1])

    def call():
        losses = list(ops.set_loss(logits, boxes, targets, config, denoising=(2, 50), bins=bins).values())
        torch.autograd.grad(losses, inputs, [losses[0].detach()] * len(losses))

    return call


@pytest.mark.parametrize(("preset", "launches"), [("detr", 10), ("rt_detr", 9), ("rf_detr", 9), ("d_fine", 11)])
def test_launches_and_no_sync(preset, launches, kernels, device):
    cost = count(training_call(preset, 50, device))
    assert (cost.launches, cost.syncs) == (launches, 0), cost.by_name


def test_memory_is_that_of_the_costs_and_gradients(kernels, device):
    allocated = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tridet":
                with self:
                    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not op.is_view:
                allocated.append(result.nbytes)
            return result

    def watched():
        allocated.clear()
        with Allocations():
            call()

    call = training_call("rt_detr", 1000, device)
    count(watched)
    needed = 4 * 7 * 8 * 300 * (1000 + CLASSES)
    assert needed < sum(allocated) < 1.1 * needed


@pytest.mark.slow
def test_compiles_as_one_graph_with_symbolic_sizes(backend, device):
    logits, boxes = random_predictions(1, 2, 9, device=device)
    bin_logits = torch.randn(1, 2, 9, 20, device=device, requires_grad=True)
    bins = ops.SetBins(bin_logits, random_boxes(2, 9, device=device), -bin_logits[0].detach(), logits[0].detach())
    config = ops.SetConfig.d_fine()

    def call(logits, boxes, bins, targets, denoising):
        losses = ops.set_loss(logits, boxes, targets, config, denoising=denoising, bins=bins)
        return losses, ops.set_assign(logits, boxes, targets, config).quality, ops.linear_assignment(logits)

    for tensor in (logits, boxes, *bins[:4]):
        torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 2)
    arguments = logits, boxes, bins, random_targets((2, 1), device), (1, 2)
    results = [function(*arguments) for function in (torch.compile(call, fullgraph=True, backend="aot_eager"), call)]
    assert_all_agree(*[[*with_gradients(losses, [logits, boxes, bin_logits]), *rest] for losses, *rest in results])


@pytest.mark.slow
def test_two_ranks_give_the_joint_batchs_losses_and_gradients():
    pytest.importorskip("triton")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    script = ROOT / "tests" / "support" / "two_ranks_sets.py"
    subprocess.run([*torchrun, script], env=ENVIRONMENT | {"TRITON_INTERPRET": "1"}, check=True, timeout=300)


def bins_of(layers=2, width=20, **numbers):
    logits = torch.zeros(layers, 1, 6, width)
    return ops.SetBins(logits, torch.zeros(1, 6, 4), logits[0], torch.zeros(1, 6, CLASSES), **numbers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": ops.DenseConfig()}, "config must be a SetConfig"),
        ({"logits": []}, "logits is an empty list"),
        ({"logits": torch.zeros(6, CLASSES)}, r"logits must be \[S, B, Q"),
        ({"logits": torch.zeros(2, 1, 6, CLASSES, dtype=torch.int64)}, "logits must be float32"),
        ({"boxes": torch.zeros(2, 1, 5, 4)}, r"boxes must be \[2, 1, 6, 4\]"),
        ({"boxes": [torch.zeros(1, 6, 4)] * 2}, "logits has 1 tensors, but boxes 2"),
        ({"targets": random_targets((1, 1))}, "there are 1 images but targets for 2"),
        ({"targets": [{"boxes": torch.zeros(1, 4)}]}, "a tensor under 'labels'"),
        ({"targets": random_targets((1,), "meta")}, "the targets are on meta"),
        ({"config": ops.SetConfig.rf_detr()}, "6 queries do not make 13 equal groups"),
        ({"denoising": (1, 3)}, "after 6 denoising queries"),
        ({"denoising": (1, -1)}, "integers of at least 0"),
        ({"image_sizes": torch.ones(2)}, r"image_sizes must be \[1, 2\]"),
        ({"assignment": torch.zeros(1, 6, dtype=torch.int64)}, r"box_index must be \[2, 1, 6\]"),
        ({"bins": bins_of(width=16)}, "an odd number"),
        ({"bins": bins_of(layers=3)}, "has 3 layers"),
        ({"bins": bins_of(temperature=0)}, "finite and above 0"),
    ],
)
def test_bad_arguments(changes, message):
    logits, boxes = random_predictions(2, 1, 6)
    arguments = {"logits": logits, "boxes": boxes, "targets": random_targets((1,)), "config": CONFIG}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.set_loss(**arguments | changes)


@pytest.mark.parametrize(
    "changes", [{"cost_weights": (0, 0, 0)}, {"cost_weights": (1, 2)}, {"groups": 0}, {"class_loss": "focal"}]
)
def test_bad_configs(changes):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(changes))} must be"):
        ops.SetConfig(**changes)
