"""Training runs. `start.train` sets one up, `loop.train_stage` repeats `step.TrainStep`, and `run/` has the rest."""

from tridet.training.config import TrainConfig
from tridet.training.optim.optimizer import make_optimizer, set_learning_rate
from tridet.training.recipes import RECIPES, configure
from tridet.training.run.log import Diverged
from tridet.training.start import TrainResult, train
from tridet.training.step import TrainStep

__all__ = [
    "RECIPES",
    "Diverged",
    "TrainConfig",
    "TrainResult",
    "TrainStep",
    "configure",
    "make_optimizer",
    "set_learning_rate",
    "train",
]
