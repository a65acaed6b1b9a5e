"""The hook on Ultralytics' loss: against a stand-in everywhere, and against Ultralytics where it is installed."""

import collections
import copy
import csv
import functools
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tridet
from bench.harness import yolo
from bench.harness.cost import count
from bench.harness.inputs import setting
from tests.support.yolo import (
    SMALL_RUN,
    ULTRALYTICS,
    assert_no_trace,
    assert_same,
    needs_ultralytics,
    results,
    write_data,
    write_model,
)
from tridet import ops
from tridet.diagnostics.agreement import assert_agree
from tridet.patch import report

pytestmark = pytest.mark.filterwarnings("error:tridet")
CLASSES = 3
BOTH_HEADS = ["criterion.one2many", "criterion.one2one"]


class YOLO(nn.Module):
    """Like Ultralytics' class of that name, this builds a new network whenever it trains."""

    def __init__(self):
        super().__init__()
        self.task = "detect"
        self.callbacks = collections.defaultdict(list)
        self.model = yolo.StandIn("yolo11n", CLASSES)
        self.model.args = {}

    def add_callback(self, event, callback):
        self.callbacks[event].append(callback)

    def start_training(self, **criterion):
        self.model = stand_in()
        vars(self.model.criterion).update(criterion)
        for callback in self.callbacks["on_train_start"]:
            callback(SimpleNamespace(model=nn.Sequential(self.model)))  # wrapped, as for many GPUs


def stand_in(name="yolo11n"):
    return yolo.network(name, CLASSES, "cpu", real=False)


def uses_tridet(criterion, monkeypatch):
    calls = []
    dense_loss = ops.dense_loss
    with monkeypatch.context() as patched:
        patched.setattr(ops, "dense_loss", lambda *args, **kwargs: calls.append(1) or dense_loss(*args, **kwargs))
        results(criterion)
    return bool(calls)


def assert_same_losses(name, real, device, seeds):
    network = yolo.network(name, CLASSES, device, real)
    theirs = network.init_criterion()
    criteria = BOTH_HEADS if "26" in name else ["criterion"]
    outcome = report(tridet.accelerate(network))
    assert (outcome.accelerated, list(outcome.left_alone)) == (criteria, ["conv_blocks"] * real)
    for seed in range(seeds):
        boxes = (4, 0, 9)[seed % 3]
        network.args.cls = 0.5 + seed
        assert_same(results(network.criterion, seed, boxes), results(theirs, seed, boxes))


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n"])
def test_losses_and_gradients_are_the_stand_ins(name, backend, device):
    assert_same_losses(name, False, device, seeds=3 if backend == "triton" else 12)


@needs_ultralytics
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n"])
def test_losses_and_gradients_are_ultralytics(name, device):
    assert_same_losses(name, True, device, seeds=12)


@pytest.mark.parametrize("grow_below", [0, 8, 16])
def test_each_releases_rule_for_small_boxes_is_found(grow_below):
    network = stand_in()
    network.criterion.assigner.grow_below = grow_below
    theirs = copy.deepcopy(network.criterion)
    assert_same(results(tridet.accelerate(network).criterion, boxes=9), results(theirs, boxes=9))


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=ULTRALYTICS)])
def test_a_training_batch_takes_few_launches_and_no_sync(real, kernels, device):
    network = yolo.network("yolo11n", 80, device, real)
    with tridet.backend("torch"):
        tridet.accelerate(network)
    s = setting(device, images=16, size=(640, 640), dtype=torch.float16, boxes=50)
    preds, inputs = yolo.predictions(s, network.criterion)
    batch = yolo.labelled_batch(s, 80)
    cost = count(lambda: torch.autograd.grad(network.criterion(preds, batch)[0].sum(), inputs))
    assert cost.launches <= 35
    assert cost.syncs == 0


def test_the_line_holds_for_every_training_until_it_is_restored(monkeypatch):
    model = YOLO()
    state = torch.get_rng_state()
    assert report(model)[:2] == ([], {"criterion": "it has not been accelerated"})
    assert tridet.accelerate(tridet.accelerate(model)) is model
    assert (report(model)[:2], len(model.callbacks["on_train_start"])) == ((["criterion"], {}), 1)
    for _ in range(2):
        model.start_training()
        assert uses_tridet(model.model.criterion, monkeypatch)
    assert torch.equal(torch.get_rng_state(), state)
    assert not report(tridet.restore(model)).accelerated
    assert vars(model.model.criterion).keys() == vars(stand_in().criterion).keys()
    model.start_training()
    assert not uses_tridet(model.model.criterion, monkeypatch)


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n"])
def test_a_pickle_or_a_copy_holds_no_trace(name, monkeypatch):
    network = tridet.accelerate(stand_in(name))
    assert b"tridet" not in pickle.dumps(network)
    for other in (pickle.loads(pickle.dumps(network)), copy.deepcopy(network)):
        assert not uses_tridet(other.criterion, monkeypatch)
    assert uses_tridet(network.criterion, monkeypatch)


def half_overlap(boxes, predicted):
    return 0.5 * yolo.complete_iou(boxes, predicted).clamp(min=0)


def other_gradient(criterion, preds, batch, loss=yolo.v8DetectionLoss.loss):
    return loss(criterion, preds | {"boxes": 1.01 * preds["boxes"] - 0.01 * preds["boxes"].detach()}, batch)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda own, patch: patch.setattr(own.assigner, "grow_below", 12), "differ from tridet's"),
        (lambda own, patch: patch.setattr(own.assigner, "topk2", 3), "differ from tridet's"),
        (lambda own, patch: patch.setattr(type(own), "loss", other_gradient), "differ from tridet's"),
        (lambda own, patch: patch.setattr(own.assigner, "topk", 50), "top_k must be"),
        (lambda own, patch: patch.delattr(type(own), "loss"), "does not work as those of Ultralytics 8.4 do"),
        (lambda own, patch: setattr(own, "class_weights", torch.ones(CLASSES)), "it has class weights"),
        (lambda own, patch: setattr(own, "assigner", SimpleNamespace()), "its assigner is a SimpleNamespace"),
        (lambda own, patch: setattr(own, "__class__", type("Slide", (type(own),), {})), "it is a Slide"),
        (lambda own, patch: setattr(own, "loss", functools.partial(own.loss)), "its loss was replaced"),
    ],
)
def test_a_criterion_that_differs_is_declined_and_untouched(change, reason, monkeypatch):
    network = stand_in()
    change(network.criterion, monkeypatch)
    before = dict(vars(network.criterion))
    with pytest.warns(UserWarning, match=f"Accelerated: nothing. Left alone: criterion: .*{reason}"):
        tridet.accelerate(network)
    assert vars(network.criterion).keys() == before.keys()
    assert reason in report(network).left_alone["criterion"]


def test_class_weights_are_declined_when_training_starts():
    model = tridet.accelerate(YOLO())
    with pytest.warns(UserWarning, match="class weights"):
        model.start_training(class_weights=torch.ones(CLASSES))


def test_a_network_without_its_settings_is_declined_for_that():
    with pytest.warns(UserWarning, match="`args` has not been set"):
        tridet.accelerate(yolo.StandIn("yolo11n", CLASSES))


def test_changes_during_training_are_followed(monkeypatch):
    criterion = tridet.accelerate(stand_in()).criterion
    criterion.assigner.topk = criterion.assigner.topk2 = 4
    assert_same(results(criterion), results(copy.copy(criterion)))
    assert uses_tridet(criterion, monkeypatch)
    criterion.assigner.topk2 = 2
    with pytest.warns(UserWarning, match="differ from tridet's"):
        assert_same(results(criterion), results(copy.copy(criterion)))
    assert not uses_tridet(criterion, monkeypatch)


@pytest.mark.parametrize(
    ("real", "change"),
    [
        (False, lambda own: setattr(own.assigner, "grow_below", 12)),
        pytest.param(True, lambda own: setattr(own.assigner, "iou_calculation", half_overlap), marks=ULTRALYTICS),
        pytest.param(True, lambda own: setattr(own.bbox_loss.dfl_loss, "reg_max", 2), marks=ULTRALYTICS),
    ],
)
def test_any_changed_setting_is_noticed_once(real, change):
    criterion = tridet.accelerate(yolo.network("yolo11n", CLASSES, "cpu", real)).criterion
    change(criterion)
    with pytest.warns(UserWarning, match="differ from tridet's") as warned:
        found = [results(criterion, boxes=boxes) for boxes in (2, 3, 4)]
    assert len(warned) == 1
    assert_same(found[-1], results(copy.copy(criterion)))


def test_the_comparison_works_in_any_mode_and_hides_no_failure(monkeypatch):
    network = stand_in()
    network.args.box = 1.25  # no other test has cached this gain
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        tridet.accelerate(network)
        s = setting("cpu", images=3, size=(32, 64))
        network.criterion(yolo.predictions(s, network.criterion)[0], yolo.labelled_batch(s, CLASSES))
    assert results(network.criterion, dtype=torch.bfloat16)["losses"].dtype == torch.float32
    monkeypatch.setattr(ops, "dense_loss", None)
    with pytest.raises(TypeError, match="not callable"):
        tridet.accelerate(stand_in())


@needs_ultralytics
@pytest.mark.parametrize("name", ["yolov8n-p2", "yolov8n-p6", "yolov10n"])
def test_ultralytics_other_pyramids_and_heads_pass_the_comparison(name):
    network = yolo.network(name, 1, "cpu")
    for classes in (1, 2, 20):
        network.model[-1].nc = classes
        network.criterion = network.init_criterion()
        assert list(report(tridet.accelerate(network)).left_alone) == ["conv_blocks"]


class Interrupted(Exception):
    pass


def interrupt(trainer):
    if trainer.epoch == 2:
        raise Interrupted


def train_and_resume(name, data, folder, line):
    """Each epoch's losses, where the last epoch follows an interruption."""
    ultralytics = yolo.offline_ultralytics()
    model = line(ultralytics.YOLO(name))
    model.add_callback("on_train_epoch_start", interrupt)
    with pytest.raises(Interrupted):
        model.train(data=data, project=folder, epochs=3, batch=4, nbs=4, **SMALL_RUN)
    model.save(folder / "saved.pt")
    line(ultralytics.YOLO(folder / "run" / "weights" / "last.pt")).train(resume=True)
    with open(folder / "run" / "results.csv") as file:
        return torch.tensor([[float(row[key]) for key in row if "train/" in key] for row in csv.DictReader(file)])


@needs_ultralytics
def test_ultralytics_trainer_gives_the_same_curve_and_clean_checkpoints(tmp_path, monkeypatch):
    name = write_model(tmp_path, "Detect, [nc]", end2end=True, reg_max=1)  # YOLO26's two heads
    data = write_data(tmp_path)
    batch_sizes = []
    dense_loss = ops.dense_loss

    def counted(scores, *args, **kwargs):
        batch_sizes.append(len(scores))
        return dense_loss(scores, *args, **kwargs)

    monkeypatch.setattr(ops, "dense_loss", counted)
    expected = train_and_resume(name, data, tmp_path / "without", lambda model: model)
    found = train_and_resume(name, data, tmp_path / "with", tridet.accelerate)
    assert batch_sizes.count(4) == 2 * 6
    assert found.shape == (3, 3)
    assert_agree(found, expected, 1e-3)
    checkpoints = list((tmp_path / "with").rglob("*.pt"))
    assert len(checkpoints) == 3
    for path in checkpoints:
        assert_no_trace(path)
