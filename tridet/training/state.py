"""What a run has in memory: the model, its optimiser and EMA, and how far it has come."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tridet.data import TrainLoader
from tridet.models import Detector
from tridet.models.backbones.catalog import BACKBONES
from tridet.runtime.backend import uses_triton
from tridet.runtime.devices import device_of
from tridet.runtime.distributed import Ranks
from tridet.runtime.graphs import why_no_graphs
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig
from tridet.training.optim.optimizer import EMA, make_optimizer
from tridet.training.stages import StagedModel
from tridet.training.step import TrainStep


class TrainState:
    train_step: TrainStep  # of the current stage

    def __init__(
        self, config: TrainConfig, model: Detector, loader: TrainLoader, ranks: Ranks, reporter: Reporter
    ) -> None:
        if config.capture and ranks.size > 1 and loader.transforms is not None:
            raise ValueError(
                "capture needs batches of the same shape in all processes, and transforms may add boxes in one: "
                "leave out capture or transforms"
            )
        self.config, self.model, self.loader, self.ranks, self.reporter = config, model, loader, ranks, reporter
        self.device = device_of(model)
        self.staged = StagedModel(model, config.alternating)
        self.ema: EMA | None = None
        resumed = model.run or {}
        self.step: int = resumed.get("step", 0)  # how many are done, over all stages
        self.steps: int = resumed.get("steps") or config.length(loader.steps_per_epoch) * len(self.staged.stages)
        self.stage_steps = self.steps // len(self.staged.stages)
        self.saved_step = self.step  # of the last checkpoint
        self.ended: bool = resumed.get("ended", False)  # by its last evaluation, which early stopping brings forward
        self.scored = bool(resumed.get("scored", self.ended))  # whether this step's model has been evaluated

    @property
    def eval_model(self) -> Detector:
        """The model to evaluate and to keep."""
        return self.model if self.ema is None else self.ema.model

    def enter_stage(self, number: int, from_start: bool = True) -> None:
        """Freeze what the stage does not train, and make a new optimiser and EMA for the rest."""
        config = self.config
        if self.ema is not None:
            self.model.load_state_dict(self.ema.model.state_dict())
        self.staged.enter(self.staged.stages[number], from_start)
        self.ema = EMA(self.model, config.average) if config.average else None
        self.train_step = TrainStep(
            self.staged,
            make_optimizer(self.model, config),
            precision=config.precision,
            clip_norm=config.clip_norm,
            accumulate=config.accumulate,
            process_group=self.ranks.group,
            compile=config.compile,
            capture=self._can_capture() if config.capture is None else config.capture,
            capture_room=2 if config.capture is None else 0,  # the largest step must fit in a graph, and eagerly
            largest_area=max(map(math.prod, self.loader.shapes)),
            report=self.reporter.say,
        )

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors that, with the weights of `eval_model`, decide the rest of the run."""
        tensors = self.staged.spare_weights()
        if self.step % self.stage_steps:
            for name, parameter in self.model.named_parameters():
                moments = self.train_step.optimizer.state.get(parameter, {})
                tensors |= {f"optimizer.{name}.{key}": value for key, value in moments.items()}
            if self.ema is not None:
                tensors |= self.model.state_dict(prefix="unaveraged.")
        return tensors

    def describe_step(self, step: int) -> str:
        return f"epoch {step / self.loader.steps_per_epoch:.4g}, step {step}/{self.steps}"

    def _can_capture(self) -> bool:
        """A graph cannot hold a read from the device, which PyTorch's ops make and someone else's backbone may."""
        known_code = self.model.config.backbone in BACKBONES and uses_triton(torch.empty(0, device=self.device))
        return self.ranks.group is None and known_code and why_no_graphs(self.device) is None
