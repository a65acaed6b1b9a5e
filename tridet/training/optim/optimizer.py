"""The fused optimiser, its learning rate over time, and the exponential moving average (EMA) of the weights."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tridet.models import Detector
from tridet.models.detector import backbone_body
from tridet.runtime.torch_internals import foreach_lerp_
from tridet.training.config import SLOW_BACKBONE, TrainConfig
from tridet.training.optim.muon import MuonWithAdamW

_LINEAR_DECAY = 0.6  # the last part of a run, over which the rate falls
_SECOND_BETA = {"adamw": 0.999, "muon": 0.99}  # the lower one forgets the first steps' large gradients sooner


def make_optimizer(model: nn.Module, config: TrainConfig | None = None) -> Optimizer:
    """The fused optimiser that `config` names, over the parameters that train, with all of its state allocated."""
    config = config or TrainConfig()
    groups = _parameter_groups(model, config)
    optimizer: Optimizer
    if config.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
    else:
        kind = MuonWithAdamW if config.optimizer == "muon" else torch.optim.AdamW
        optimizer = kind(groups, betas=(config.momentum, _SECOND_BETA[config.optimizer]), fused=True)
    # Left to itself, fused SGD starts its momentum uninitialised if fp16's loss scaler skips the first step.
    for group in groups:
        for weight in group["params"]:
            state = optimizer.state[weight]
            if config.optimizer != "sgd":
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state["exp_avg"] = torch.zeros_like(weight)
                if not group["orthogonal"]:
                    state["exp_avg_sq"] = torch.zeros_like(weight)
            elif config.momentum:
                state["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def _parameter_groups(model: nn.Module, config: TrainConfig) -> list[dict[str, Any]]:
    """Parameters that are treated alike share a group, and so a launch."""
    backbone_factors = _backbone_factors(model, config)
    hidden = set(model.hidden_weights()) if config.optimizer == "muon" and isinstance(model, Detector) else set()
    groups: dict[tuple[float, float, bool], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        factor = config.muon_lr_factor if parameter in hidden else backbone_factors.get(parameter, 1.0)
        decay = config.weight_decay
        if name.endswith("bias"):
            factor *= config.bias_lr_factor
            decay *= config.bias_decay
        if parameter.requires_grad:
            groups.setdefault((factor, decay, parameter in hidden), []).append(parameter)
    return [
        {
            "params": params,
            "lr": config.lr * factor,
            "lr_factor": factor,
            "weight_decay": decay,
            "orthogonal": orthogonal,
        }
        for (factor, decay, orthogonal), params in groups.items()
    ]


def _backbone_factors(model: nn.Module, config: TrainConfig) -> dict[Tensor, float]:
    """The relative rate of each parameter of a detector's backbone. Its pyramid is new, and does not count."""
    factor = config.backbone_lr_factor
    if factor is None:
        slow = config.optimizer != "sgd" and isinstance(model, Detector) and model.config.frozen_norm
        factor = SLOW_BACKBONE if slow else 1.0
    if factor == 1:
        return {}
    return dict.fromkeys(backbone_body(model).parameters(), factor)


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    """Set each group's rate, in place where it lives on the device, so that a captured step sees it."""
    for group in optimizer.param_groups:
        group_rate = rate * group.get("lr_factor", 1.0)
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group_rate)
        else:
            group["lr"] = group_rate


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """The rate of step number `step`, counted from 0, of `steps`."""
    warmup_steps = min(config.warmup_steps, steps // 3)
    warmup = 1.0
    if step < warmup_steps:
        warmup = 1 / 3 if config.warmup == "constant" else (step + 1) / warmup_steps
    if config.decay == "cosine":
        return config.lr * warmup * (1 + math.cos(math.pi * step / steps)) / 2
    if config.decay == "linear":
        return config.lr * warmup * min(1, (1 - step / steps) / _LINEAR_DECAY)
    return config.lr * warmup * 0.1 ** sum(step >= round(fraction * steps) for fraction in config.decay_at)


class EMA:
    """A copy of a model that follows its weights and batch statistics."""

    def __init__(self, model: Detector, decay: float) -> None:
        self.model = copy.deepcopy(model)
        self.decay = decay
        self._averages, self._sources = _changing(self.model), _changing(model)

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, (1 + step) / (10 + step))  # or a short run would keep its random first weights
        foreach_lerp_(self._averages, self._sources, 1 - decay)


def _changing(model: nn.Module) -> list[Tensor]:
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    statistics = [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
    return [*(parameter for parameter in model.parameters() if parameter.requires_grad), *statistics]
