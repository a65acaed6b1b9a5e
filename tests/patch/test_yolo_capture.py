"""`accelerate(model, capture=True)` on Ultralytics' networks, in its own trainer and predictor."""

import contextlib
import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

import tridet
from bench.harness import yolo
from bench.harness.inputs import setting
from tests.support.yolo import HEADS, SMALL_RUN, ULTRALYTICS, assert_no_trace, write_data, write_model
from tridet.fusion.swap import Swapped
from tridet.patch import report
from tridet.patch.ultralytics import graphs, nms
from tridet.runtime.nested import tensors_in

pytestmark = [pytest.mark.filterwarnings("error:tridet"), *ULTRALYTICS]


def train(model, data, folder, device, **options):
    """Each step's losses, and the last weights and EMA. Gradients accumulate over two steps, under a scaler."""
    seen = []

    def start_scaling(trainer):  # Ultralytics scales only on a GPU. The first steps overflow, and are skipped
        trainer.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127, backoff_factor=2.0**-60)

    model.add_callback("on_train_start", start_scaling)
    model.add_callback("on_train_batch_end", lambda trainer: seen.append(trainer.loss_items))
    model.train(
        data=data, project=folder, **SMALL_RUN | {"device": device, "epochs": 7, "batch": 2, "nbs": 4} | options
    )
    return seen, model.trainer.model.state_dict(), model.trainer.ema.ema.state_dict()


@pytest.mark.parametrize(
    ("task", "settings", "options"),
    [
        ("segment", {}, {"overlap_mask": False}),
        ("detect", {"end2end": True}, {"epochs": 3, "batch": 1}),
    ],
)
def test_twenty_captured_steps_equal_eager_ones(task, settings, options, cuda_graphs, device, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_LEAST_ROWS", 8)  # so that batches are padded to several lengths
    data = write_data(tmp_path, task)
    name = write_model(tmp_path, HEADS[task], **settings)
    models = [tridet.accelerate(yolo.offline_ultralytics().YOLO(name, task=task), capture=on) for on in (False, True)]
    expected, captured = (train(model, data, tmp_path / str(id(model)), device, **options) for model in models)
    tolerance = {} if device.type == "cuda" else {"rtol": 0, "atol": 0}  # on a GPU, graphs also fuse the norms
    torch.testing.assert_close(captured, expected, **tolerance)
    trainer = models[1].trainer
    assert 1 < trainer.scaler.get_scale() < 2.0**127
    assert report(models[1]).replays["trainer"].replayed >= (12 if settings else 20)
    assert isinstance(trainer.validator, nms.FastPostprocess)
    assert not any(isinstance(module, Swapped) for module in trainer.ema.ema.modules())
    assert b"tridet" not in pickle.dumps(trainer.model)
    assert_no_trace(trainer.last)


@pytest.mark.parametrize(
    ("task", "head", "reason"),
    [("pose", HEADS["pose"], None), ("segment", "Segment, [nc, 130, 16]", "more than 128 prototypes")],
)
def test_a_network_is_replayed_with_its_loss_or_alone(task, head, reason, cuda_graphs, device, tmp_path):
    """The gain changes before the last step, which an earlier graph must not serve."""
    eager = yolo.offline_ultralytics().YOLO(write_model(tmp_path, head), task=task).model.to(device).train()
    eager.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, pose=12.0, kobj=1.0, overlap_mask=True)
    captured = tridet.accelerate(copy.deepcopy(eager), capture=True)
    tridet.accelerate(eager)
    with pytest.warns(UserWarning, match=reason) if reason else contextlib.nullcontext():
        for step, boxes in enumerate((2, 3, 1, 0, 4, 2)):
            s = setting(device, images=2, size=(64, 64), boxes=boxes)
            batch = yolo.labelled_batch(s, 2, eager.criterion) | {"img": torch.rand(2, 3, 64, 64, device=device)}
            results = []
            for network in (captured, eager):
                network.args.cls = 0.5 + (step == 5)
                losses, _ = network(batch)
                losses.sum().backward()
                results.append([losses, [parameter.grad for parameter in network.parameters()]])
            # A graph makes the transposed gradients of Ultralytics' loss dense, and so sums them in another order.
            torch.testing.assert_close(*results, **{} if reason or device.type == "cuda" else {"rtol": 0, "atol": 0})
    assert report(captured).replays["model"].replayed == (4 if reason else 2)


@pytest.mark.parametrize("task", HEADS)
def test_predictions_are_replayed_at_changing_sizes(task, cuda_graphs, device, tmp_path):
    model = yolo.offline_ultralytics().YOLO(write_model(tmp_path, HEADS[task]), task=task)
    for parameter in model.model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    images = [torch.rand(1, 3, 64, 64 + 32 * (index % 2)) for index in range(8)]

    def predictions():
        each = [model.predict(image, conf=1e-6, max_det=5, device=device)[0] for image in images]
        return [part.data for one in each for part in (one.boxes, one.masks, one.keypoints) if part is not None]

    expected = predictions()
    tridet.accelerate(model, capture=True)
    assert sum(map(len, tensors_in(expected))) > 8
    torch.testing.assert_close(predictions(), expected, rtol=0, atol=0)
    assert report(model).replays["predictor"][:2] == (2, 4)
    assert not report(tridet.restore(model)).replays
