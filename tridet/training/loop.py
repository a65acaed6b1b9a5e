"""The training loop. A step's batch, random numbers and learning rate depend on its number alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from tridet.training.optim.optimizer import learning_rate, set_learning_rate
from tridet.training.run.checkpointer import Checkpointer
from tridet.training.run.interruption import Interruption
from tridet.training.run.log import RunLog
from tridet.training.run.validation import Validator
from tridet.training.state import TrainState


def train_stage(state: TrainState, stop: int, log: RunLog, validator: Validator, checkpointer: Checkpointer) -> None:
    """Train up to step `stop`, or to the end of the stage. Only alternating training has more than one."""
    config = state.config
    first = state.step - state.step % state.stage_steps
    stop = min(stop, first + state.stage_steps)
    log.start_window()
    with Interruption(state.ranks) as interruption, state.reporter.bar(state.staged.stage.title) as show:
        for loaded in state.loader.batches(state.step, stop):
            rate = learning_rate(config, state.step - first, state.stage_steps)
            set_learning_rate(state.train_step.optimizer, rate)
            _seed(state.device, config.seed, state.step, state.ranks.rank)
            with _cudnn_benchmark():
                log.window.append(state.train_step(loaded.batch))
            if state.ema is not None:
                state.ema.update(state.step - first)
            state.step += 1
            state.scored = False

            evaluating = validator.is_due()
            interrupted = interruption.is_pending(state.step)
            saving = evaluating or interrupted or state.step == stop or state.step % config.checkpoint_every == 0
            if saving or state.step % config.log_every == 0:
                log.write_losses(rate)
            if saving:
                checkpointer.save()
            if interrupted:
                state.reporter.say(f"Step {state.step} is saved in {log.folder.path}; continue with --resume")
                interruption.deliver()
            if evaluating:
                with interruption.allowed():
                    validator.evaluate()
                    checkpointer.save()
            if state.ended:
                break
            if saving:
                log.start_window()  # so that the logged speed is that of training alone
            show(state.step - first, state.stage_steps, "" if log.loss is None else f"loss {log.loss:.3f}")


def _seed(device: torch.device, *numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
    manual_seed = {"cuda": torch.cuda.manual_seed, "mps": torch.mps.manual_seed}
    manual_seed.get(device.type, torch.default_generator.manual_seed)(seed)


@contextlib.contextmanager
def _cudnn_benchmark() -> Iterator[None]:
    """cuDNN's search pays for training's few shapes, and not for evaluation's many."""
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = previous or not torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
