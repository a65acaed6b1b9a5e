"""The lines of a run's log, and the check for divergence that comes with reading the losses."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from tridet.runtime.devices import compute_dtype
from tridet.training.run.folder import RunFolder
from tridet.training.state import TrainState

_LARGEST_LOSS = 1e4  # each loss is a mean over objects, and starts near 1

Callback = Callable[[dict[str, Any]], object]


class Diverged(FloatingPointError):
    """The losses or the weights are no longer usable numbers. The last good checkpoint is untouched."""


class RunLog:
    def __init__(self, state: TrainState, folder: RunFolder, callback: Callback | None) -> None:
        self.state, self.folder, self.callback = state, folder, callback
        self.loss: float | None = None  # the total that was last logged

    def start_window(self) -> None:
        self.window: list[dict[str, torch.Tensor]] = []  # each step's losses since the last line, on the device
        self._since = time.perf_counter()

    def write_losses(self, rate: float) -> None:
        """Log the window's mean losses. This is the only time that the host waits for the device."""
        steps = len(self.window)
        values = torch.stack([value for losses in self.window for value in losses.values()]).view(steps, -1)
        losses = dict(zip(self.window[0], self.state.ranks.mean(values.mean(0)).tolist()))
        self.loss = total = sum(losses.values())
        if not abs(total) < _LARGEST_LOSS:
            self.stop_diverged(f"the loss is {total:.3g}")
        speed = steps * self.state.config.batch_size / (time.perf_counter() - self._since)
        self.write({"loss": total, "losses": losses, "lr": rate, "images_per_second": round(speed, 2)})
        self.start_window()

    def write(self, values: Mapping[str, object]) -> None:
        state = self.state
        if state.ranks.rank == 0:
            line = {"step": state.step, "epoch": round(state.step / state.loader.steps_per_epoch, 3), **values}
            self.folder.append(line)
            if self.callback is not None:
                self.callback(line)

    def stop_diverged(self, cause: str) -> NoReturn:
        state = self.state
        self.write({"diverged": cause})
        state.ranks.on_first(self.folder.draw)
        kept = f"{self.folder.checkpoint} keeps step {state.saved_step}" if state.saved_step else "nothing was saved"
        advice = "more --warmup-steps"
        if state.train_step.dtype == torch.float16:
            lacks_bf16 = compute_dtype("auto", state.device) == torch.float16
            advice = "--precision fp32" if lacks_bf16 else "--precision bf16 or fp32"
        raise Diverged(f"training diverged by step {state.step}: {cause}; {kept}. Try a lower --lr, or {advice}")
