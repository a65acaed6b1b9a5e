"""A recipe is a function from a model's name to its `TrainConfig`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tridet import models
from tridet.models.building import DEFAULT_PRESET
from tridet.models.config import sets_fcos_rule
from tridet.models.presets import DENSE_PRESETS
from tridet.runtime.settings import replaced
from tridet.training.config import TrainConfig, checked_settings

_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 6e-4, "weight_decay": 0.05, "bias_decay": False},
    "muon": {name: getattr(TrainConfig, name) for name in ("lr", "weight_decay", "bias_decay")},
    "sgd": {"lr": 0.01, "weight_decay": 1e-4, "bias_decay": True},
}


def small(model: str) -> TrainConfig:
    """For hundreds to thousands of images, on one device."""
    return TrainConfig(model=model, preset="task_aligned" if models.configure(model, 1).family == "fcos" else None)


def paper(model: str) -> TrainConfig:
    """The published schedule, conventions and splits of this model's family."""
    common = TrainConfig(model=model, recipe="paper", decay="steps", clip_norm=0, optimizer="sgd", **_OPTIMIZERS["sgd"])
    # The papers only flip. They validate on the test split, so that must not choose the model.
    common = replace(common, prefer_trainval=True, scale_jitter=0.0, color_jitter=0.0, keep="last")
    architecture = models.configure(model, 1)
    if not architecture.body.has_pyramid:  # Ren et al.: 60k steps at 0.001, then 20k at 0.0001
        return replace(
            common, steps=80_000, batch_size=1, lr=0.001, warmup_steps=0, decay_at=(0.75,), weight_decay=5e-4
        )
    # Tian et al.: cut tenfold at 60k and 80k. The warm-up and the biases' treatment are from the authors' code.
    fcos = replace(common, steps=90_000, batch_size=16, lr=0.01, decay_at=(2 / 3, 8 / 9), weight_decay=1e-4)
    fcos = replace(fcos, warmup_steps=500, warmup="constant", bias_lr_factor=2, bias_decay=False)
    return replace(fcos, preset="paper") if architecture.family == "fcos" else replace(fcos, lr=0.02)


def alternating(model: str) -> TrainConfig:
    """Faster R-CNN's four stages, each with the small-data schedule."""
    return replace(small(model), recipe="alternating")


def paper_alternating(model: str) -> TrainConfig:
    """Faster R-CNN's four stages, each with the published schedule."""
    return replace(paper(model), recipe="paper_alternating")


RECIPES: dict[str, Callable[[str], TrainConfig]] = {
    recipe.__name__: recipe for recipe in (small, paper, alternating, paper_alternating)
}


def configure(**settings: Any) -> TrainConfig:
    """The config of `settings["recipe"]` for `settings["model"]`, with the other settings changed."""
    return from_recipe(checked_settings(settings))


def from_recipe(settings: Mapping[str, Any]) -> TrainConfig:
    """`configure`, for settings that have been checked."""
    config = RECIPES[settings.get("recipe", TrainConfig.recipe)](settings.get("model", TrainConfig.model))
    if settings.get("optimizer", config.optimizer) != config.optimizer:
        config = changed(config, _OPTIMIZERS[settings["optimizer"]])
    if settings.get("init"):  # which brings its own conventions
        config = replace(config, preset=None)
    elif config.preset in DENSE_PRESETS and sets_fcos_rule(settings.get("model_options", {})):
        config = replace(config, preset=DEFAULT_PRESET)
    return changed(config, settings)


def changed(config: TrainConfig, settings: Mapping[str, Any]) -> TrainConfig:
    """`config` with these settings. A length in epochs replaces one in steps, and the reverse."""
    if settings.get("epochs") is not None or settings.get("steps") is not None:
        config = replace(config, epochs=None, steps=None)
    return replaced(config, settings)
