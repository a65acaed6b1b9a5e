"""The files that `tridet eval` writes."""

from __future__ import annotations

import re
from pathlib import Path

from tridet.data import DataError, Split
from tridet.data.pixels import PixelRange
from tridet.evaluation import (
    plot_by_score,
    plot_confusion_matrix,
    plot_precision_recall,
    save_worst_images,
    write_results,
)
from tridet.inference import Evaluation
from tridet.runtime.files import OutputFolder
from tridet.runtime.reporter import Reporter

_NOT_IN_FILE_NAMES = re.compile(r"[^\w.-]")  # a split may be named VOC2007/test


class EvalOutputs:
    """Each name ends in the split's, so that one folder can hold the results of several."""

    def __init__(self, split: Split, pixel_range: PixelRange | None, with_detections: bool, reporter: Reporter) -> None:
        self._split = split
        self._pixel_range = pixel_range
        self._reporter = reporter
        ending = _NOT_IN_FILE_NAMES.sub("_", split.name)
        self._precision_recall = f"precision_recall_{ending}.png"
        self._by_score = f"by_score_{ending}.png"
        self._confusion_matrix = f"confusion_matrix_{ending}.png"
        self._worst = f"worst_{ending}"
        self._worst_pictures = f"{self._worst}/[0-9][0-9].jpg"
        self._detections = f"detections_{ending}.json" if with_detections else None

    def check(self, folder: str) -> None:
        """Raise now, before the work, if `save` would have to replace a file that is not its own."""
        names = [self._precision_recall, self._by_score, self._confusion_matrix, self._worst_pictures, self._detections]
        OutputFolder(folder, inputs=self._split.files).check(*filter(None, names))

    def save(self, folder: str, evaluation: Evaluation, min_score: float | None) -> None:
        outputs = OutputFolder(folder, inputs=self._split.files)
        with outputs.writing() as scratch:
            plot_precision_recall(evaluation.scores, scratch / self._precision_recall)
            plot_by_score(evaluation.scores, scratch / self._by_score)
            plot_confusion_matrix(evaluation.scores, scratch / self._confusion_matrix, min_score)
            if self._detections is not None:
                write_results(scratch / self._detections, self._split, evaluation.results)
        self._reporter.say(f"The curves and the confusion matrix are in {outputs.path}")
        self._save_worst(outputs, evaluation, min_score)

    def save_beside(self, checkpoint: str, evaluation: Evaluation) -> None:
        """One plot, if it can be written: nobody asked for it."""
        place = Path(checkpoint).expanduser()
        try:
            outputs = OutputFolder(place.parent if place.is_file() else place)
            with outputs.writing() as scratch:
                plot_precision_recall(evaluation.scores, scratch / self._precision_recall)
        except OSError as error:
            self._reporter.notes([f"the precision-recall curves are not saved: {error}"])
        else:
            self._reporter.say(f"The precision-recall curves are in {outputs.path / self._precision_recall}")
        self._reporter.say("For the confusion matrix and pictures of the worst images, add --out DIR")

    def _save_worst(self, outputs: OutputFolder, evaluation: Evaluation, min_score: float | None) -> None:
        for earlier in filter(outputs.wrote, sorted(outputs.path.glob(self._worst_pictures))):
            earlier.unlink()  # or they would pass for this evaluation's, if it has fewer
        try:
            with outputs.writing() as scratch:
                folder = scratch / self._worst
                drawn = save_worst_images(
                    folder, self._split, evaluation.results, evaluation.scores, min_score, pixel_range=self._pixel_range
                )
        except DataError as error:  # a file of detections can be scored without the images
            self._reporter.notes([f"the worst images are not drawn: {error}"])
            return
        if drawn:
            self._reporter.say(f"The images with the most mistakes are drawn in {outputs.path / self._worst}")
