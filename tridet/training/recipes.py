"""A recipe is a function from a model's name to its `TrainConfig`. `configure` fits that to the run's backbone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from tridet import models
from tridet.models.backbones.catalog import find_backbone, named_architecture
from tridet.models.building import DEFAULT_PRESET
from tridet.models.config import ModelConfig, sets_fcos_rule
from tridet.models.presets import DENSE_PRESETS
from tridet.runtime.settings import merged, replaced
from tridet.training.config import TrainConfig, checked_settings

_ACCURATE_MEMORY = 7 * 2**30  # in bytes. A card that is sold as 8 GB reports a little less.
_ACCURATE_CHANNELS = 128  # of the FPN and the head, unless the model has more
_ALL_STAGES = 5  # the `frozen_stages` that freezes the whole backbone
_VIT_RECIPES = ("small", "accurate")
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 6e-4, "weight_decay": 0.05, "bias_decay": False},
    "muon": {name: getattr(TrainConfig, name) for name in ("lr", "weight_decay", "bias_decay")},
    "sgd": {"lr": 0.01, "weight_decay": 1e-4, "bias_decay": True},
}


def small(model: str) -> TrainConfig:
    """For hundreds to thousands of images, quickly, even on a CPU."""
    return TrainConfig(model=model, preset="task_aligned" if _is_fcos(model) else None)


def accurate(model: str) -> TrainConfig:
    """For a few minutes on a GPU: larger images, mosaics and a longer run."""
    config = replace(small(model), recipe="accurate", object_size=28, mosaic=1.0, mosaic_until=0.7)
    return replace(config, epochs=30, min_steps=1200, evaluations=5)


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
    recipe.__name__: recipe for recipe in (small, accurate, paper, alternating, paper_alternating)
}


def configure(**settings: Any) -> TrainConfig:
    """The config of `settings["recipe"]` for `settings["model"]`, with the other settings changed."""
    return from_recipe(checked_settings(settings))


def from_recipe(settings: Mapping[str, Any], initial: ModelConfig | None = None) -> TrainConfig:
    """`configure`, for settings that have been checked. `initial` is the model that `init` holds."""
    config = RECIPES[settings.get("recipe", TrainConfig.recipe)](_model(settings))
    if _tunes_vit(settings, initial):
        config = _for_vit(config)
    if settings.get("optimizer", config.optimizer) != config.optimizer:
        config = changed(config, _OPTIMIZERS[settings["optimizer"]])
    options = settings.get("model_options", {})
    if options.get("frozen_stages") == _ALL_STAGES:
        config = replace(config, backbone_lr_factor=None)
    if settings.get("init"):  # which brings its own layers and conventions
        freezing = {name: value for name, value in config.model_options.items() if name == "frozen_stages"}
        config = replace(config, preset=None, model_options=freezing)
    elif config.preset in DENSE_PRESETS and sets_fcos_rule(options):
        config = replace(config, preset=DEFAULT_PRESET)
    return changed(config, {**settings, "model_options": merged(config.model_options, options)})


def default_model(settings: Mapping[str, Any]) -> str:
    """The model of a run that names none and has no `init`."""
    takes_default = settings.get("recipe", TrainConfig.recipe) in _VIT_RECIPES and not _chooses_backbone(settings)
    return models.DEFAULT_MODEL if takes_default else TrainConfig.model


def suited_to(device: torch.device, settings: Mapping[str, Any], initial: ModelConfig | None = None) -> TrainConfig:
    """`from_recipe`, with the recipe and the precision that suit this device, unless the settings choose them."""
    chooses_model = settings.get("model") or settings.get("init") or _chooses_backbone(settings)
    if not chooses_model and _gpu_memory(device) >= _ACCURATE_MEMORY:
        settings = {"recipe": "accurate", **settings}
    if _is_bfloat16_cpu(device) and _tunes_vit(settings, initial):
        settings = {"precision": "bf16", **settings}
    return from_recipe(settings, initial)


def changed(config: TrainConfig, settings: Mapping[str, Any]) -> TrainConfig:
    """`config` with these settings. A length in epochs or in steps replaces the whole of its own."""
    if settings.get("epochs") is not None or settings.get("steps") is not None:
        config = replace(config, epochs=None, steps=None, min_steps=None)
    return replaced(config, settings)


def _chooses_backbone(settings: Mapping[str, Any]) -> bool:
    return "backbone" in settings or "backbone" in settings.get("model_options", {})


def _model(settings: Mapping[str, Any]) -> str:
    return settings.get("model") or default_model(settings)


def _is_fcos(model: str) -> bool:
    return models.configure(model, 1).family == "fcos"


def _tunes_vit(settings: Mapping[str, Any], initial: ModelConfig | None) -> bool:
    """Whether the run starts from a pretrained vision transformer, by a recipe that has settings for one."""
    if settings.get("recipe", TrainConfig.recipe) not in _VIT_RECIPES:
        return False
    if initial is not None:
        return initial.body.is_vit and initial.frozen_norm  # which only pretrained weights turn on by default
    backbone = settings.get("backbone", TrainConfig.backbone)
    name = settings.get("model_options", {}).get("backbone") or named_architecture(backbone)
    body = find_backbone(name) if name else models.configure(_model(settings), 1).body
    return body.is_vit and backbone != "random"


def _for_vit(config: TrainConfig) -> TrainConfig:
    """`small` keeps a pretrained vision transformer frozen. `accurate` trains its second half, under a wider head."""
    config = replace(config, muon_lr_factor=3.0, warmup_steps=30, decay="linear")
    nms = {"fcos": {"nms_threshold": 0.6}} if _is_fcos(config.model) else {}
    if config.recipe == "accurate":
        channels = max(_ACCURATE_CHANNELS, models.configure(config.model, 1).fpn_channels)
        options = {"frozen_stages": 3, "fpn_channels": channels, **nms}
        return replace(config, model_options=options, backbone_lr_factor=0.04)
    config = replace(config, model_options={"frozen_stages": _ALL_STAGES, **nms}, object_size=24, lr=2e-3)
    return replace(config, epochs=8, min_steps=600, evaluations=2)


def _gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def _is_bfloat16_cpu(device: torch.device) -> bool:
    """Whether it is a CPU with instructions for bfloat16. A PyTorch that cannot tell keeps float32."""
    capabilities: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
