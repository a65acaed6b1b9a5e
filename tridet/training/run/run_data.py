"""The images that a run trains and validates on, and what its checkpoint records about them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tridet.data import Dataset, Split, check_images, load_dataset
from tridet.data.identity import ContentKeys, content_keys
from tridet.models.detector import RunRecord
from tridet.models.weights.checkpoint import Checkpoint
from tridet.runtime.distributed import Ranks
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig
from tridet.training.run.ancestry import trained_images

_SPLIT_SETTINGS = ("train_split", "val_split", "prefer_trainval")


class RunData(NamedTuple):
    dataset: Dataset
    train: Split
    val: Split
    record: RunRecord  # the entries that describe the data
    trained_on: ContentKeys | None  # by this run and its ancestors; None if an older version began it with `init`


def inherited_settings(settings: Mapping[str, Any], source: Checkpoint | None) -> dict[str, Any]:
    """Fine-tuning keeps the model and, on the same data, the earlier run's splits, unless `settings` name others."""
    if source is None:
        return {}
    earlier = source.run["settings"] if source.run else {}
    keeps_splits = _resolved(earlier) == _resolved(settings) and settings.keys().isdisjoint(_SPLIT_SETTINGS)
    splits = {name: earlier[name] for name in _SPLIT_SETTINGS if keeps_splits and earlier.get(name)}
    return {"model": source.config.name, **splits}


def _resolved(settings: Mapping[str, Any]) -> set[Path]:
    return {Path(path).expanduser().resolve() for path in TrainConfig(data=settings.get("data", ())).data}


def read_data(
    config: TrainConfig, source: Checkpoint | None, resuming: bool, ranks: Ranks, reporter: Reporter
) -> RunData:
    """Read and split the data. `source` is the checkpoint to resume, or that of `init`.

    No image that `source` has trained on is validated on, and what its run held out stays out, whatever the seed.
    """
    dataset = load_dataset(config.data, skip_unreadable=config.skip_unreadable, **config.split_choice())
    reporter.say(*dataset.describe())
    reporter.notes(dataset.notes)
    held_out = trained_on = None
    if source is not None:
        held_out = (source.run or {}).get("held_out")
        trained_on = source.trained_on if resuming else trained_images(source, dataset, reporter)
    splits = dataset.train_val(config.seed, config.val_fraction, held_out, trained_on)
    train, val = splits.train, splits.val
    reporter.notes(splits.notes)
    if config.val_fraction != TrainConfig.val_fraction and splits.held_out is None and len(val):
        reporter.notes(["--val-fraction has no effect, since the data has a validation split"])
    if config.eval_every != 0 and not val.is_object().any():
        if config.patience is not None:
            raise ValueError(f"patience needs an AP, and the {val.name} split of {dataset.path} has no box")
        reporter.notes([f"the {val.name} split has no box, so there is no AP, and the last model is kept"])
    reporter.notes(check_images(train, val) if config.eval_every != 0 and len(val) else check_images(train))
    if len(set(ranks.gather((train.fingerprint(), val.fingerprint())))) > 1:
        raise ValueError(f"{dataset.path} does not hold the same images and labels on every machine")

    if trained_on is None and not config.init:
        trained_on = np.unique(content_keys(train.files))
    elif trained_on is not None and not resuming:
        trained_on = np.union1d(trained_on, content_keys(train.files))
    summary = {"images": len(train), "boxes": int(train.is_object().sum()), "fingerprint": train.fingerprint()}
    return RunData(dataset, train, val, {"train": summary, "held_out": splits.held_out}, trained_on)


def check_same_data(before: RunRecord, data: RunData, folder: Path) -> None:
    """Refuse to resume the run in `folder` on data that would give other batches."""
    if before["train"] != data.record["train"]:
        old, new = ("{images} images with {boxes} boxes".format(**record["train"]) for record in (before, data.record))
        cause = f"{new}, not {old}" if old != new else "other file names, classes or boxes"
        raise ValueError(
            f"cannot resume on other data: the training split of {data.dataset.path} has {cause}. "
            f"To go on from the run's weights, start a new run with --init {folder}"
        )
