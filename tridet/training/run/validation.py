"""Evaluating during a run, choosing the model to keep, and stopping early."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tridet.data import Split
from tridet.inference.scoring import Evaluation, evaluate_model, rpn_recall
from tridet.training.run.log import RunLog
from tridet.training.state import TrainState


@dataclass
class Selection:
    """What a checkpoint records about the choice of its model."""

    labels: str  # the fingerprint of the validation split on which `ap` was measured
    ap: float = -1.0  # the highest so far, or -1 before the first evaluation
    improved_at: int = 0  # the step that first reached it
    step: int = 0  # of the kept model's evaluation


class Validator:
    """Until something has been evaluated, and always with `keep="last"`, the latest model is the one kept."""

    def __init__(self, state: TrainState, val: Split, log: RunLog) -> None:
        self.state, self.val, self.log = state, val, log
        config, per_epoch = state.config, state.loader.steps_per_epoch
        self.selection = Selection(**{"labels": val.fingerprint()} | (state.model.run or {}).get("selection", {}))
        self.evaluation: Evaluation | None = None  # of the kept model
        self.best_weights = self._copy_if_best_is_kept() if self.selection.ap >= 0 else None
        usual_epochs = 1 if config.patience else math.ceil(state.stage_steps / per_epoch / self._evaluation_count())
        self._interval = per_epoch * (config.eval_every or usual_epochs)
        self._options: dict[str, Any] = {"ranks": state.ranks, "precision": config.precision, "workers": config.workers}
        self._options["batch_size"] = state.loader.batch_size // config.accumulate

    @property
    def keeps_earlier(self) -> bool:
        """Whether the kept model is older than the latest."""
        return self.best_weights is not None and self.selection.step < self.state.step

    def is_due(self) -> bool:
        state = self.state
        if not len(self.val) or state.staged.stage.separate:
            return False
        if state.config.eval_every == 0:  # Score the last model if an earlier one is kept.
            return state.step == state.steps and self.selection.ap >= 0
        return state.step % state.stage_steps % self._interval == 0

    def score_starting_model(self) -> None:
        """The model to fine-tune competes with its successors."""
        evaluation = self._score(recall=False)
        self.log.write(evaluation.scores.figures)
        self.state.reporter.say(f"The starting model scores AP {evaluation.scores.ap:.3f}")
        if self.state.config.keep == "best":
            self._consider(evaluation)

    def rescore_if_labels_changed(self) -> None:
        """On resuming, while the model is the kept one, so that later models are compared with it fairly."""
        if self.selection.labels != self.val.fingerprint() and self.selection.ap >= 0 and len(self.val):
            self.state.reporter.notes(["the validation split has changed, so the kept model is scored again"])
            scores = self._score(recall=False).scores
            self.selection.ap, self.state.model.threshold = scores.ap, scores.threshold
        self.selection.labels = self.val.fingerprint()

    def evaluate(self) -> None:
        """Score this step's model, keep it if it is the best, and decide whether the run has ended."""
        state, stage = self.state, self.state.staged.stage
        if stage.part == "rpn":
            figures: dict[str, float | None] = dict(rpn_recall(state.eval_model, self.val, **self._options))
        else:
            evaluation = self._score(recall=state.step == state.steps)
            figures = evaluation.scores.figures | (evaluation.proposal_recall or {})
            self._consider(evaluation)
        self.log.write(figures)
        state.ranks.on_first(self.log.folder.draw)
        shown = {"loss": self.log.loss} | {name: figures.get(name) for name in ("AP", "AP50", "recall50@300")}
        summary = [f"{name} {value:.3f}" for name, value in shown.items() if value is not None and math.isfinite(value)]
        state.reporter.say(f"{stage.title}: {state.describe_step(state.step)}: {', '.join(summary)}")
        state.scored = True
        state.ended = stage.part != "rpn" and (state.step == state.steps or self._is_out_of_patience())

    def conclude(self) -> None:
        """Give the model the kept weights and, if the run has ended, draw their scores."""
        state = self.state
        state.model.load_state_dict(self.best_weights or state.eval_model.state_dict())
        state.ema = None
        if self.keeps_earlier:
            state.reporter.say(f"The best model is kept: that of {state.describe_step(self.selection.step)}")
        scores = None
        if state.ended and len(self.val):
            has_rpn = state.model.config.family == "faster_rcnn"
            if self.evaluation is None or (has_rpn and self.evaluation.proposal_recall is None):
                self.evaluation = self._score(recall=True)
            state.reporter.notes(self.evaluation.notes)
            scores = self.evaluation.scores
        state.ranks.on_first(lambda: self.log.folder.draw(scores))

    def _evaluation_count(self) -> int:
        """Scoring large images in tiles can cost more than training on crops. It gets no more pixels than that does."""
        config, model = self.state.config, self.state.model.config
        if not (model.tile_size and len(self.val)):
            return config.evaluations
        trained_pixels = self.state.stage_steps * config.batch_size * model.tile_size**2
        return max(1, min(config.evaluations, trained_pixels // (2 * int(self.val.sizes.prod(axis=1).sum()))))

    def _score(self, recall: bool) -> Evaluation:
        return evaluate_model(self.state.eval_model, self.val, recall=recall, **self._options)

    def _consider(self, evaluation: Evaluation) -> None:
        """Of models that score alike, the one that has trained longer is kept, though that is no gain for patience."""
        state, selection, scores = self.state, self.selection, evaluation.scores
        if scores.ap > selection.ap:
            selection.ap, selection.improved_at = scores.ap, state.step
        if scores.ap == selection.ap or state.config.keep == "last":
            selection.step = state.step
            state.model.threshold = scores.threshold
            self.evaluation = evaluation
            self.best_weights = self._copy_if_best_is_kept()

    def _copy_if_best_is_kept(self) -> dict[str, Tensor] | None:
        if self.state.config.keep == "last":
            return None
        return {name: value.to("cpu", copy=True) for name, value in self.state.eval_model.state_dict().items()}

    def _is_out_of_patience(self) -> bool:
        state, since = self.state, self.selection.improved_at
        if state.config.patience is None or state.step - since < state.config.patience * state.loader.steps_per_epoch:
            return False
        state.reporter.say(f"Stopping early: AP has not risen since {state.describe_step(since)}")
        return True
