"""The images that a checkpoint and its ancestors trained on.

A checkpoint records them from format version 3 on. For an older one they are worked out from its run's settings.
"""

from __future__ import annotations

import contextlib
import os

import numpy as np

from tridet.data import DataError, Dataset, Split, load_dataset
from tridet.data.held_out import recorded_images
from tridet.data.identity import ContentKeys, content_keys, of_same_size
from tridet.models.detector import RunRecord
from tridet.models.weights.checkpoint import Checkpoint, CheckpointError
from tridet.models.weights.starting_points import TORCHVISION
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig


def trained_images(
    checkpoint: Checkpoint, dataset: Dataset, reporter: Reporter, scored: Split | None = None
) -> ContentKeys:
    """The keys of the images that `checkpoint` has trained on. `dataset` is the data that it is about to meet.

    With `scored`, those that cannot be in that split may be left out, which saves reading them.
    """
    files: list[str] = []
    visited = set(TORCHVISION)  # which trained on COCO, and not on the user's images
    while checkpoint.trained_on is None and checkpoint.run is not None:
        config = TrainConfig.from_record(checkpoint.run["settings"])
        files += _training_files(checkpoint.run, config, dataset, reporter)
        if config.init is None or config.init in visited:
            break
        visited.add(config.init)
        try:
            checkpoint = Checkpoint.read(config.init)
        except CheckpointError:
            reporter.notes([f"an earlier run started from {config.init}, whose training images are not known"])
            break
    keys = content_keys(files if scored is None else of_same_size(files, scored.files))
    return np.unique(keys) if checkpoint.trained_on is None else np.union1d(keys, checkpoint.trained_on)


def _training_files(run: RunRecord, config: TrainConfig, dataset: Dataset, reporter: Reporter) -> list[str]:
    """The training images of a run that did not record them: from `dataset`, or from where its own data was."""
    candidates = [dataset]
    if _files_if_unchanged(run, dataset) is None and all(map(os.path.isabs, config.data)):
        with contextlib.suppress(DataError):
            candidates.insert(0, load_dataset(config.data, **config.split_choice()))
    for candidate in candidates:
        if (files := _files_if_unchanged(run, candidate)) is not None:
            return files
    for candidate in candidates:
        # A run that held images out had no validation split, so what is in one now was training data then.
        roles = [role for role in ("train", "val") if role == "train" or run["held_out"]]
        splits = [candidate.splits[role] for role in roles if role in candidate.splits] or [candidate.first]
        files = [file for split in splits for file in _without_held_out(run, split).files]
        if candidate is not dataset or len(files) < sum(map(len, splits)):
            reporter.notes(
                [
                    f"the checkpoint does not list its training images, and its data has changed, so {len(files)} "
                    f"images of {candidate.path} count as trained on"
                ]
            )
            return files
    reporter.notes(
        [
            f"the checkpoint does not list its training images, and they are no longer in {', '.join(config.data)}: "
            "any that are in this data would be scored as unseen"
        ]
    )
    return []


def _files_if_unchanged(run: RunRecord, dataset: Dataset) -> list[str] | None:
    train = _without_held_out(run, dataset.first)
    return list(train.files) if train.fingerprint() == run["train"]["fingerprint"] else None


def _without_held_out(run: RunRecord, split: Split) -> Split:
    held_out, copies = recorded_images(split, run["held_out"] or ())
    return split.subset(np.setdiff1d(np.arange(len(split)), held_out + copies))
