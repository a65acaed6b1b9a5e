"""Scoring a detector on a split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tridet.data import Split
from tridet.evaluation import Results, Scores, evaluate, proposal_recall
from tridet.evaluation.scores import first_known
from tridet.inference.notes import cap_notes
from tridet.inference.running import Progress, Runner, run_model
from tridet.models.detector import Detector
from tridet.models.faster_rcnn import FasterRCNN
from tridet.runtime.distributed import ALONE, Ranks


@dataclass(frozen=True)
class Evaluation:
    """A model's detections on a split, and their scores."""

    results: Results  # the detections, in the split's classes
    scores: Scores
    proposal_recall: dict[str, float] | None = None  # of Faster R-CNN's RPN
    notes: tuple[str, ...] = ()  # on limits that cut the detections

    def to_dict(self, min_score: float | None = None) -> dict[str, Any]:
        proposals = {"proposal_recall": self.proposal_recall} if self.proposal_recall else {}
        return self.scores.to_dict(min_score) | proposals


def evaluate_model(
    model: Detector,
    split: Split,
    *,
    recall: bool = True,
    ranks: Ranks = ALONE,
    progress: Progress | None = None,
    **options: Any,
) -> Evaluation:
    """COCO's figures and, with `recall`, an RPN's proposal recall. Classes are matched by name, if the model has names.

    `options` are those of `run_model`.
    """
    names = model.class_names
    if names is None and model.config.num_classes != len(split.classes):
        raise ValueError(f"the model has {model.config.num_classes} unnamed classes, the data {len(split.classes)}")
    names = names or split.classes
    Results.concat([]).renumbered(names, split.classes)  # raises now, not after the work, if no name is shared
    runner = Runner(model, **options)
    detected, cutoffs = runner.on_split(split, ranks, progress)
    results = detected.renumbered(names, split.classes)
    scores = ranks.on_first(lambda: evaluate(split, results))
    wants_recall = recall and isinstance(model, FasterRCNN)
    proposals = rpn_recall(model, split, ranks=ranks, progress=progress, **options) if wants_recall else None
    cap = runner.config.max_detections
    notes = cap_notes(cutoffs, runner.config, first_known(model.threshold, scores.threshold))
    if not notes and not runner.config.tile_size and split.most_objects() > cap:
        notes = [
            f"an image has {split.most_objects()} objects, but the model gives at most {cap}: raise --max-detections"
        ]
    return Evaluation(results, scores, proposals, tuple(notes))


def rpn_recall(model: Detector, split: Split, **options: Any) -> dict[str, float]:
    return proposal_recall(split, run_model(model, split, proposals=True, **options))
