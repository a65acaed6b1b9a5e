"""Training runs, their settings and their step."""

from tridet.training.config import TrainConfig
from tridet.training.loop import Diverged
from tridet.training.optim.optimizer import make_optimizer, set_learning_rate
from tridet.training.recipes import RECIPES, configure
from tridet.training.start import TrainResult, train, train_unchecked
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
    "train_unchecked",
]
