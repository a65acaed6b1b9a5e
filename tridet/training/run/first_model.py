"""The model that a new run starts from: its config, which follows the data, and its first weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from tridet import models
from tridet.data import Dataset, Split, measure_pixel_range
from tridet.data.dataset import quoted_names
from tridet.data.discovery.classes import match_classes
from tridet.data.loading.transformed import Transforms
from tridet.evaluation import choose_input_size
from tridet.models.backbones.catalog import BACKBONES, named_architecture
from tridet.models.weights.checkpoint import Checkpoint
from tridet.models.weights.starting_points import class_rows
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig
from tridet.training.run.tiling import choose_tiling, most_objects_in_a_tile, typical_size

_DETECTIONS_PER_OBJECT = 2  # the cap leaves room for wrong boxes, and for images fuller than any in training


def requested_config(config: TrainConfig, source: Checkpoint | None, most_objects: int = 0) -> models.ModelConfig:
    """The model that the settings ask for, with room for `most_objects` in an image. `source` is that of `init`."""
    if fixed := {"name", "num_classes"} & config.model_options.keys():
        raise ValueError(f"{fixed.pop()} is not a model option: the model and the data decide it")
    if source is None:
        model = models.configure(config.model, 1, config.backbone != "random", config.preset)
        model = model.with_options(_architecture(config))
    elif source.config.name != config.model:
        raise ValueError(f"model is {config.model}, but {config.init} holds a {source.config.name}")
    elif config.preset is not None or config.backbone != TrainConfig.backbone:
        raise ValueError("with init, the backbone and the preset are the checkpoint's: leave both out")
    else:
        model = source.config
    room = _DETECTIONS_PER_OBJECT * most_objects
    if (most_objects if config.follows_paper else room) > model.max_detections:  # a published cap stands if it can
        model = model.with_max_detections(room)
    sizes = _given_sizes(config)
    if config.train_sizes:
        within = min(config.train_sizes) <= model.min_size <= max(config.train_sizes)
        sizes.setdefault("min_size", model.min_size if within else max(config.train_sizes))
        sizes.setdefault("max_size", model.with_size(max(sizes["min_size"], *config.train_sizes)).max_size)
    model = model.with_options(config.model_options | sizes)
    if source is not None and model.norm_eps == 0 and not model.frozen_norm:
        raise ValueError(f"{config.init} has norm_eps=0, with which batch norm cannot train: add norm_eps=1e-5")
    return model


def first_model(
    config: TrainConfig,
    source: Checkpoint | None,
    dataset: Dataset,
    train: Split,
    reporter: Reporter,
    transforms: Transforms | None = None,
) -> models.Detector:
    """A detector for this data, on the CPU, whose random weights follow the seed."""
    model_config = _sized_config(config, source, dataset, train, transforms, reporter)
    if "pixel_range" not in config.model_options:
        model_config = replace(model_config, pixel_range=measure_pixel_range(train, model_config.pixel_range))
    if isinstance(model_config.pixel_range, tuple):
        reporter.notes(["16-bit values from {} to {} become 0 to 255".format(*model_config.pixel_range)])
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        model = models.from_config(model_config)
    if source is not None:
        known = match_classes(dataset.classes, source.class_names or ())
        try:
            _load_known_classes(model, source, known)
        except (KeyError, RuntimeError):
            raise ValueError(f"the weights in {config.init} do not fit the options {config.model_options}") from None
        if source.is_assumed:
            reporter.notes([_describe_assumed(model_config, str(config.init))])
        if source.class_names is None:
            reporter.notes([f"{config.init} has no class names, so every class starts afresh"])
        else:
            reporter.say(_describe_kept(dataset.classes, known, str(config.init)))
    elif config.backbone == "imagenet" or _architecture(config):
        _download_backbone(model, config)
    elif config.backbone != "random":
        models.load_backbone(model, config.backbone)
    model.class_names = tuple(dataset.classes)
    return model


def _download_backbone(model: models.Detector, config: TrainConfig) -> None:
    try:
        models.load_backbone(model)
    except OSError as error:
        flags = f"--model {config.model} --recipe {config.recipe}"  # `--backbone` alone would change both
        if _architecture(config):
            flags += f" --model-options backbone={config.backbone}"
        raise OSError(f"{error}: {flags} --backbone FILE, or random in place of FILE") from error


def _sized_config(
    config: TrainConfig,
    source: Checkpoint | None,
    dataset: Dataset,
    train: Split,
    transforms: Transforms | None,
    reporter: Reporter,
) -> models.ModelConfig:
    """The requested model, with the input size or the tiles that the data's objects need."""
    classes = len(dataset.classes)
    model = replace(requested_config(config, source, train.most_objects()), num_classes=classes)
    given = _given_sizes(config)
    whole = None
    if not ("min_size" in given or config.train_sizes):
        whole = cache(partial(choose_input_size, dataset, model, given.get("max_size"), config.object_size))
    if tiling := choose_tiling(config, model, train, whole, transforms, reporter):
        model = requested_config(config, source, most_objects_in_a_tile(train, tiling.tile_size))
        return tiling.applied_to(replace(model, num_classes=classes), train)
    if whole is not None:
        size = whole()
        if not size.enough:
            raise ValueError(size.note)
        reporter.notes([size.note] if size.note else [])
        model = model.with_size(size.min_size, size.max_size)
    return replace(model, tile_size=0, trained_size=typical_size(train))


def _architecture(config: TrainConfig) -> dict[str, str]:
    """The model option that `backbone` stands for, if it names an architecture and not the first weights."""
    name = config.backbone
    if not named_architecture(name):
        if name in ("imagenet", "random") or Path(name).expanduser().is_file():
            return {}
        raise FileNotFoundError(
            f"there is no backbone weights file {name}. --backbone takes imagenet, random, a file, or an architecture "
            f"with its pretrained weights: {', '.join(BACKBONES)}, or timm/NAME for one of timm's"
        )
    if config.model_options.get("backbone", name) != name:
        raise ValueError(f"backbone is {name}, but the model options choose {config.model_options['backbone']}")
    return {"backbone": name}


def _describe_kept(classes: Sequence[str], known: Sequence[int], origin: str) -> str:
    kept = [name for name, old in zip(classes, known) if old >= 0]
    fresh = [name for name, old in zip(classes, known) if old < 0]
    if not kept:
        return f"No class has a name that {origin} knows, so every class starts afresh"
    afresh = f". Starting afresh: {quoted_names(fresh)}" if fresh else ""
    return f"Classes that keep their weights from {origin}: {quoted_names(kept)}{afresh}"


def _describe_assumed(model: models.ModelConfig, origin: str) -> str:
    if isinstance(model, models.FasterRCNNConfig):
        sizes = ", ".join(f"{size:g}" for level in model.rpn.anchor_sizes for size in level)
        head = f"anchors of {sizes} px at ratios {model.rpn.anchor_ratios}"
    else:
        head = f"torchvision's FCOS at strides {model.strides}"
    return (
        f"{origin} holds only weights, so these are assumed: {head}, norm_eps={model.norm_eps}, "
        f"image_mean={model.image_mean} and image_std={model.image_std}. Change them with --model-options"
    )


def _given_sizes(config: TrainConfig) -> dict[str, int]:
    sizes = {name: getattr(config, name) or config.model_options.get(name) for name in ("min_size", "max_size")}
    return {name: size for name, size in sizes.items() if size}


def _load_known_classes(model: models.Detector, source: Checkpoint, known: Sequence[int]) -> None:
    """`known` has each class's label in the source, whose outputs it keeps, or -1 for one that starts afresh."""
    first = model.background_rows
    source_rows = {row: row for row in range(first)}
    source_rows |= {first + label: first + old for label, old in enumerate(known) if old >= 0}
    weights = dict(source.weights)
    for key in model.class_keys:
        new = class_rows(model, model.get_parameter(key).detach().clone())
        old = weights[key].unflatten(0, (first + source.config.num_classes, -1))
        new[list(source_rows)] = old[list(source_rows.values())].to(new.dtype)
        weights[key] = new.flatten(0, 1)
    model.load_state_dict(weights)
