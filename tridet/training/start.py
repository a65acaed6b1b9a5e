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

from tridet.data import TrainLoader
from tridet.data.loading.transformed import Transforms
from tridet.inference import Evaluation
from tridet.models import Detector
from tridet.models.building import DEFAULT_PRESET
from tridet.models.weights.checkpoint import Checkpoint
from tridet.runtime.backend import uses_triton
from tridet.runtime.devices import choose_device, default_workers
from tridet.runtime.distributed import Ranks, joined
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig, checked_settings
from tridet.training.loop import Callback, Loop
from tridet.training.recipes import changed, from_recipe
from tridet.training.run.first_model import first_model, requested_config
from tridet.training.run.folder import RunFolder
from tridet.training.run.origin import Origin
from tridet.training.run.pipelines import describe_pipeline, plain_repr
from tridet.training.run.run_data import check_same_data, inherited_splits, read_data

_FEW_STEPS = 100
_AUGMENTATIONS = ("flip", "scale_jitter", "color_jitter")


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
    settings["device"] = str(settings.get("device", TrainConfig.device))
    return train_unchecked(
        checked_settings(settings),
        resume=resume,
        overwrite=overwrite,
        quiet=quiet,
        transforms=transforms,
        callback=callback,
    )


def train_unchecked(
    settings: Mapping[str, Any],
    *,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    transforms: Transforms | None = None,
    callback: Callback | None = None,
) -> TrainResult:
    """`train`, for settings that are known to have the right types and ranges. It does not need pydantic."""
    for name, function in (("transforms", transforms), ("callback", callback)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    if transforms is not None and (clashing := [name for name in _AUGMENTATIONS if settings.get(name)]):
        raise ValueError(f"transforms replace the built-in augmentation: put {clashing[0]} in the pipeline")
    device = choose_device(settings.get("device", TrainConfig.device))
    with joined(device) as ranks, contextlib.ExitStack() as stack:
        settings = dict(settings, device=str(device))
        origin = Origin(settings.get("init"), settings.get("model"))
        out = RunFolder(settings.get("out") or Path("runs", ranks.on_first(origin.model_name)))
        ranks.on_first(lambda: stack.enter_context(out.locked()))
        folder = ranks.on_first(lambda: out.workplace(resume, overwrite))
        saved = ranks.on_first(folder.saved)
        recorded = saved.run["settings"] if saved and saved.run else ranks.on_first(folder.recorded_settings)
        if resume and recorded:
            recorded = dict(recorded)
            pipeline = recorded.pop("transforms", None)
            _check_same_transforms(saved.run.get("transforms") if saved and saved.run else pipeline, transforms, out)
            config = _resumed(recorded, settings, out)
            origin = Origin(config.init)  # which a run without a checkpoint starts from again
        else:
            settings["model"] = ranks.on_first(origin.model_name)
            config = from_recipe(settings | ranks.on_first(partial(inherited_splits, settings, origin)))
        config = _runnable(config, ranks, device)

        reporter = Reporter(quiet or ranks.rank > 0)
        loop = _prepare(config, origin, saved, folder, ranks, device, reporter, transforms)
        loop.callback = callback
        del origin, saved  # both hold weights, and the loop lets go of its own once it has restored its state
        if folder.path != out.path:
            reporter.notes([f"{out.checkpoint} stays until this run ends; until then its files are in {folder.path}"])
        folder.reporter = out.reporter = reporter
        ranks.on_first(lambda: folder.begin(config, loop.data["transforms"], loop.step, loop.scored))
        loop.run()
        steps = loop.step if loop.ended else loop.steps
        if loop.step == steps:
            ranks.on_first(out.adopt_pending)
            folder = out
        return TrainResult(loop.model.eval(), folder.checkpoint, loop.step, steps, loop.evaluation)


def _resumed(recorded: Mapping[str, Any], settings: Mapping[str, Any], out: RunFolder) -> TrainConfig:
    before = TrainConfig.from_record(recorded)
    config = changed(before, settings)
    if names := before.differences(config):
        causes = "; ".join(f"{name} was {getattr(before, name)} and is now {getattr(config, name)}" for name in names)
        raise ValueError(
            f"cannot resume {out.path} with other settings: {causes}. "
            f"Start again with --overwrite, or go on from its weights in a new run with --init {out.path}"
        )
    return config


def _check_same_transforms(recorded: str | None, transforms: Transforms | None, out: RunFolder) -> None:
    if recorded not in ((None,) if transforms is None else (describe_pipeline(transforms), plain_repr(transforms))):
        raise ValueError(
            f"cannot resume {out.path} with other transforms: give tridet.train the same ones again, "
            f"which were {recorded}"
        )


def _runnable(config: TrainConfig, ranks: Ranks, device: torch.device) -> TrainConfig:
    """Refuse, before any file is changed, what would fail later."""
    if not config.data:
        raise ValueError("give --data: the data set's folder or annotation file")
    if config.batch_size % (ranks.size * config.accumulate):
        raise ValueError(
            f"batch_size counts all the images of a step, so it must be a multiple of {ranks.size * config.accumulate}"
            f" ({ranks.size} processes times accumulate {config.accumulate}), got {config.batch_size}"
        )
    if config.capture and (device.type != "cuda" or ranks.size > 1):
        raise ValueError(f"capture needs one process on a CUDA GPU, not {ranks.size} on {device.type}")
    return replace(config, data=tuple(os.path.abspath(os.path.expanduser(path)) for path in config.data))


def _prepare(
    config: TrainConfig,
    origin: Origin,
    saved: Checkpoint | None,
    folder: RunFolder,
    ranks: Ranks,
    device: torch.device,
    reporter: Reporter,
    transforms: Transforms | None,
) -> Loop:
    source = saved
    if saved is None:
        source = ranks.on_first(lambda: origin.source)
        requested_config(config, source)  # raises now, not after the data is read
    data = read_data(config, source, saved is not None, reporter)
    dataset, splits, record, trained_on = data
    record["transforms"] = None if transforms is None else describe_pipeline(transforms)
    if len(set(ranks.gather((record["train"]["fingerprint"], splits.val.fingerprint())))) > 1:
        raise ValueError(f"{dataset.path} does not hold the same images and labels on every machine")
    if saved is not None:
        check_same_data(saved.run or {}, data, folder.path)

    model = saved.model() if saved else first_model(config, source, dataset, splits.train, reporter)
    model.trained_on = trained_on
    loader = TrainLoader(
        splits.train,
        batch_size=config.batch_size // ranks.size,
        min_size=config.train_sizes or model.config.min_size,
        max_size=model.config.max_size,
        pixel_range=model.config.pixel_range,
        flip=config.flip,
        scale_jitter=config.scale_jitter,
        color_jitter=config.color_jitter,
        transforms=transforms,
        seed=config.seed,
        rank=ranks.rank,
        world_size=ranks.size,
        workers=default_workers(device) if config.workers is None else config.workers,
        pin_memory=device.type == "cuda",
    )
    if device.type != "mps":  # the layout that the convolutions take, so no step has to transpose the weights
        model.to(memory_format=torch.channels_last)
    loop = Loop(config, model.to(device), loader, splits.val, record, folder, ranks, reporter, saved)
    _announce(loop)
    return loop


def _announce(loop: Loop) -> None:
    config = loop.config
    model = loop.model.config
    origin = f" from {config.init}" if config.init else ""
    if model.family == "fcos" and not config.init:
        origin = f", {config.preset or DEFAULT_PRESET} preset,"
    short_sides = " or ".join(map(str, config.train_sizes or [model.min_size]))
    loop.reporter.say(
        f"{model.name}{origin} at {short_sides} by at most {model.max_size} px, "
        f"with up to {model.max_detections} detections an image"
    )
    place = loop.device if loop.ranks.size == 1 else f"{loop.ranks.size} x {loop.device.type}"
    kernels = "Triton kernels" if uses_triton(torch.empty(0, device=loop.device)) else "PyTorch ops"
    loop.reporter.say(
        f"On {place} with {kernels}: {model.num_classes} classes, {len(loop.loader.split)} training and "
        f"{len(loop.val)} validation images, {loop.steps} steps of {config.batch_size}"
        + (f", {loop.step} of them done" if loop.step else "")
    )
    if loop.ended and loop.step < loop.steps:
        loop.reporter.notes(
            [f"this run has stopped early; to train on, start a new one with --init {loop.folder.path}"]
        )
    if config.decay == "cosine" and config.decay_at != TrainConfig.decay_at:
        loop.reporter.notes(["--decay-at has no effect without --decay steps"])
    if loop.steps < _FEW_STEPS:
        loop.reporter.notes(["a detector needs a few hundred steps to learn; raise --epochs, or leave it out"])
