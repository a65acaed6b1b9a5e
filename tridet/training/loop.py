"""The training loop. A step's batch, random numbers and learning rate depend on its number alone."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tridet.data import Split, TrainLoader
from tridet.inference.scoring import Evaluation, evaluate_model, rpn_recall
from tridet.models import Detector
from tridet.models.backbones.catalog import BACKBONES
from tridet.models.weights.checkpoint import Checkpoint
from tridet.runtime.backend import uses_triton
from tridet.runtime.devices import compute_dtype, device_of
from tridet.runtime.distributed import Ranks
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig
from tridet.training.optim.optimizer import WeightAverage, learning_rate, make_optimizer, set_learning_rate
from tridet.training.run.folder import RunFolder
from tridet.training.run.interruption import Interruption
from tridet.training.run.selection import Selection
from tridet.training.stages import Staged
from tridet.training.step import TrainStep

_LARGEST_LOSS = 1e4  # each loss is a mean over objects, and starts near 1
_EVALUATIONS = 20  # per stage at most, by default
_SIGNAL_STEPS = 10  # between the times that several ranks wait to ask each other about signals
_LATEST = "latest."  # in a checkpoint's state: the weights to go on from, where its own are an earlier, better model's

Callback = Callable[[dict[str, Any]], object]


class Diverged(FloatingPointError):
    """The losses or the weights are no longer usable numbers. The last good checkpoint is untouched."""


@dataclass
class Loop:
    config: TrainConfig
    model: Detector  # on its device
    loader: TrainLoader
    val: Split
    data: dict[str, Any]  # what the checkpoint records about the images
    folder: RunFolder
    ranks: Ranks
    reporter: Reporter
    saved: Checkpoint | None = None  # to go on from; the model has its weights
    callback: Callback | None = None
    evaluation: Evaluation | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.staged = Staged(self.model, self.config.alternating)
        self.device = device_of(self.model)
        per_epoch = self.loader.steps_per_epoch
        earlier = (self.saved and self.saved.run) or {}
        self.step: int = earlier.get("step", 0)  # how many are done, over all stages
        self.steps: int = earlier.get("steps") or self.config.length(per_epoch) * len(self.staged.stages)
        self.ended: bool = earlier.get("ended", False)  # by its last evaluation, which early stopping brings forward
        self.scored: bool = earlier.get("scored", self.ended)  # whether the selection has seen this step's model
        self.stage_steps = self.steps // len(self.staged.stages)
        self._labels = self.val.fingerprint()
        self.selection = Selection.resumed(self.config.keep == "best", self._labels, self.saved)
        usual_epochs = 1 if self.config.patience else math.ceil(self.stage_steps / per_epoch / _EVALUATIONS)
        eval_epochs = self.config.eval_every or usual_epochs
        self._eval_steps = per_epoch * eval_epochs
        self._saved_step = self.step
        self._loss = math.nan
        self._scaler_state: dict[str, Any] | None = earlier.get("loss_scaler")  # as of the last save
        self._interruption = Interruption()

    def run(self) -> None:
        """Train to the end or to `stop_after`, and leave the model as the checkpoint has it."""
        stop = min(self.steps, self.config.stop_after or self.steps)
        if self.saved is not None and not self.ended:
            self._resume(self.saved.state)
        elif self.step == 0 and self.config.init and self.config.eval_every != 0 and self.val.is_object().any():
            self._score_start()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), self._interruption.deferred():
            while self.step < stop and not self.ended:
                self._run_stage(stop)
        self._conclude()

    def _score_start(self) -> None:
        """The model to fine-tune competes with its successors."""
        evaluation = evaluate_model(self.model, self.val, recall=False, **self._evaluation_options())
        self._append(evaluation.scores.figures)
        self.reporter.say(f"The starting model scores AP {evaluation.scores.ap:.3f}")
        if self.selection.keeps_best:
            self.selection.consider(self.model, evaluation.scores, 0)

    def _resume(self, state: dict[str, Tensor]) -> None:
        """Go from the kept weights to the latest, and make any evaluation that the earlier process did not finish."""
        if self.selection.labels != self._labels:
            if self.selection.has_scores:
                self.reporter.notes(["the validation split has changed, so the kept model is scored again"])
                scores = evaluate_model(self.model, self.val, recall=False, **self._evaluation_options()).scores
                self.selection.rescore(scores)
            self.selection.labels = self._labels
        latest = self.model.state_dict(prefix=_LATEST)
        _restore(self.staged.spare_weights() | latest, state, required=False)
        if self._evaluation_due() and not self.scored:
            self._evaluate(self.model, {name: value for name, value in state.items() if name not in latest})

    def _conclude(self) -> None:
        if self.selection.weights is not None:
            self.model.load_state_dict(self.selection.weights)
        self.model.threshold = self.selection.threshold
        if self.step > 0:
            self.ranks.on_first(lambda: replace(Checkpoint.read(self.folder.checkpoint), weights={})).describe(
                self.model
            )
        if self.selection.keeps_earlier(self.step):
            self.reporter.say(f"The best model is kept: that of {self._time(self.selection.step)}")
        if self.ended and len(self.val):
            has_rpn = self.model.config.family == "faster_rcnn"
            if self.evaluation is None or (has_rpn and self.evaluation.proposal_recall is None):
                self.evaluation = evaluate_model(self.model, self.val, **self._evaluation_options())
            self.reporter.notes(self.evaluation.notes)
        self.ranks.on_first(
            lambda: self.folder.draw(self.evaluation.scores if self.evaluation and self.ended else None)
        )

    def _run_stage(self, stop: int) -> None:
        config = self.config
        number, done = divmod(self.step, self.stage_steps)
        first = self.step - done
        stop = min(stop, first + self.stage_steps)
        self._enter(number, self.saved if done else None)
        self.saved = None
        window: list[dict[str, Tensor]] = []
        since = time.perf_counter()
        with self.reporter.bar(self.staged.stage.title) as show:
            for loaded in self.loader.batches(self.step, stop):
                rate = learning_rate(config, self.step - first, self.stage_steps)
                set_learning_rate(self.update.optimizer, rate)
                _seed(self.device, config.seed, self.step, self.ranks.rank)
                with _fastest_convolutions():
                    window.append(self.update(loaded.batch))
                if self.average is not None:
                    self.average.update(self.step - first)
                self.step += 1
                self.scored = False

                evaluating = self._evaluation_due()
                interrupted = self._interrupted()
                saving = interrupted or evaluating or self.step == stop or self.step % config.checkpoint_every == 0
                if saving or self.step % config.log_every == 0:
                    self._log(window, rate, since)
                    if saving:
                        self._scaler_state = self.update.scaler.state_dict()
                        self._save(self._result(), self._state())
                    if interrupted:
                        self.reporter.say(f"Step {self.step} is saved in {self.folder.path}; continue with --resume")
                        self._interruption.deliver()
                    if evaluating:
                        with self._interruption.allowed():
                            self._evaluate(self._result(), self._state())
                    if self.ended:
                        break
                    window = []
                    since = time.perf_counter()
                show(self.step - first, self.stage_steps, "" if math.isnan(self._loss) else f"loss {self._loss:.3f}")
        if self.average is not None:
            self.model.load_state_dict(self.average.model.state_dict())

    def _interrupted(self) -> bool:
        """Whether a signal is pending. Ranks must stop at the same step, even those that got none."""
        if self.ranks.size > 1:
            if self.step % _SIGNAL_STEPS:
                return False
            if number := max(self.ranks.gather(self._interruption.pending)):
                self._interruption.pending = number
            return bool(number)
        return bool(self._interruption.pending)

    def _enter(self, number: int, saved: Checkpoint | None) -> None:
        """Set up a stage: from its start, or from a checkpoint that was written part-way through it."""
        config = self.config
        self.staged.enter(self.staged.stages[number], from_start=saved is None)
        self.average = WeightAverage(self.model, config.average) if config.average else None
        self.update = TrainStep(
            self.staged,
            make_optimizer(self.model, config),
            precision=config.precision,
            clip_norm=config.clip_norm,
            accumulate=config.accumulate,
            process_group=self.ranks.group,
            compile=config.compile,
            capture=self._can_capture() if config.capture is None else config.capture,
            # Whichever shape has run, the largest must fit twice: in a graph, and eagerly.
            capture_room=2 if config.capture is None else 0,
            largest_area=max(map(math.prod, self.loader.shapes)),
            report=self.reporter.say,
        )
        if saved is not None:
            _restore(self._state(), saved.state)
            if self._scaler_state:
                self.update.scaler.load_state_dict(self._scaler_state)

    def _can_capture(self) -> bool:
        """A graph cannot hold a read from the device, which PyTorch's ops make and someone else's backbone may."""
        lone_gpu = self.device.type == "cuda" and not torch.version.hip and self.ranks.group is None
        own_code = self.model.config.backbone in BACKBONES and uses_triton(torch.empty(0, device=self.device))
        return lone_gpu and own_code and not torch.is_anomaly_enabled()

    def _result(self) -> Detector:
        """The model to evaluate and to keep."""
        return self.model if self.average is None else self.average.model

    def _state(self) -> dict[str, Tensor]:
        """The live tensors that, with the result's weights, decide the rest of the run."""
        state = self.staged.spare_weights()
        if self.step % self.stage_steps:
            for name, parameter in self.model.named_parameters():
                moments = self.update.optimizer.state.get(parameter, {})
                state |= {f"optimizer.{name}.{key}": value for key, value in moments.items()}
            if self.average is not None:
                state |= self.model.state_dict(prefix="unaveraged.")
        return state

    def _log(self, window: list[dict[str, Tensor]], rate: float, since: float) -> None:
        """Read the mean of the losses since the last line: the only time that the host waits for the device."""
        values = torch.stack([value for losses in window for value in losses.values()]).view(len(window), -1)
        losses = dict(zip(window[0], self.ranks.mean(values.mean(0)).tolist()))
        self._loss = sum(losses.values())
        if not abs(self._loss) < _LARGEST_LOSS:
            self._stop_diverged(f"the loss is {self._loss:.3g}")
        speed = round(len(window) * self.config.batch_size / (time.perf_counter() - since), 2)
        self._append({"loss": self._loss, "losses": losses, "lr": rate, "images_per_second": speed})

    def _append(self, line: dict[str, Any]) -> None:
        if self.ranks.rank == 0:
            line = {"step": self.step, "epoch": round(self.step / self.loader.steps_per_epoch, 3), **line}
            self.folder.append(line)
            if self.callback is not None:
                self.callback(line)

    def _save(self, model: Detector, state: dict[str, Tensor]) -> None:
        self.ranks.copy_from_first(model.buffers())  # each rank has its own batch statistics
        weights = model.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in (*weights.values(), *state.values())]).all()
        if not all(self.ranks.gather(bool(finite))):
            self._stop_diverged("the weights are not finite")
        if self.selection.keeps_earlier(self.step):
            state = state | model.state_dict(prefix=_LATEST)
        run = {
            "settings": self.config.to_dict(),
            "step": self.step,
            "steps": self.steps,
            "scored": self.scored,
            "ended": self.ended,
            "selection": self.selection.record(),
            "loss_scaler": self._scaler_state,
            **self.data,
        }
        checkpoint = Checkpoint(
            model.config,
            self.selection.weights or weights,
            list(self.loader.split.classes),
            list(self.loader.split.category_ids),
            run,
            state={} if self.ended else state,
            threshold=self.selection.threshold,
            trained_on=self.model.trained_on,
        )
        self.ranks.on_first(lambda: checkpoint.write(self.folder.checkpoint))
        self._saved_step = self.step

    def _stop_diverged(self, cause: str) -> None:
        self._append({"diverged": cause})
        self.ranks.on_first(self.folder.draw)
        kept = f"{self.folder.checkpoint} keeps step {self._saved_step}" if self._saved_step else "nothing was saved"
        advice = "more --warmup-steps"
        if self.update.dtype == torch.float16:
            lacks_bf16 = compute_dtype("auto", self.device) == torch.float16
            advice = "--precision fp32" if lacks_bf16 else "--precision bf16 or fp32"
        raise Diverged(f"training diverged by step {self.step}: {cause}; {kept}. Try a lower --lr, or {advice}")

    def _evaluation_due(self) -> bool:
        if not len(self.val):
            return False
        if self.config.eval_every == 0:  # if it was not always, the last model must get its chance against the kept one
            return self.step == self.steps and self.selection.has_scores
        number, done = divmod(self.step - 1, self.stage_steps)
        due = done + 1 == self.stage_steps or (done + 1) % self._eval_steps == 0
        return due and not self.staged.stages[number].separate

    def _evaluation_options(self) -> dict[str, Any]:
        config = self.config
        batch_size = self.loader.batch_size // config.accumulate
        return {"ranks": self.ranks, "precision": config.precision, "workers": config.workers, "batch_size": batch_size}

    def _evaluate(self, model: Detector, state: dict[str, Tensor]) -> None:
        """Score this step's model, and save what that decides."""
        stage = self.staged.stages[(self.step - 1) // self.stage_steps]
        figures: dict[str, Any]
        if stage.part == "rpn":
            figures = rpn_recall(model, self.val, **self._evaluation_options())
        else:
            evaluation = evaluate_model(model, self.val, recall=self.step == self.steps, **self._evaluation_options())
            figures = evaluation.scores.figures | (evaluation.proposal_recall or {})
            self.selection.consider(model, evaluation.scores, self.step)
            if self.selection.step == self.step:
                self.evaluation = evaluation
        self._append(figures)
        self.ranks.on_first(self.folder.draw)
        shown = {"loss": self._loss} | {name: figures.get(name) for name in ("AP", "AP50", "recall50@300")}
        summary = [f"{name} {value:.3f}" for name, value in shown.items() if value is not None and value == value]
        self.reporter.say(f"{stage.title}: {self._time(self.step)}: {', '.join(summary)}")
        if stage.part != "rpn":
            self.scored = True
            self.ended = self.step == self.steps or self._out_of_patience()
            self._save(model, state)

    def _out_of_patience(self) -> bool:
        epochs = (self.step - self.selection.improved_at) / self.loader.steps_per_epoch
        out = self.config.patience is not None and epochs >= self.config.patience
        if out:
            self.reporter.say(f"Stopping early: AP has not risen since {self._time(self.selection.improved_at)}")
        return out

    def _time(self, step: int) -> str:
        return f"epoch {step / self.loader.steps_per_epoch:.4g}, step {step}/{self.steps}"


def _restore(live: dict[str, Tensor], saved: dict[str, Tensor], required: bool = True) -> None:
    """Copying keeps each tensor's device and layout, which the fused optimiser depends on."""
    for name, tensor in live.items():
        if required or name in saved:
            tensor.copy_(saved[name])


def _seed(device: torch.device, *numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def _fastest_convolutions() -> Iterator[None]:
    """cuDNN's search pays for training's few shapes, and not for evaluation's many."""
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = previous or not torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
