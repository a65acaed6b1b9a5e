"""`train`: from settings to a checked run, new or resumed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tridet.data import Split, TrainLoader
from tridet.data.loading.transformed import Transforms
from tridet.inference import Evaluation
from tridet.inference.tiles import input_side
from tridet.models import Detector
from tridet.models.building import DEFAULT_PRESET
from tridet.models.detector import backbone_body
from tridet.models.weights.starting_points import TORCHVISION, read_starting_point
from tridet.runtime.backend import uses_triton
from tridet.runtime.devices import choose_device, default_workers, device_of
from tridet.runtime.distributed import Ranks, joined
from tridet.runtime.reporter import Reporter
from tridet.runtime.settings import merged
from tridet.training.config import TrainConfig, checked_settings
from tridet.training.loop import train_stage
from tridet.training.recipes import changed, default_model, suited_to
from tridet.training.run.checkpointer import Checkpointer
from tridet.training.run.first_model import first_model, requested_config
from tridet.training.run.folder import RunFolder
from tridet.training.run.log import Callback, RunLog
from tridet.training.run.pipelines import describe_pipeline, plain_repr
from tridet.training.run.run_data import check_same_data, inherited_settings, read_data
from tridet.training.run.tiling import crop_options
from tridet.training.run.validation import Validator
from tridet.training.state import TrainState

_FEW_STEPS = 100
_AUGMENTATIONS = ("flip", "scale_jitter", "color_jitter", "mosaic")


@dataclass(frozen=True)
class TrainResult:
    """What `train` leaves behind."""

    model: Detector  # in eval mode, with the checkpoint's weights
    checkpoint: Path
    step: int
    steps: int  # more than `step` if the run is paused
    evaluation: Evaluation | None  # on the validation split: of the kept model, once the run has ended


def train(
    *,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    transforms: Transforms | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> TrainResult:
    """Train a detector, as `tridet train` does. `settings` are `TrainConfig`'s fields, over the recipe's defaults.

    Args:
        resume: Continue the run in `out` with its own settings, or start one if there is none.
        overwrite: Replace the run in `out`, once this one has ended.
        quiet: Print nothing.
        transforms: A `torchvision.transforms.v2` pipeline, in place of flipping and jitter. See `TrainLoader`.
        callback: Called in the first process with each line of the log, as a dict: a step's losses, or its scores.
    """
    settings = checked_settings(settings | {"device": str(settings.get("device", TrainConfig.device))})
    for name, function in (("transforms", transforms), ("callback", callback)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    if transforms is not None and (clashing := [name for name in _AUGMENTATIONS if settings.get(name)]):
        raise ValueError(f"transforms replace the built-in augmentation: put {clashing[0]} in the pipeline")
    device = choose_device(settings["device"])
    settings["device"] = str(device)
    with joined(device) as ranks, contextlib.ExitStack() as stack:
        reporter = Reporter(quiet or ranks.rank > 0)
        out = RunFolder(settings.get("out") or ranks.on_first(partial(_default_out, settings)), reporter)
        ranks.on_first(lambda: stack.enter_context(out.locked()))
        folder = ranks.on_first(lambda: out.working_folder(resume, overwrite))
        saved = ranks.on_first(folder.saved)
        recorded = ranks.on_first(partial(folder.recorded_settings, saved))
        config = _resumed_config(recorded, settings, transforms, out.path) if resume and recorded else None
        init = settings.get("init") if config is None else config.init
        source = saved or (ranks.on_first(partial(read_starting_point, init)) if init else None)
        if config is None:
            settings = inherited_settings(settings, source) | settings
            config = ranks.on_first(partial(suited_to, device, settings, source.config if source else None))
        config = _runnable(replace(config, device=str(device)), ranks, device)
        if saved is None:
            requested_config(config, source)  # raises now, not after the data is read

        data = read_data(config, source, saved is not None, ranks, reporter)
        if saved is not None:
            check_same_data(saved.run or {}, data, folder.path)
        model = saved.model() if saved else first_model(config, source, data.dataset, data.train, reporter, transforms)
        model.category_ids, model.trained_on = data.train.category_ids, data.trained_on
        if device.type != "mps":  # the layout that the convolutions take, so no step has to transpose the weights
            model.to(memory_format=torch.channels_last)
        loader = _loader(config, model.to(device), data.train, transforms, ranks)

        pipeline = None if transforms is None else describe_pipeline(transforms)
        state = TrainState(config, model, loader, ranks, reporter)
        loader.mosaic_until = round(config.mosaic_until * state.steps)
        log = RunLog(state, folder, callback)
        validator = Validator(state, data.val, log)
        checkpointer = Checkpointer(state, validator, log, data.record | {"transforms": pipeline})
        _announce(state, data.val, folder, out)
        ranks.on_first(lambda: folder.begin(config, pipeline, state.step, state.scored))
        if saved is not None and not state.ended:
            checkpointer.resume(saved.state)
        elif saved is None and config.init and config.eval_every != 0 and data.val.is_object().any():
            validator.score_starting_model()
        del saved, source, data  # which hold copies of the weights, and the labels of other splits

        stop = min(state.steps, config.stop_after or state.steps)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            while state.step < stop and not state.ended:
                if state.step % state.stage_steps == 0:
                    state.enter_stage(state.step // state.stage_steps)
                train_stage(state, stop, log, validator, checkpointer)
        validator.conclude()
        steps = state.step if state.ended else state.steps
        if state.step == steps:
            ranks.on_first(out.adopt_pending)
            folder = out
        return TrainResult(model.eval(), folder.checkpoint, state.step, steps, validator.evaluation)


def _default_out(settings: Mapping[str, Any]) -> Path:
    """runs/MODEL. This downloads nothing."""
    init = settings.get("init")
    name = settings.get("model") or (init and (TORCHVISION.get(init) or read_starting_point(init).config.name))
    return Path("runs", name or default_model(settings))


def _resumed_config(
    recorded: dict[str, Any], settings: Mapping[str, Any], transforms: Transforms | None, out: Path
) -> TrainConfig:
    """The recorded config with the given settings, none of which may change what is learned."""
    pipeline = recorded.pop("transforms", None)
    if pipeline not in ((None,) if transforms is None else (describe_pipeline(transforms), plain_repr(transforms))):
        raise ValueError(
            f"cannot resume {out} with other transforms: give tridet.train the same ones again, which were {pipeline}"
        )
    before = TrainConfig.from_record(recorded)
    options = merged(before.model_options, settings.get("model_options", {}))  # the recipe may have set some
    config = changed(before, {**settings, "model_options": options})
    if names := before.differences(config):
        causes = "; ".join(f"{name} was {getattr(before, name)} and is now {getattr(config, name)}" for name in names)
        raise ValueError(
            f"cannot resume {out} with other settings: {causes}. "
            f"Start again with --overwrite, or go on from its weights in a new run with --init {out}"
        )
    return config


def _runnable(config: TrainConfig, ranks: Ranks, device: torch.device) -> TrainConfig:
    """Refuse, before any file is changed, what would fail later."""
    if not config.data:
        raise ValueError("give --data: the data set's folder or annotation file")
    if config.batch_size % (ranks.size * config.accumulate):
        raise ValueError(
            f"batch_size counts all the images of a step, so it must be a multiple of {ranks.size * config.accumulate}"
            f" ({ranks.size} processes times accumulate {config.accumulate}), got {config.batch_size}"
        )
    if config.capture and device.type != "cuda":
        raise ValueError(f"capture needs a CUDA GPU, not {device.type}")
    return replace(config, data=tuple(os.path.abspath(os.path.expanduser(path)) for path in config.data))


def _loader(
    config: TrainConfig, model: Detector, split: Split, transforms: Transforms | None, ranks: Ranks
) -> TrainLoader:
    device = device_of(model)
    return TrainLoader(
        split,
        batch_size=config.batch_size // ranks.size,
        min_size=config.train_sizes or model.config.min_size,
        max_size=model.config.max_size,
        pixel_range=model.config.pixel_range,
        flip=config.flip,
        scale_jitter=config.scale_jitter,
        color_jitter=config.color_jitter,
        mosaic=config.mosaic,
        transforms=transforms,
        seed=config.seed,
        rank=ranks.rank,
        world_size=ranks.size,
        workers=default_workers(device) if config.workers is None else config.workers,
        pin_memory=device.type == "cuda",
        device=device,
        cache_gib=config.cache_gib,
        **crop_options(config, model.config, split, transforms),
    )


def _announce(state: TrainState, val: Split, folder: RunFolder, out: RunFolder) -> None:
    config, model, reporter = state.config, state.model.config, state.reporter
    origin = f" from {config.init}" if config.init else ""
    if model.family == "fcos" and not config.init:
        origin = f", {config.preset or DEFAULT_PRESET} preset,"
    short_sides = " or ".join(map(str, config.train_sizes or [model.min_size]))
    size, unit = f"at {short_sides} by at most {model.max_size} px", "an image"
    if model.tile_size:
        size, unit = f"on crops of {model.tile_size} px, seen at {input_side(model)} px", "a tile"
    reporter.say(f"{model.name}{origin} {size}, with up to {model.max_detections} detections {unit}")
    place = state.device if state.ranks.size == 1 else f"{state.ranks.size} x {state.device.type}"
    kernels = "Triton kernels" if uses_triton(torch.empty(0, device=state.device)) else "PyTorch ops"
    reporter.say(
        f"The {config.recipe} recipe, on {place} with {kernels}: {model.num_classes} classes, "
        f"{len(state.loader.split)} training and {len(val)} validation images, "
        f"{state.steps} steps of {config.batch_size}" + (f", {state.step} of them done" if state.step else "")
    )
    reporter.say(state.loader.describe())
    if state.ended and state.step < state.steps:
        reporter.notes([f"this run has stopped early; to train on, start a new one with --init {folder.path}"])
    if config.decay != "steps" and config.decay_at != TrainConfig.decay_at:
        reporter.notes(["--decay-at has no effect without --decay steps"])
    trains_backbone = any(parameter.requires_grad for parameter in backbone_body(state.model).parameters())
    if config.backbone_lr_factor and not trains_backbone:
        reporter.notes(["--backbone-lr-factor has no effect on a frozen backbone: add --model-options frozen_stages=3"])
    if state.steps < _FEW_STEPS:
        reporter.notes(["a detector needs a few hundred steps to learn; raise --epochs, or leave it out"])
    if folder.path != out.path:
        reporter.notes([f"{out.checkpoint} stays until this run ends; until then its files are in {folder.path}"])
