"""Every setting of a training run. The command line's flags and a config file's keys are these fields."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tridet import models
from tridet.data.loading.jitter import MOST_JITTER
from tridet.models.config import FAMILIES
from tridet.models.presets import PRESETS
from tridet.runtime.devices import Precision
from tridet.runtime.settings import checked, replaced

DEFAULT_EPOCHS = 12  # with no length given, this or `DEFAULT_STEPS`, whichever is longer
DEFAULT_STEPS = 1200
# AdamW moves each weight by about the rate, whatever its gradient, and frozen batch norm does not undo that growth.
SLOW_BACKBONE = 0.1
# How runs behaved before these settings were recorded
_AS_IN_0_1 = {"scale_jitter": 0.0, "color_jitter": 0.0, "backbone_lr_factor": 1.0, "keep": "last"}


def _setting(default: Any, help: str, *, free: bool = False, **limits: float) -> Any:
    """A `free` setting does not decide what is learned, so a resumed run may change it."""
    return field(default=default, metadata={"help": help, "free": free, **limits})


@dataclass(frozen=True)
class TrainConfig:
    """The defaults are the `small` recipe of `fcos_tiny`. `configure` gives those that `train` would use."""

    # What to train
    data: tuple[str, ...] = _setting((), "a data set's folder or annotation file; several are joined", free=True)
    model: str = _setting("fcos_tiny", f"the detector (default: {models.DEFAULT_MODEL}, or with --backbone fcos_tiny)")
    out: str | None = _setting(None, "the run's folder (default: runs/MODEL)", free=True)
    recipe: Literal["small", "accurate", "paper", "alternating", "paper_alternating"] = _setting(
        "small", "where the other defaults come from (default: small, or accurate on a GPU if no model is chosen)"
    )
    preset: str | None = _setting(None, f"FCOS's rules: {', '.join(PRESETS)} (default: the recipe's)")
    backbone: str = _setting(
        "imagenet", "first weights (imagenet: any pretrained; random; a file), or resnet34, timm/NAME, ..."
    )
    init: str | None = _setting(None, "a checkpoint or torchvision detector (name or file) to fine-tune")
    model_options: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "fields of the model's config, as in fcos.center_radius=2.5"}
    )
    # Images
    train_split: tuple[str, ...] = _setting((), "the splits to train on (default: train)")
    val_split: str | None = _setting(None, "the split to validate on (default: val)")
    prefer_trainval: bool = _setting(False, "with no split named, take trainval and test if the data has both")
    skip_unreadable: bool = _setting(False, "go on without images that are missing or cannot be read", free=True)
    min_size: int | None = _setting(None, "images' short side (default: one that reaches the objects)", ge=32)
    max_size: int | None = _setting(None, "the limit on their long side (default: it follows the short side)", ge=32)
    object_size: int = _setting(0, "raise the default size until each class's median object has this side", ge=0)
    tile_size: int | None = _setting(None, "train on crops of this many pixels; 0 for none (default: if needed)", ge=0)
    train_sizes: tuple[int, ...] = _setting((), "short sides to draw from, for multi-scale training", ge=32)
    flip: bool = _setting(True, "mirror half of the images")
    scale_jitter: float = _setting(0.4, "zoom in or out by a factor of up to 1 plus this", ge=0, le=MOST_JITTER)
    color_jitter: float = _setting(0.25, "likewise for brightness, contrast and saturation", ge=0, le=MOST_JITTER)
    mosaic: float = _setting(0.0, "the share of samples that are made of parts of four images", ge=0, le=1)
    mosaic_until: float = _setting(0.85, "the fraction of the run after which there are no mosaics", ge=0, le=1)
    val_fraction: float = _setting(0.1, "the share of images to hold out if there is no validation split", gt=0, lt=1)
    seed: int = _setting(0, "decides the first weights, the held-out images and the batches", ge=0, lt=2**63)
    # Schedule
    epochs: int | None = _setting(None, f"(default: {DEFAULT_EPOCHS}, or {DEFAULT_STEPS} steps if that is more)", ge=1)
    steps: int | None = _setting(None, "the length in optimiser steps, in place of epochs", ge=1)
    min_steps: int | None = _setting(None, "add epochs until the run has this many steps", ge=0)
    batch_size: int = _setting(4, "images per optimiser step, over all processes", ge=1)
    accumulate: int = _setting(1, "split each process's batch into this many passes, to save memory", ge=1)
    lr: float = _setting(1e-3, "the peak learning rate", ge=0)
    warmup_steps: int = _setting(50, "at most a third of the run is used", ge=0)
    warmup: Literal["linear", "constant"] = _setting("linear", "rise from zero, or stay at a third of the rate")
    decay: Literal["cosine", "linear", "steps"] = _setting(
        "cosine", "fall smoothly to zero; do so in a line, over the last 60 percent; or tenfold at each of decay_at"
    )
    decay_at: tuple[float, ...] = _setting((2 / 3, 8 / 9), "fractions of the run", ge=0, le=1)
    keep: Literal["best", "last"] = _setting("best", "the model with the best validation AP, or the last one")
    patience: int | None = _setting(None, "stop once AP has not risen for this many epochs", ge=1, free=True)
    # Optimiser
    optimizer: Literal["muon", "adamw", "sgd"] = _setting(
        "muon", "lr defaults to 0.0006 with adamw; with sgd, to 0.01, and weight_decay to 0.0001"
    )
    muon_lr_factor: float = _setting(2.0, "the rate of the layers that Muon trains, relative to lr", ge=0)
    momentum: float = _setting(0.9, "the momentum, which is AdamW's first beta", ge=0, lt=1)
    weight_decay: float = _setting(0.05, "of the weights", ge=0)
    bias_decay: bool = _setting(False, "decay the biases too")
    bias_lr_factor: float = _setting(1.0, "the biases' learning rate, relative to the weights'", ge=0)
    backbone_lr_factor: float | None = _setting(
        None, f"the backbone's relative rate (default: {SLOW_BACKBONE} with frozen batch norm, but 1 for sgd)", ge=0
    )
    clip_norm: float = _setting(10.0, "the limit on the gradient's norm; 0 for none", ge=0)
    average: float = _setting(
        0.0, "keep an EMA (moving average) of the weights with this decay, such as 0.999", ge=0, lt=1
    )
    precision: Precision = _setting("auto", "auto is bf16 on a GPU that has it, fp16 on an older one, else fp32")
    # How to run
    device: str = _setting("auto", "cpu, cuda, cuda:N or mps; auto takes a CUDA GPU if there is one", free=True)
    workers: int | None = _setting(None, "threads that decode images (default: up to 4 per GPU)", ge=0, free=True)
    cache_gib: float | None = _setting(
        None, "keep decoded images if they fit in this (default: a tenth of a GPU, or 2 GiB)", ge=0, free=True
    )
    compile: bool = _setting(False, "compile the model with torch.compile", free=True)
    capture: bool | None = _setting(None, "replay steps as CUDA graphs (default: where that is safe)", free=True)
    log_every: int = _setting(10, "steps between lines of the log", ge=1, free=True)
    checkpoint_every: int = _setting(500, "steps between checkpoints; each evaluation also writes one", ge=1, free=True)
    eval_every: int | None = _setting(
        None, "epochs between evaluations, or 0 (default: see --evaluations; with --patience, 1)", ge=0, free=True
    )
    evaluations: int = _setting(20, "how many evaluations a run has at most, without --eval-every", ge=1, free=True)
    stop_after: int | None = _setting(None, "pause once the run has made this many steps", ge=1, free=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", _as_paths(self.data))
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give epochs or steps, not both")
        if self.patience is not None and self.eval_every == 0:
            raise ValueError("patience needs evaluations, so eval_every cannot be 0")
        if self.model not in models.NAMES:
            raise ValueError(f"model must be one of {', '.join(models.NAMES)}, got {self.model!r}")
        if self.alternating and models.configure(self.model, 1).family != "faster_rcnn":
            raise ValueError(f"the {self.recipe} recipe is for Faster R-CNN, and the model is {self.model}")

    @classmethod
    def from_record(cls, settings: Mapping[str, Any]) -> TrainConfig:
        """Undo the `to_dict` of any version."""
        return replaced(cls(), {**_AS_IN_0_1, **settings})

    @property
    def alternating(self) -> bool:
        return self.recipe.endswith("alternating")

    @property
    def follows_paper(self) -> bool:
        return self.recipe.startswith("paper")

    def split_choice(self) -> dict[str, Any]:
        """As the keywords of `load_dataset`."""
        return {"train_splits": self.train_split, "val_split": self.val_split, "prefer_trainval": self.prefer_trainval}

    def length(self, steps_per_epoch: int) -> int:
        """Optimiser steps: of the run, or of each stage of an alternating one."""
        min_steps = self.min_steps
        if min_steps is None:
            min_steps = 0 if self.epochs else DEFAULT_STEPS
        epochs = max(self.epochs or DEFAULT_EPOCHS, math.ceil(min_steps / steps_per_epoch))
        return self.steps or epochs * steps_per_epoch

    def to_dict(self) -> dict[str, Any]:
        """All but the settings that belong to one start of the run: its folder, device and pause."""
        settings = dataclasses.asdict(self)
        if len(self.data) == 1:
            settings["data"] = self.data[0]
        return {name: value for name, value in settings.items() if name not in ("out", "device", "stop_after")}

    def differences(self, other: TrainConfig) -> list[str]:
        """The settings in which the two would learn different weights."""
        names = [setting.name for setting in dataclasses.fields(self) if not setting.metadata.get("free")]
        # Compared as JSON, in which a tuple equals its list.
        before, after = json.loads(json.dumps([self.to_dict(), other.to_dict()]))
        return [name for name in names if before[name] != after[name]]


def _as_paths(paths: object) -> tuple[object, ...]:
    """None, one path or several, as a tuple."""
    several = paths if isinstance(paths, list | tuple) else () if paths is None else (paths,)
    return tuple(os.fspath(path) if isinstance(path, os.PathLike) else path for path in several)


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Some of `TrainConfig`'s fields, model options included, converted to their types and checked."""
    if "data" in settings:
        settings = {**settings, "data": _as_paths(settings["data"])}
    settings = checked(settings, TrainConfig)
    if "model_options" in settings:
        settings["model_options"] = checked(settings["model_options"], *FAMILIES)
    return settings
