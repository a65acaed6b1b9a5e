"""The images that a run trains and validates on, and what its checkpoint records about them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tridet.data import Dataset, TrainVal, check_images, load_dataset
from tridet.data.loading.transformed import Transforms
from tridet.models.weights.checkpoint import Checkpoint
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig
from tridet.training.run.origin import Origin

_SPLIT_SETTINGS = ("train_split", "val_split", "prefer_trainval")


def inherited_splits(settings: Mapping[str, Any], origin: Origin) -> dict[str, Any]:
    """Fine-tuning on the same data keeps the earlier run's splits, since its model may have seen all the others."""
    if not settings.get("data") or any(name in settings for name in _SPLIT_SETTINGS) or origin.source is None:
        return {}
    earlier = (origin.source.run or {}).get("settings")
    if earlier is None or Path(earlier["data"]).resolve() != Path(settings["data"]).expanduser().resolve():
        return {}
    return {name: earlier[name] for name in _SPLIT_SETTINGS if earlier.get(name)}


def read_data(
    config: TrainConfig, source: Checkpoint | None, transforms: Transforms | None, reporter: Reporter
) -> tuple[Dataset, TrainVal, dict[str, Any]]:
    """The data, its two splits, and the checkpoint's record of them.

    What the run of `source` held out stays out, whatever the seed, since its model saw all the rest.
    """
    earlier = (source.run if source else None) or {}
    dataset = load_dataset(str(config.data), skip_unreadable=config.skip_unreadable, **config.split_choice())
    reporter.say(*dataset.describe())
    reporter.notes(dataset.notes)
    splits = dataset.train_val(config.seed, config.val_fraction, earlier.get("held_out"))
    reporter.notes(splits.notes)
    if config.val_fraction != TrainConfig.val_fraction and splits.held_out is None:
        reporter.notes(["--val-fraction has no effect, since the data has a validation split"])
    if config.eval_every != 0 and not splits.val.is_object().any():
        if config.patience is not None:
            raise ValueError(f"patience needs an AP, and the {splits.val.name} split of {dataset.path} has no box")
        reporter.notes([f"the {splits.val.name} split has no box, so there is no AP, and the last model is kept"])
    reporter.notes(check_images(splits.train) if config.eval_every == 0 else check_images(splits.train, splits.val))
    train = splits.train
    record = {
        "train": {"images": len(train), "boxes": int(train.is_object().sum()), "fingerprint": train.fingerprint()},
        "held_out": splits.held_out,
        # An address says nothing about a function, and differs between processes.
        "transforms": None if transforms is None else re.sub(r" at 0x[0-9a-fA-F]+", "", repr(transforms)),
    }
    return dataset, splits, record


def check_same_data(before: Mapping[str, Any], now: Mapping[str, Any], dataset: Dataset, folder: Path) -> None:
    """Refuse to resume the run in `folder` if these two records would give other batches."""
    if before.get("transforms") != now["transforms"]:
        raise ValueError(
            f"cannot resume {folder} with other transforms: give tridet.train the same ones again, "
            f"which were {before.get('transforms')}"
        )
    if before["train"] != now["train"]:
        old, new = ("{images} images with {boxes} boxes".format(**record["train"]) for record in (before, now))
        cause = f"{new}, not {old}" if old != new else "other file names, classes or boxes"
        raise ValueError(
            f"cannot resume on other data: the training split of {dataset.path} has {cause}. "
            f"To go on from the run's weights, start a new run with --init {folder}"
        )
