"""`accelerate` on a tiny RT-DETR of Ultralytics, where that is installed."""

import copy
import pickle

import pytest
import torch

import tridet
from bench.harness import yolo
from bench.harness.cost import count
from tests.support.yolo import SMALL_RUN, ULTRALYTICS, assert_no_trace, write_data, write_model
from tridet.diagnostics.agreement import assert_agree
from tridet.patch import report

pytestmark = [pytest.mark.filterwarnings("error:tridet"), *ULTRALYTICS]
LAYERS = {
    "backbone": [[-1, 1, "Conv", [8, 3, stride]] for stride in (4, 2, 2)],
    "head": [[[0, 1, 2], 1, "RTDETRDecoder", ["nc", 16, 6, 2, 2, 3, 16]]],  # 6 queries, 3 layers
}


@pytest.fixture
def stock():
    network = yolo.offline_ultralytics().nn.tasks.RTDETRDetectionModel(LAYERS | {"nc": 3}, verbose=False)
    network.nc = 3
    network.model[-1].num_denoising = 5
    with torch.no_grad():
        for parameter in network.parameters():  # as they start, some layers are all zeros
            parameter.add_(0.1 * torch.randn_like(parameter))
    return network.train()


def batch_of(*counts):
    return {
        "img": torch.rand(len(counts), 3, 64, 64),
        "cls": torch.randint(3, (sum(counts), 1)).float(),
        "bboxes": torch.tensor([0.25, 0.25, 0.05, 0.05]) + 0.45 * torch.rand(sum(counts), 4),
        "batch_idx": torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).float(),
    }


def step(network, batch):
    torch.manual_seed(1)
    total, logged = network(batch)
    gradients = torch.autograd.grad(total, list(network.parameters()), allow_unused=True, materialize_grads=True)
    return list(logged), torch.stack([total, *logged.values()]), torch.cat([x.flatten() for x in gradients])


def assert_same_step(stock, fast, batch):
    (names, *expected), (own_names, *actual) = step(stock, batch), step(fast, batch)
    assert own_names == names
    assert_agree(actual[0], expected[0])
    assert (actual[1] - expected[1]).norm() <= 1e-4 * expected[1].norm()


@pytest.mark.parametrize("counts", [(2, 0, 1), (8, 2), (0, 0)], ids=["usual", "more than are denoised", "no boxes"])
def test_losses_and_gradients_are_the_librarys(stock, counts):
    fast = tridet.accelerate(copy.deepcopy(stock))
    assert report(fast).accelerated[:2] == ["criterion", "deformable attention"]
    assert_same_step(stock, fast, batch_of(*counts))
    assert_same_step(stock.eval(), fast.eval(), batch_of(*counts))


def test_the_loss_takes_few_launches_and_one_read(stock):
    batch = batch_of(*[2] * 8)
    targets = {"cls": batch["cls"].long()[:, 0], "batch_idx": batch["batch_idx"].long(), "gt_groups": [2] * 8}
    *outputs, meta = stock.predict(batch["img"], batch=batch | targets)
    outputs = [output.detach().requires_grad_() for output in outputs]
    tridet.accelerate(stock).loss(batch, (*outputs, meta))
    with tridet.backend("triton"):
        cost = count(lambda: torch.autograd.grad(stock.loss(batch, (*outputs, meta))[0], outputs))
    assert cost.syncs == 1
    assert cost.launches <= 20, cost.by_name


def test_a_changed_criterion_is_followed_or_declined(stock):
    fast = tridet.accelerate(copy.deepcopy(stock))
    batch = batch_of(3, 2)
    assert_same_step(stock, fast, batch)
    stock.criterion.loss_gain["giou"] = fast.criterion.loss_gain["giou"] = 7
    assert_same_step(stock, fast, batch)
    stock.criterion.use_uni_match = fast.criterion.use_uni_match = True
    with pytest.warns(UserWarning, match="differ from tridet's"):
        assert_same_step(stock, fast, batch)
    assert "differ" in report(fast).left_alone["criterion"]


def test_checkpoints_hold_no_trace_and_restore_undoes_it(stock):
    classes = list(map(type, stock.modules()))
    step(tridet.accelerate(stock), batch_of(1, 1))
    assert b"tridet" not in pickle.dumps(stock)
    assert list(map(type, copy.deepcopy(stock).modules()))[: len(classes)] == classes
    assert list(map(type, tridet.restore(stock).modules()))[: len(classes)] == classes


def test_ultralytics_trainer_logs_the_same_losses_and_writes_a_clean_checkpoint(tmp_path):
    name = write_model(tmp_path, "RTDETRDecoder, [nc, 16, 6, 2, 2, 2, 16]")
    data = write_data(tmp_path)

    def train(line):
        model = line(yolo.offline_ultralytics().RTDETR(str(name)))
        losses, reports = [], []
        model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.detach()))
        model.add_callback("on_train_batch_end", lambda trainer: reports.append(report(trainer.model)))
        model.train(data=data, project=tmp_path, exist_ok=True, epochs=1, batch=4, nbs=4, **SMALL_RUN)
        return torch.stack(losses), reports[-1].accelerated

    (expected, _), (losses, accelerated) = train(lambda model: model), train(tridet.accelerate)
    assert accelerated[:2] == ["criterion", "deformable attention"]
    assert_agree(losses, expected, tolerance=1e-4)
    assert_no_trace(tmp_path / "run" / "weights" / "last.pt")
