"""Every op under `torch.compile(fullgraph=True)`, and its registration under `opcheck`."""

import pytest
import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tridet import ops
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import Setting, all_workloads

STRIDES = (8, 16)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def calls(s):
    maps, boxes, others = s.maps(4, STRIDES), s.random_boxes(2, 2), s.random_boxes(2, 2).requires_grad_()
    pyramid, targets = ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=32), s.targets(4)
    distances, centerness = s.maps(4, STRIDES, 20), s.maps(1, STRIDES)
    return {
        "roi_align": (lambda x: ops.roi_align(x, list(boxes), 2, 1 / 8, 2), maps[0]),
        "roi_pool": (lambda x: ops.roi_pool(x, list(boxes), 2, 1 / 8), maps[0]),
        "multiscale": (lambda x: pyramid({"0": x, "1": maps[1]}, list(boxes), [s.image_size] * 2), maps[0]),
        "box_iou": (lambda x: ops.box_iou(x, x) + ops.generalized_box_iou(x, boxes), others),
        "iou_losses": (
            lambda x: ops.complete_box_iou_loss(x, boxes) + ops.generalized_box_iou_loss(x, boxes, "sum"),
            others,
        ),
        "focal_loss": (lambda x: ops.sigmoid_focal_loss(x, x.detach().sigmoid(), reduction="mean"), maps[0]),
        "fcos_loss": (
            lambda x: sum(
                ops.fcos_loss([x, maps[1]], distances, centerness, targets, STRIDES, ops.FCOSConfig()).values()
            ),
            maps[0],
        ),
    }


@pytest.mark.parametrize("name", calls(Setting(torch.device("cpu"))))
def test_one_graph_with_gradients(name, backend, device):
    call, x = calls(Setting(device))[name]
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    results = [function(x) for function in (torch.compile(call, fullgraph=True, backend=compiler), call)]
    assert_agree(*results)
    assert_agree(*(torch.autograd.grad(result.square().sum(), x)[0] for result in results))


@torch.library.custom_op("tests::mispredicted", mutates_args=())
def mispredicted(x: torch.Tensor) -> torch.Tensor:
    """Channels-last, where tracers expect NCHW, as a convolution's result can be."""
    return x.clone(memory_format=torch.channels_last)


mispredicted.register_fake(lambda x: x.new_empty(x.shape))
mispredicted.register_autograd(lambda _, gradient: gradient)


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "multiscale", "focal_loss", "fcos_loss"])
def test_a_map_whose_layout_the_tracer_mispredicts(name, kernels, device):
    call, x = calls(Setting(device))[name]
    results = [torch.compile(lambda x: call(mispredicted(x)), fullgraph=True, backend="aot_eager")(x), call(x)]
    assert_agree(*results)
    assert_agree(*(torch.autograd.grad(result.square().sum(), x)[0] for result in results))


@pytest.mark.parametrize(
    "boxes", [[], [[0, 0, 9, 9]], [[0, 0, 9, 9]] * 3, [[0, 0, 9, 9], [20, 0, 29, 9], [0, 0, 9, 8]]]
)
def test_nms_is_one_graph_however_many_it_keeps(boxes, backend, device):
    def call(boxes, scores, groups):
        padded = ops.padded_nms(boxes[None], scores[None], 0.5, 2)
        return boxes[ops.nms(boxes, scores, 0.5)], ops.batched_nms(boxes, scores, groups, 0.5), *padded

    boxes = torch.tensor(boxes, dtype=torch.float32, device=device).view(-1, 4)
    inputs = boxes, torch.rand(len(boxes), device=device), torch.arange(len(boxes), device=device) % 2
    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs), call(*inputs))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tridet":
            self.calls.setdefault(op, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args))
        return op(*args, **kwargs or {})


# A network is no op of PyTorch's: tracers see its reference.
NETWORKS = ("residual_block", "top_down_path", "relu_tower", "group_norm_tower", "folded_weights")
NETWORKS += ("bottleneck_block", "frozen_stem")
UPDATES_BUFFERS = ("live_batch_norm",)  # only in eager mode: tracers see the updates as PyTorch's own ops


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload",
    [workload for workload in all_workloads() if workload.name not in NETWORKS + UPDATES_BUFFERS],
    ids=lambda workload: workload.name,
)
def test_fakes_and_schemas(workload, kernels, device):
    setting = Setting(device, workload.dtypes[-1], workload.layouts[-1], image_size=(32, 48), boxes=2)
    call = workload.build(setting)
    with Recorder() as recorder:
        call()
    assert recorder.calls
    for op, arguments in recorder.calls.items():
        # The schema test compares inputs before and after, which a NaN fails.
        for tensor in tree_leaves(arguments):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.nan_to_num_()
        # Tracing with dynamic shapes is slow, so only the RoI ops get the whole check.
        quick = {"test_utils": ("test_schema", "test_faketensor")}
        torch.library.opcheck(
            op, arguments, **{} if op.name().startswith(("tridet::roi_align", "tridet::roi_pool")) else quick
        )


@pytest.mark.slow
def test_inductor_builds_adaptive_roi_align_for_the_cpu():
    level = torch.randn(1, 2, 8, 8)
    rois = torch.tensor([[0.0, 1, 1, 6, 4], [0, 2, 2, 3, 6]])  # 19 samples, which fill no vector
    compiled = torch.compile(ops.roi_align, fullgraph=True)
    assert_agree(compiled(level, rois, 1), torchvision.ops.roi_align(level, rois, 1))
