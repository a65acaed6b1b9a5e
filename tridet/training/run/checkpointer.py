"""Saving a run, and resuming it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from tridet.models.detector import RunRecord
from tridet.models.weights.checkpoint import Checkpoint
from tridet.training.run.log import RunLog
from tridet.training.run.validation import Validator
from tridet.training.state import TrainState

# The prefix of the weights to go on from, where the checkpoint's own are an earlier, better model's
_LATEST = "latest."


@dataclasses.dataclass
class Checkpointer:
    state: TrainState
    validator: Validator
    log: RunLog
    data_record: RunRecord

    def save(self) -> None:
        state, validator = self.state, self.validator
        state.ranks.copy_from_first(state.eval_model.buffers())  # each rank has its own batch statistics
        weights, tensors = state.eval_model.state_dict(), state.tensors()
        finite = torch.stack([tensor.isfinite().all() for tensor in (*weights.values(), *tensors.values())]).all()
        if not all(state.ranks.gather(bool(finite))):
            self.log.stop_diverged("the weights are not finite")
        if validator.keeps_earlier:
            tensors |= state.eval_model.state_dict(prefix=_LATEST)
        state.model.run = {
            "settings": state.config.to_dict(),
            "step": state.step,
            "steps": state.steps,
            "scored": state.scored,
            "ended": state.ended,
            "selection": dataclasses.asdict(validator.selection),
            "loss_scaler": state.train_step.scaler.state_dict(),
            **self.data_record,
        }
        checkpoint = Checkpoint.of(state.model, validator.best_weights or weights, {} if state.ended else tensors)
        state.ranks.on_first(lambda: checkpoint.write(self.log.folder.checkpoint))
        state.saved_step = state.step

    def resume(self, tensors: Mapping[str, Tensor]) -> None:
        """Return to the moment of the last `save`. The model has that checkpoint's weights; `tensors` is its state."""
        state = self.state
        self.validator.rescore_if_labels_changed()
        _restore(state.staged.spare_weights() | state.model.state_dict(prefix=_LATEST), tensors, required=False)
        state.enter_stage((state.step - 1) // state.stage_steps, from_start=False)
        _restore(state.tensors(), tensors, required=state.step < state.steps)
        if scaler := (state.model.run or {}).get("loss_scaler"):
            state.train_step.scaler.load_state_dict(scaler)
        if self.validator.is_due() and not state.scored:  # the earlier process died while it evaluated
            self.validator.evaluate()
            self.save()


def _restore(live: Mapping[str, Tensor], saved: Mapping[str, Tensor], required: bool) -> None:
    """Copying keeps each tensor's device and layout, which the fused optimiser depends on."""
    for name, tensor in live.items():
        if required or name in saved:
            tensor.copy_(saved[name])
