"""Each training option, against a loop made of PyTorch's own optimisers, schedulers, clipping and averaging."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import tridet
from tests.support import stock, toy
from tridet import Batch
from tridet.data import TrainLoader, load_dataset
from tridet.diagnostics.agreement import assert_agree
from tridet.training import RECIPES, TrainConfig, TrainStep, make_optimizer, train
from tridet.training.optim.optimizer import learning_rate
from tridet.training.stages import ALTERNATING, StagedModel

STEPS = 9


def weights_and_biases(model, **bias_options):
    weights = [value for name, value in model.named_parameters() if not name.endswith(".bias")]
    biases = [value for name, value in model.named_parameters() if name.endswith(".bias")]
    return [{"params": weights}, {"params": biases, **bias_options}]


def adamw(model):
    optimizer = optim.AdamW(weights_and_biases(model, weight_decay=0), 1e-3, betas=(0.8, 0.999), weight_decay=0.5)
    rise = lr_scheduler.LinearLR(optimizer, 1 / 3, total_iters=2)
    return optimizer, [rise, lr_scheduler.CosineAnnealingLR(optimizer, STEPS)]


def sgd(model):
    optimizer = optim.SGD(weights_and_biases(model, lr=0.02), 0.01, momentum=0.7, weight_decay=0.1)
    return optimizer, [lr_scheduler.ConstantLR(optimizer, 1 / 3, 2), lr_scheduler.MultiStepLR(optimizer, [6, 8])]


SCHEDULES = {
    adamw: {"optimizer": "adamw", "lr": 1e-3, "momentum": 0.8, "weight_decay": 0.5},
    sgd: {"optimizer": "sgd", "momentum": 0.7, "weight_decay": 0.1, "bias_lr_factor": 2}
    | {"warmup": "constant", "warmup_steps": 2, "decay": "steps"},
}


def plain_loop(model, schedule, data, clip_norm, accumulate=1, average=0.0, train_sizes=48, **sampling):
    def moving_average(mean, value, count):
        decay = min(average, count / (9 + count))  # as TensorFlow's ExponentialMovingAverage with `num_updates`
        return decay * mean + (1 - decay) * value

    averaged = swa_utils.AveragedModel(model, avg_fn=moving_average, use_buffers=True)
    averaged.update_parameters(model)
    optimizer, schedulers = schedule(model)
    sampling |= {name: getattr(TrainConfig, name) for name in ("scale_jitter", "color_jitter")}
    loader = TrainLoader(load_dataset(data).split("train"), batch_size=2, min_size=train_sizes, max_size=64, **sampling)
    for loaded in loader.batches(0, STEPS):
        images, sizes, targets = loaded.batch
        for rows in torch.arange(2).chunk(accumulate):
            part = Batch(images[rows], sizes[rows], tridet.Targets(*(tensor[rows] for tensor in targets)))
            (sum(model(part).values()) / accumulate).backward()
        if clip_norm:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > clip_norm
        optimizer.step()
        optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        averaged.update_parameters(model)
    return averaged.module


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        (adamw, {}),
        (sgd, {}),
        (sgd, {"clip_norm": 0.5}),
        (sgd, {"accumulate": 2}),
        (sgd, {"average": 0.35}),
        (sgd, {"flip": False, "seed": 3, "train_sizes": (32, 40)}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_run_equals_a_plain_loop(schedule, options, settings, tmp_path, monkeypatch):
    """In float64, so that the change of every weight can be compared closely."""
    first = stock.unsettle(toy.model(classes=3))
    first.class_names = load_dataset(settings["data"]).classes
    tridet.save(first, tmp_path / "first.safetensors")
    from_config = tridet.models.from_config
    monkeypatch.setattr(tridet.models, "from_config", lambda config: from_config(config).double())
    options = {"clip_norm": 0} | options
    settings |= {"init": str(tmp_path / "first.safetensors"), "backbone": "imagenet", "steps": STEPS, "device": "cpu"}
    trained = train(**settings | SCHEDULES[schedule] | options)
    expected = plain_loop(copy.deepcopy(first).double(), schedule, settings["data"], **options).state_dict()
    saved = tridet.models.weights.checkpoint.Checkpoint.read(trained.checkpoint).weights
    for name, before in first.state_dict().items():
        if before.is_floating_point():
            assert_agree(saved[name] - before, expected[name] - before, 1e-5, name=name)
            assert torch.equal(trained.model.state_dict()[name], saved[name])


class Regression(nn.Linear):
    def forward(self, batch, process_group):
        self.output = super().forward(batch.images.flatten(1))
        return {"loss": self.output.float().square().mean() / 100}


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("clip_norm", [1e-3, 10])
def test_half_precision_takes_float32s_step(precision, dtype, clip_norm, device):
    """float16's loss scale must be gone before the gradient is clipped."""
    model = Regression(12, 2, device=device)
    nn.init.uniform_(model.weight, 0.1, 0.2)
    before = model.weight.detach().clone()
    batch = Batch.from_lists(list(torch.rand(4, 3, 2, 2, device=device)))
    expected = copy.deepcopy(model)
    expected(batch, None)["loss"].backward()
    nn.utils.clip_grad_norm_(expected.parameters(), clip_norm)
    TrainStep(model, optim.SGD(model.parameters(), 1.0), precision=precision, clip_norm=clip_norm)(batch)
    assert model.output.dtype == dtype
    assert_agree(before - model.weight, expected.weight.grad, 1.6e-2)


def test_alternating_stages_train_the_parts_that_the_paper_names():
    model = toy.model("faster_rcnn_tiny")
    staged = StagedModel(model, alternating=True)
    batch = Batch.from_lists(*stock.batch("cpu"))
    first_backbone = copy.deepcopy(model.backbone.state_dict())
    changed = []
    for stage in ALTERNATING:
        staged.enter(stage, from_start=True)
        if stage is ALTERNATING[1]:  # the detector starts from the same weights as the RPN did
            torch.testing.assert_close(model.backbone.state_dict(), first_backbone, rtol=0, atol=0)
        before = copy.deepcopy(model.state_dict())
        TrainStep(staged, make_optimizer(model))(batch)
        changed.append({key.split(".")[0] for key, value in model.state_dict().items() if (value != before[key]).any()})
    assert changed == [{"backbone", "rpn"}, {"backbone", "roi_heads"}, {"rpn"}, {"roi_heads"}]


def test_the_papers_schedules():
    fcos = RECIPES["paper"]("fcos_resnet50")
    rates = [learning_rate(fcos, step, fcos.steps) for step in (499, 500, 59_999, 60_000, 80_000)]
    assert (fcos.steps, fcos.batch_size, rates) == (90_000, 16, pytest.approx([0.01 / 3, 0.01, 0.01, 1e-3, 1e-4]))
    groups = make_optimizer(nn.Linear(2, 2), fcos).param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.01, 1e-4), (0.02, 0)]
    vgg = RECIPES["paper"]("faster_rcnn_vgg16")
    assert [learning_rate(vgg, step, vgg.steps) for step in (0, 59_999, 60_000)] == pytest.approx([1e-3, 1e-3, 1e-4])
    assert (vgg.steps, vgg.weight_decay) == (80_000, 5e-4)
    assert RECIPES["paper"]("faster_rcnn_resnet50").lr == 0.02
