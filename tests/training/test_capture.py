"""Captured steps, on a GPU or on the stand-in for CUDA graphs."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch

from tests.support import stock, toy
from tridet import Batch
from tridet.diagnostics.agreement import assert_agree
from tridet.models import InferenceStep
from tridet.runtime.collector import collector_paused
from tridet.runtime.distributed import Ranks
from tridet.runtime.graphs import EAGER_CALLS, CudaGraphs
from tridet.training import TrainConfig, TrainStep, make_optimizer, set_learning_rate, train
from tridet.training.state import TrainState

OPTIONS = {
    "fcos_tiny": {"fcos": {"score_threshold": 0.0}},
    "faster_rcnn_tiny": {
        "rpn": {"samples": 4000}
    },  # every anchor and proposal is sampled, so nothing is left to chance
}
each_family = pytest.mark.parametrize("name", OPTIONS)
pytestmark = pytest.mark.usefixtures("cuda_graphs")


def detector(name, device):
    return stock.unsettle(toy.model(name, frozen_norm=True, **OPTIONS[name])).to(device)


def batches(device):
    """Of two shapes in turn. Each is run eagerly, is captured, and is then replayed on other images."""
    return [Batch.from_lists(*stock.batch(device, 1 + number % 2)) for number in range(2 * (EAGER_CALLS + 2))]


@each_family
@pytest.mark.parametrize(
    ("optimizer", "precision", "compiled"),
    [
        ("sgd", "fp32", False),
        ("muon", "bf16", False),
        pytest.param("sgd", "fp16", False, marks=pytest.mark.slow),
        pytest.param("muon", "fp16", False, marks=pytest.mark.slow),
        pytest.param("adamw", "fp32", True, marks=pytest.mark.slow),
    ],
)
def test_a_captured_step_equals_an_eager_one(name, optimizer, precision, compiled, device, monkeypatch):
    if compiled and device.type != "cuda":
        # The compiler refuses to work under the stand-in's recorder, and building code for the CPU would take minutes.
        monkeypatch.setattr(CudaGraphs, "run", lambda graphs, work, batch, room: work(batch))
        compile_for = torch.compile
        monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile_for(*args, backend="eager", **kwargs))
    config = TrainConfig(optimizer=optimizer)
    eager_model = detector(name, device)
    model = copy.deepcopy(eager_model)
    eager = TrainStep(eager_model, make_optimizer(eager_model, config), precision=precision, clip_norm=1)
    captured = TrainStep(
        model, make_optimizer(model, config), precision=precision, clip_norm=1, capture=True, compile=compiled
    )
    for step in (eager, captured):  # a scale that overflows would skip the steps to compare
        step.scaler = torch.amp.GradScaler(device.type, init_scale=16, enabled=precision == "fp16")
    for batch, rate in zip(batches(device), [1e-3, 2e-3, 1e-3, 2e-3, 3e-3, 0, 0, 4e-3], strict=True):
        before = copy.deepcopy(model.state_dict())
        set_learning_rate(eager.optimizer, rate)
        if rate:
            set_learning_rate(captured.optimizer, rate)
        else:  # as many training scripts do it
            for group in captured.optimizer.param_groups:
                group["lr"] = 0.0
        expected = eager(batch)
        for key, loss in captured(batch).items():
            assert_agree(loss, expected[key], 1.6e-2 if precision != "fp32" or compiled else 1e-4, name=key)
        assert all(torch.is_tensor(group["lr"]) for group in captured.optimizer.param_groups)
        assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items()) == (rate == 0)


def test_a_step_through_timms_transformer_blocks_can_be_captured(device, cuda_graphs):
    """`train` captures its default model unasked, and nothing falls back if a block reads the device."""
    model = toy.model("fcos_tiny", backbone="timm/test_vit", preset="task_aligned", frozen_stages=3).to(device)
    steps = [
        TrainStep(each, make_optimizer(each), precision="fp32", capture=each is model)
        for each in (model, copy.deepcopy(model))
    ]
    for _ in range(EAGER_CALLS + 2):
        batch = Batch.from_lists(*stock.batch(device, 1))
        torch.testing.assert_close(*[step(batch) for step in steps], rtol=1e-4, atol=1e-4)
    assert cuda_graphs.replays == 2


@each_family
def test_captured_inference_equals_eager(name, device):
    model = detector(name, device).eval()
    step = InferenceStep(model, precision="fp32", capture=True)
    inputs = batches(device)
    results = [step(batch) for batch in inputs]  # all kept, since a later replay must not overwrite an earlier result
    for batch, found in zip(inputs, results):
        expected = model.predict(batch)
        assert expected.counts.min() > 0
        for actual, wanted in zip(found, expected):
            assert_agree(actual, wanted)


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fcos_tiny", {"average": 0.9, "accumulate": 2}),
        ("faster_rcnn_tiny", {}),
        ("faster_rcnn_tiny", {"recipe": "alternating"}),
    ],
)
def test_a_run_is_captured_by_default_and_learns_the_same_weights(name, options, settings, cuda_graphs):
    settings |= toy.settings(name) | options
    eager = train(**settings | {"capture": False}).model
    assert not cuda_graphs.replays
    captured = train(**settings, overwrite=True).model
    assert cuda_graphs.replays
    # A captured step has its learning rate in float32, and an eager one in float64.
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("free", "options", "captured"),
    [(1, {}, False), (1, {"capture": True}, True), (6, {}, True), (6, {"train_sizes": (48, 256), "steps": 30}, True)],
)
def test_by_default_graphs_leave_room_for_the_largest_shape(
    free, options, captured, settings, cuda_graphs, monkeypatch
):
    """`free` is in units of a step's peak memory."""
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, None))
    train(**settings | {"max_size": 352} | options)
    assert bool(cuda_graphs.replays) == captured


def test_a_dropped_step_frees_its_graphs_without_the_collector(device):
    model = detector("fcos_tiny", device)
    optimizer = make_optimizer(model)
    with collector_paused():
        for make in (lambda: TrainStep(model, optimizer, capture=True), lambda: InferenceStep(model, capture=True)):
            step = make()
            for batch in batches(device):
                step(batch)
            graphs = weakref.ref(step._graphs)
            del step
            assert graphs() is None


@pytest.mark.parametrize(("optimizer", "precision"), [(torch.optim.SGD, "fp32"), (torch.optim.AdamW, "fp16")])
def test_an_optimiser_that_would_read_the_device_is_refused(optimizer, precision, device):
    model = detector("fcos_tiny", device)
    with pytest.raises(ValueError, match="fused=True"):
        TrainStep(model, optimizer(model.parameters(), 0.1), precision=precision, capture=True)


def test_settings_under_which_ranks_could_capture_at_different_steps_are_refused(device):
    model, group = detector("fcos_tiny", device), SimpleNamespace(size=lambda: 2)
    with pytest.raises(ValueError, match="capture_room is for one process"):
        TrainStep(model, make_optimizer(model), process_group=group, capture=True, capture_room=2)
    loader = SimpleNamespace(transforms=lambda image, target: (image, target))
    with pytest.raises(ValueError, match="leave out capture or transforms"):
        TrainState(TrainConfig(capture=True), model, loader, Ranks(group), reporter=None)


def test_graphs_can_be_dropped_before_a_process_group_ends_and_then_come_back(device, cuda_graphs):
    graphs, x = CudaGraphs(device), torch.ones(2, device=device)
    for _ in range(2):
        results = [graphs.run(torch.neg, x * number) for number in range(EAGER_CALLS + 1)]
        assert results[-1].tolist() == [-EAGER_CALLS] * 2
        CudaGraphs.drop_all()
        assert not graphs.graphs
    assert cuda_graphs.replays == 2
