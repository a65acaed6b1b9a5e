import copy

import pytest
import torch
from torch import nn

from tests.support import stock, toy
from tridet import Batch
from tridet.training import TrainConfig, TrainStep, make_optimizer
from tridet.training.optim.muon import orthogonalised


def test_singular_values_follow_the_polynomial_and_vectors_stay():
    matrices = [torch.randn(shape, dtype=torch.float64) for shape in ((6, 20), (9, 6), (6, 6))]
    for matrix, result in zip(matrices, orthogonalised(matrices, 0.5), strict=True):
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(result, 0.5 * left * values @ right)


@pytest.mark.parametrize("name", toy.OPTIONS)
def test_it_equals_pytorchs_muon_on_hidden_layers_and_adamw_elsewhere(name, device):
    model = toy.model(name, frozen_norm=True).to(device, memory_format=torch.channels_last)
    before = copy.deepcopy(model.state_dict())
    optimizer = make_optimizer(model, TrainConfig(lr=0.01, weight_decay=0.5))
    hidden = [key for key in before if key.endswith("weight") and before[key].dim() > 1]
    hidden = [key for key in hidden if not any(word in key for word in ("body", "cls_", "bbox_"))]
    twins, theirs = {}, []
    for key, value in model.named_parameters():
        twins[key] = nn.Parameter(value.detach().clone().flatten(1 if key in hidden else 0))
        if key in hidden:
            theirs.append(torch.optim.Muon([twins[key]], 0.02, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"))
        else:
            rate = 0.001 if key.startswith("backbone.body") else 0.01
            theirs.append(torch.optim.AdamW([twins[key]], rate, (0.9, 0.99), weight_decay=0.5 * ("bias" not in key)))
    for _ in range(2):
        for key, value in model.named_parameters():
            value.grad = torch.randn_like(value)
            twins[key].grad = value.grad.reshape(twins[key].shape).clone()
        for own in (optimizer, *theirs):
            own.step()
    for key, value in model.named_parameters():
        ours, expected = value.detach() - before[key], twins[key].detach().view(value.shape) - before[key]
        # PyTorch's Muon iterates in bfloat16.
        assert (ours - expected).norm() < (0.05 if key in hidden else 1e-3) * expected.norm(), key


def test_vgg16s_pretrained_layers_are_not_hidden_ones():
    with torch.device("meta"):
        model = toy.build("faster_rcnn_vgg16", 2)
    [weight] = model.hidden_weights()
    assert weight is model.rpn.head.conv[0][0].weight


@pytest.mark.parametrize("clip_norm", [0, 10])
def test_a_loss_scale_is_undone_and_an_overflow_changes_nothing(clip_norm, device, monkeypatch):
    # On a GPU Muon iterates in bfloat16, where a gradient's last bit can change an update by a percent.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    batch = Batch.from_lists(*stock.batch(device))
    first = stock.unsettle(toy.model(classes=stock.CLASSES, frozen_norm=True)).to(device)

    def stepped(*scales):
        model = copy.deepcopy(first)
        step = TrainStep(model, make_optimizer(model), precision="fp32", clip_norm=clip_norm)
        for scale in scales:
            step.scaler = torch.amp.GradScaler(device.type, scale or 1, enabled=scale is not None)
            step(batch)
        return model.state_dict(), step.optimizer.state_dict()["state"]

    torch.testing.assert_close(stepped(256.0, float("inf"), 4.0), stepped(None, None), rtol=1e-5, atol=1e-7)


def test_it_takes_a_closure_hooks_a_scheduler_and_a_state_dict_as_pytorchs_optimisers_do():
    def trained(model, optimizer, seed):
        def closure():
            optimizer.zero_grad()
            torch.manual_seed(seed)
            loss = sum((weight * torch.randn_like(weight)).sum() for weight in model.parameters())
            loss.backward()
            return loss

        with torch.no_grad():
            return optimizer.step(closure), model.state_dict()

    model = toy.model()
    torch.optim.AdamW(model.parameters())  # which wraps that class's step
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    groups_seen = []
    optimizer.register_step_post_hook(lambda own, *_: groups_seen.append(len(own.param_groups)))
    assert trained(model, optimizer, 0)[0].requires_grad
    assert groups_seen == [len(optimizer.param_groups)]
    scheduler.step()
    twin = copy.deepcopy(model)
    restored = make_optimizer(twin)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(trained(twin, restored, 1), trained(model, optimizer, 1), rtol=0, atol=0)
