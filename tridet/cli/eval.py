"""`tridet eval`."""

from __future__ import annotations

import argparse
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tridet.cli.eval_outputs import EvalOutputs
from tridet.cli.options import (
    CHECKPOINT_HELP,
    add_inference_arguments,
    check_min_score,
    given_fields,
    inference_options,
)
from tridet.cli.output import print_counts, print_json, print_line, print_scores, print_voc07
from tridet.data import DataError, Dataset, Split, check_images, find_held_out, load_dataset
from tridet.data.discovery.classes import match_classes
from tridet.data.discovery.names import SPLIT_ALIASES
from tridet.data.identity import is_among
from tridet.evaluation import VOC07Scores, evaluate, evaluate_voc07, read_results, worst_images
from tridet.inference import Evaluation, evaluate_model
from tridet.inference.step import Adjustments
from tridet.models.weights.checkpoint import Checkpoint
from tridet.models.weights.starting_points import read_checkpoint
from tridet.runtime.devices import choose_device
from tridet.runtime.distributed import joined
from tridet.runtime.reporter import Reporter
from tridet.training import TrainConfig
from tridet.training.run.ancestry import trained_images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        required=True,
        action="extend",
        nargs="+",
        metavar="PATH",
        help="a data set's folder or annotation file; several are joined",
    )
    parser.add_argument("--split", metavar="NAME", help="default: what the run validated on, or val")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--checkpoint", metavar="FILE", help=CHECKPOINT_HELP)
    source.add_argument("--detections", metavar="FILE", help="COCO results JSON; scoring it needs no images")
    parser.add_argument("--skip-unreadable", action="store_true", help="go on without missing or unreadable images")
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="S",
        help="for precision, recall, F1, confusions and worst images, not for AP (default: that of the best F1)",
    )
    parser.add_argument("--voc07", action="store_true", help="also give PASCAL VOC 2007's 11-point mAP")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="save plots, the worst images and the model's detections here (default: one plot, beside a checkpoint)",
    )
    add_inference_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options = inference_options(arguments)
    if arguments.checkpoint is None and given_fields(arguments, Adjustments):
        raise ValueError("sizes, caps and thresholds change a model: give --checkpoint, not --detections")
    if arguments.min_score is not None and not math.isfinite(arguments.min_score):
        raise ValueError(f"--min-score must be a finite number, got {arguments.min_score}")
    if arguments.checkpoint is not None:  # a file's scores may have any range
        check_min_score(arguments.min_score)
    device = choose_device(arguments.device)
    with joined(device) as ranks:
        reporter = Reporter(quiet=ranks.rank > 0)
        checkpoint = None if arguments.checkpoint is None else read_checkpoint(arguments.checkpoint)
        dataset = _as_the_run_chose(arguments, checkpoint, reporter)
        if dataset is None or arguments.split is not None:
            dataset = load_dataset(arguments.data, skip_unreadable=arguments.skip_unreadable)
        reporter.say(*dataset.describe())
        reporter.notes(dataset.notes)
        split = _choose_split(dataset, arguments.split, checkpoint, reporter)
        trained_count = 0
        if checkpoint is not None:
            trained = is_among(list(split.files), trained_images(checkpoint, dataset, reporter, split))
            split, trained_count = _unseen(split, trained, arguments.split or "", reporter)
        if arguments.voc07 and dataset.format != "voc":
            reporter.notes(["the labels are not VOC's XML, but --voc07 adds a pixel to each width and height as if so"])
        pixel_range = None if checkpoint is None else options.get("pixel_range") or checkpoint.config.pixel_range
        outputs = EvalOutputs(split, pixel_range, with_detections=checkpoint is not None, reporter=reporter)
        if arguments.out is not None:
            ranks.on_first(lambda: outputs.check(arguments.out))
        if checkpoint is None:
            results = read_results(arguments.detections, split)
            evaluation = Evaluation(results, evaluate(split, results))
        else:
            reporter.notes(check_images(split))
            known = match_classes(split.classes, checkpoint.class_names or split.classes)
            if unknown := [name for name, label in zip(split.classes, known) if label < 0]:
                reporter.notes(
                    [f"the model does not know {len(unknown)} of the data's classes, such as {unknown[0]!r}"]
                )
            with reporter.bar("detecting") as progress:
                model = checkpoint.model().to(device)
                evaluation = evaluate_model(model, split, ranks=ranks, progress=progress, **options)
            reporter.notes(evaluation.notes)
        if ranks.rank > 0:
            return
    voc07 = evaluate_voc07(split, evaluation.results) if arguments.voc07 else None
    saved_threshold = checkpoint.threshold if checkpoint else None
    if arguments.json:
        content = _as_json(split, evaluation, arguments.min_score, saved_threshold, voc07)
        print_json(content if checkpoint is None else content | {"trained_images": trained_count})
    else:
        remark = f", {trained_count} of which the model has trained on" if trained_count else ""
        print_line(f"{len(split)} {split.name} images of {dataset.path}{remark}")
        print_line()
        print_scores(evaluation.scores, evaluation.proposal_recall, arguments.min_score)
        if saved_threshold is not None:
            counts = evaluation.scores.at(saved_threshold).overall
            print_counts(f"At the checkpoint's threshold, {saved_threshold}", counts)
        if voc07 is not None:
            print_voc07(voc07)
    if arguments.out is not None:
        outputs.save(arguments.out, evaluation, arguments.min_score)
    elif arguments.checkpoint is not None:
        outputs.save_beside(arguments.checkpoint, evaluation)


def _as_json(
    split: Split,
    evaluation: Evaluation,
    min_score: float | None,
    saved_threshold: float | None,
    voc07: VOC07Scores | None,
) -> dict[str, Any]:
    content = evaluation.to_dict(min_score) | {"split": split.name, "images": len(split)}
    content["worst_images"] = [
        {"image_id": split.image_id(index), "file_name": split.file(index).name, **counts.to_dict()}
        for index, counts in worst_images(evaluation.scores, min_score)
    ]
    if saved_threshold is not None:
        content["at_checkpoint_threshold"] = evaluation.scores.at(saved_threshold).to_dict()
    if voc07 is not None:
        content["voc07"] = voc07.to_dict()
    return content


def _as_the_run_chose(
    arguments: argparse.Namespace, checkpoint: Checkpoint | None, reporter: Reporter
) -> Dataset | None:
    """The data with the splits that the checkpoint's run chose, if it chose any."""
    choice = TrainConfig.from_record(checkpoint.run["settings"]).split_choice() if checkpoint and checkpoint.run else {}
    if any(choice.values()):
        try:
            return load_dataset(arguments.data, skip_unreadable=arguments.skip_unreadable, **choice)
        except DataError as error:
            reporter.notes([f"the run's choice of splits does not apply: {error}"])
    return None


def _choose_split(dataset: Dataset, name: str | None, checkpoint: Checkpoint | None, reporter: Reporter) -> Split:
    """By default, the images that the checkpoint's run validated on."""
    held_out = checkpoint.run["held_out"] if checkpoint and checkpoint.run else None
    if checkpoint and held_out and _means_held_out(dataset, name, checkpoint):
        if (split := find_held_out(dataset.first, held_out)) is not None:
            reporter.notes([f"scoring {len(split)} of the {len(held_out)} images that the run held out"])
            return split
        reporter.notes(["the images that the run held out are not in this data"])
    return dataset.split(name)


def _means_held_out(dataset: Dataset, name: str | None, checkpoint: Checkpoint) -> bool:
    if name is not None:
        return name in ("val", "held-out") and name not in dataset.splits
    if not {"train", "val"} <= dataset.splits.keys():
        return True
    val_files = list(dataset.splits["val"].files)
    return checkpoint.trained_on is not None and bool(is_among(val_files, checkpoint.trained_on).all())


def _unseen(split: Split, trained: NDArray[np.bool_], name: str, reporter: Reporter) -> tuple[Split, int]:
    """The images to score, and how many of them the model has trained on: none, unless only such ones were meant."""
    count = int(trained.sum())
    if count == 0:
        return split, 0
    asks_for_train = SPLIT_ALIASES.get(name.rpartition("/")[2].lower()) in ("train", "trainval")
    if asks_for_train or trained.all():
        cause = f"{count} of these images are in the split that the run trained on, or that an ancestor did"
        reporter.notes([f"{cause}: these are not scores on unseen images"])
        return split, count
    reporter.notes([f"{count} of the {len(split)} {split.name} images are not scored: the model has trained on them"])
    return split.subset(np.flatnonzero(~trained)), 0
