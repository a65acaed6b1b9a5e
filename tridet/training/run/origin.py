"""What a new run's settings say that it starts from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tridet.models.weights.checkpoint import Checkpoint
from tridet.models.weights.starting_points import TORCHVISION, read_starting_point
from tridet.training.config import TrainConfig


@dataclass
class Origin:
    """The settings `init` and `model`, where given. What `init` names is read once, and only when it is needed."""

    init: str | None = None
    model: str | None = None

    @cached_property
    def source(self) -> Checkpoint | None:
        return read_starting_point(self.init) if self.init else None

    def model_name(self) -> str:
        """Of the model that the run trains. This downloads nothing."""
        if self.model is not None:
            return self.model
        if self.init in TORCHVISION:
            return TORCHVISION[self.init]
        return TrainConfig.model if self.source is None else self.source.config.name
